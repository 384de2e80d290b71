"""Converts a model for MNN, by way of ONNX.

The converter and the quantizer are called through the module `_tools`, because the commands
`mnnconvert` and `mnnquant` try to send usage logs.
"""

import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from peer_onnx import INPUT_NAME, OnnxRuntime
from peers import Peer, Setting, run_converter, unpacked_wheel

from deploykit.formats.config.target import Target
from deploykit.support.files import scratch_dir

_CONVERT = (sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv)")
_QUANTIZE = (sys.executable, "-c", "import sys, _tools; _tools.mnnquant(sys.argv)")
# In 3.6.1, calibration by KL crashes. The other two methods are no way out: on samples that are
# not image files, ADMM reads only the last one, and EMA leaves nothing of a ResNet's output.
_QUANTIZER_VERSION = "3.2.0"
# Weights are asymmetric by default. Naming --weightQuantAsymmetric makes them symmetric.
_BYTE_WEIGHTS = ("--weightQuantBits=8", "--hqq")
_LOW = 2  # Low precision means fp16, and low memory means dynamic quantization.


class MNN(Peer):
    name, runtime, converters = "MNN", "MNN", ("onnxruntime", "onnx", "onnxscript")

    def settings(self, target: Target) -> list[Setting]:
        onnx = self.conversion("fp32.onnx", _drop_nan_guards, OnnxRuntime(self.source).plain)
        plain = self.conversion("fp32.mnn", partial(_convert, ()), onnx)

        def weights(block: int) -> Callable[[], Path]:
            flags = (*_BYTE_WEIGHTS, f"--weightQuantBlock={block}")
            return self.conversion(f"weights{block}.mnn", partial(_convert, flags), onnx)

        dynamic = {"memory": _LOW}
        finer = dynamic | {"dynamic_quantization": 2}  # Each row of an input gets a zero point.
        integers = [
            ("int8", self.conversion("static.mnn", self._static, plain), {}, ()),
            ("int8-dynamic", weights(-1), dynamic, ()),
            ("int8-dynamic by rows", weights(-1), finer, ("int8-dynamic",)),
            ("int8-dynamic by blocks", weights(64), finer, ("int8-dynamic by rows",)),
        ]
        settings = []
        if "fp16" in target.features:
            half = {"precision": _LOW}
            for name, file, options, faster in integers:
                names = tuple(f"{each} in fp16" for each in faster)
                settings.append(Setting(f"{name} in fp16", file, options | half, names))
            # Large tiles of Winograd's convolution are faster, but lose much in fp16.
            settings.append(Setting("fp16", plain, half))
            if self.source.convolution_multiply_adds:
                small = half | {"winograd_level": 0}
                settings.append(Setting("fp16 with small tiles", plain, small, ("fp16",)))
        for name, file, options, faster in integers:
            settings.append(Setting(name, file, options, (*faster, f"{name} in fp16")))
        return [*settings, Setting("fp32", plain, safer_than=("fp16",))]

    def _static(self, original: Path, result: Path) -> None:
        """The quantizer reads each sample from a folder of text files."""
        with scratch_dir() as scratch:
            for number, feed in enumerate(self.source.feeds(INPUT_NAME)):
                (folder := scratch / "samples" / f"{number:04}").mkdir(parents=True)
                for name, array in feed.items():
                    array.tofile(folder / f"{name}.txt", sep="\n", format="%.9g")
                inputs = [{"name": name, "shape": array.shape} for name, array in feed.items()]
                (folder / "input.json").write_text(json.dumps({"inputs": inputs}))
            config = {
                "input_type": "sequence",
                "path": str(scratch / "samples"),
                "inputs": inputs,
                "feature_quantize_method": "KL",
                "weight_quantize_method": "MAX_ABS",
            }
            (scratch / "config.json").write_text(json.dumps(config))
            older = ("env", f"PYTHONPATH={unpacked_wheel(self.runtime, _QUANTIZER_VERSION)}")
            files = (original, result, scratch / "config.json")
            run_converter(*older, *_QUANTIZE, *files, result=result)


def _convert(flags: Sequence[str], original: Path, result: Path) -> None:
    files = ("--framework=ONNX", f"--modelFile={original}", f"--MNNModel={result}")
    run_converter(*_CONVERT, *files, "--optimizePrefer=2", *flags, result=result)


def _drop_nan_guards(original: Path, result: Path) -> None:
    """MNN has no IsNaN, with which torch guards attention against rows that are wholly masked."""
    import onnx

    model = onnx.load(original)
    tests = {node.output[0]: node for node in model.graph.node if node.op_type == "IsNaN"}
    for node in list(model.graph.node):
        test = tests.get(node.input[0]) if node.op_type == "Where" else None
        if test and test.input[0] == node.input[2]:
            node.op_type = "Identity"
            del node.input[:2]
            model.graph.node.remove(test)
    onnx.save(model, result)
