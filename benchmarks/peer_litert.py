"""Converts a model for LiteRT, in each precision that it offers."""

from pathlib import Path

from peers import FP16_LANES, FP32_LANES, Peer, Setting

from deploykit.formats.config.target import Target
from deploykit.support.tensors import Array


class LiteRT(Peer):
    name, runtime, converters = "LiteRT", "ai-edge-litert", ("litert-torch",)

    def settings(self, target: Target) -> list[Setting]:
        plain = self.conversion("fp32.tflite", self._convert)
        dynamic = self.conversion("dynamic.tflite", _dynamic, plain)
        work = self.source.multiply_adds
        halved = [
            Setting("int8-dynamic in fp16", self.conversion("dynamic16.tflite", _fp16, dynamic)),
            Setting(
                "fp16",
                self.conversion("fp16.tflite", _fp16, plain),
                least_float_instructions=work / FP16_LANES,
            ),
        ]
        return [
            Setting("int8", self.conversion("static.tflite", self._static, plain)),
            *(halved if "fp16" in target.features else ()),
            Setting("int8-dynamic", dynamic),
            Setting(
                "fp32", plain, safer_than=("fp16",), least_float_instructions=work / FP32_LANES
            ),
        ]

    def _convert(self, result: Path) -> None:
        import litert_torch

        module = self.source.model.module.eval()
        litert_torch.convert(module, self.source.example).export(str(result))

    def _static(self, original: Path, result: Path) -> None:
        from ai_edge_quantizer import quantizer, recipe

        maker = quantizer.Quantizer(str(original), recipe.static_wi8_ai8())
        for edge in ("INPUT", "OUTPUT"):  # Float in and out, like every other competitor.
            maker.update_quantization_recipe(".*", edge, algorithm_key="no_quantize")
        feeds = [
            {name: _narrowed(array) for name, array in feed.items()}
            for feed in self.source.feeds("args_{}")
        ]
        ranges = maker.calibrate({"serving_default": feeds})
        result.write_bytes(maker.quantize(ranges).quantized_model)


def _narrowed(array: Array) -> Array:
    """LiteRT's converter turns int64 inputs, such as token ids, into int32."""
    return array.astype("int32") if array.dtype == "int64" else array


def _dynamic(original: Path, result: Path) -> None:
    from ai_edge_quantizer import quantizer, recipe

    maker = quantizer.Quantizer(str(original), recipe.dynamic_wi8_afp32())
    result.write_bytes(maker.quantize().quantized_model)


def _fp16(original: Path, result: Path) -> None:
    """Marks the model as fit for fp16, which makes LiteRT ask XNNPACK for that."""
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools import flatbuffer_utils

    model = flatbuffer_utils.read_model(str(original))
    value, entry = schema.BufferT(), schema.MetadataT()
    value.data = list(b"fp16accfp16")
    entry.name, entry.buffer = "reduced_precision_support", len(model.buffers)
    model.buffers.append(value)
    model.metadata = [*(model.metadata or ()), entry]
    flatbuffer_utils.write_model(model, str(result))
