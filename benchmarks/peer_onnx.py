"""Converts a model for ONNX Runtime, in each precision that it offers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from peers import FP32_LANES, Peer, Setting

from deploykit.formats.config.target import Target
from deploykit.support.files import scratch_dir
from deploykit.support.tensors import Array

INPUT_NAME = "input{}"


class OnnxRuntime(Peer):
    name, runtime, converters = "ONNX Runtime", "onnxruntime", ("onnx", "onnxscript")

    def settings(self, target: Target) -> list[Setting]:
        # Without VNNI, x86 kernels saturate on 8-bit weights; ONNX Runtime advises 7 bits there.
        bits = 7 if target.abi == "host" else 8
        static = self.conversion(f"static{bits}.onnx", partial(self._static, bits), self.plain)
        dynamic = self.conversion(f"dynamic{bits}.onnx", partial(_dynamic, bits), self.plain)
        in_convolutions = self.source.convolution_multiply_adds / FP32_LANES
        in_all = self.source.multiply_adds / FP32_LANES
        return [
            Setting("int8", static),
            Setting("int8-dynamic", dynamic, least_float_instructions=in_convolutions),
            Setting("fp32", self.plain, least_float_instructions=in_all),
        ]

    @property
    def plain(self) -> Callable[[], Path]:
        return self.conversion("fp32.onnx", self._convert)

    def _convert(self, result: Path) -> None:
        torch.onnx.export(
            self.source.model.module.eval(),
            self.source.example,
            result,
            input_names=[INPUT_NAME.format(index) for index in range(len(self.source.example))],
            external_data=False,
            verbose=False,
        )

    def _static(self, bits: int, original: Path, result: Path) -> None:
        from onnxruntime import quantization

        feeds = iter(self.source.feeds(INPUT_NAME))

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> dict[str, Array] | None:
                return next(feeds, None)

        # Signed activations have the faster kernels on ARM, and unsigned ones on x86.
        kind = quantization.QuantType.QInt8 if bits == 8 else quantization.QuantType.QUInt8
        with scratch_dir() as scratch:
            quantization.quant_pre_process(original, scratch / "model", skip_symbolic_shape=True)
            quantization.quantize_static(
                scratch / "model",
                result,
                Reader(),
                per_channel=True,
                reduce_range=bits == 7,
                activation_type=kind,
            )


def _dynamic(bits: int, original: Path, result: Path) -> None:
    from onnxruntime import quantization

    with scratch_dir() as scratch:
        quantization.quant_pre_process(original, scratch / "model", skip_symbolic_shape=True)
        quantization.quantize_dynamic(
            scratch / "model", result, ["MatMul", "Gemm"], per_channel=True, reduce_range=bits == 7
        )
