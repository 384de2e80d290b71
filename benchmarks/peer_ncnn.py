"""Converts a model for ncnn, with pnnx.

Its int8 settings need `ncnn2table` and `ncnn2int8` on PATH. They come with ncnn's releases and
its source repository, but with none of its Python packages.
"""

import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peers import Peer, Setting, run_converter

from deploykit.formats.config.target import Target
from deploykit.support.files import scratch_dir

_QUANTIZERS = ("ncnn2table", "ncnn2int8")
_TYPES = {torch.float32: "f32", torch.int64: "i64", torch.int32: "i32", torch.bool: "bool"}
_MASKED = 1e4  # This is enough to hide a token from attention, and it fits into fp16.


class Ncnn(Peer):
    name, runtime, converters = "ncnn", "ncnn", ("pnnx",)

    def settings(self, target: Target) -> list[Setting]:
        plain = self.conversion("fp32.param", self._convert)
        files = {"": plain}
        if all(map(shutil.which, _QUANTIZERS)):
            # Without convolutions the methods hardly differ, as Gemm is quantized dynamically.
            methods = ("kl", "aciq") if self.source.convolution_multiply_adds else ("kl",)
            files = {
                f"int8 by {method.upper()} in ": self.conversion(
                    f"{method}.param", partial(self._quantize, method), plain
                )
                for method in methods
            } | files
        else:
            print(f"ncnn's int8 is left out without {' and '.join(_QUANTIZERS)}.", file=sys.stderr)
        floats = {
            "fp16": _options(fp16=True, arithmetic=True),
            "bf16 storage": _options(bf16=True),
            "fp16 storage": _options(fp16=True),
            "fp32": _options(),
        }
        if "fp16" not in target.features:
            del floats["fp16"]
        # Convolutions are fastest in fp16, but Gemm need not be. Narrow storage alone saves memory
        # traffic and costs conversions, so the other three are in no order.
        fp16_leads = self.source.convolution_multiply_adds > self.source.multiply_adds / 2
        return [
            Setting(prefix + name, file, options, (f"{prefix}fp16",) if fp16_leads else ())
            for prefix, file in files.items()
            for name, options in floats.items()
        ]

    def _convert(self, result: Path) -> None:
        example = self.source.example
        shapes = ",".join(f"{list(tensor.shape)}{_TYPES[tensor.dtype]}" for tensor in example)
        pnnx = Path(find_spec("pnnx").origin).with_name("pnnx")
        with scratch_dir() as scratch, torch.no_grad(), _additive_masks():
            traced = torch.jit.trace(self.source.model.module.eval(), example, check_trace=False)
            traced.save(scratch / "model.pt")
            run_converter(
                *(pnnx, scratch / "model.pt", f"inputshape={shapes.replace(' ', '')}", "fp16=0"),
                *(f"ncnnparam={result}", f"ncnnbin={result.with_suffix('.bin')}"),
                result=result,
            )
        # ncnn holds masks as floats, so their casts, which it has no layer for, can do nothing.
        result.write_text(re.sub(r"(?m)^Tensor\.to ", "Noop ", result.read_text()))

    def _quantize(self, method: str, original: Path, result: Path) -> None:
        model = (original, original.with_suffix(".bin"))
        with scratch_dir() as scratch:
            table, data = scratch / "table", self._calibration_arguments(original, scratch)
            lists, options = data[:1], data[1:]
            command = ("ncnn2table", *model, *lists, table, *options, f"method={method}")
            run_converter(*command, result=table)
            run_converter(
                "ncnn2int8", *model, result, result.with_suffix(".bin"), table, result=result
            )

    def _calibration_arguments(self, model: Path, folder: Path) -> list[str]:
        """Only these layers have static scales. Token ids pass through as the bits of floats."""
        if not re.search(r"(?m)^(Convolution(DepthWise)?|InnerProduct) ", model.read_text()):
            return []
        lists, shapes = [], []
        for index, tensors in enumerate(zip(*self.source.calibration, strict=True)):
            files = [folder / f"{index}-{number}.npy" for number in range(len(tensors))]
            for file, tensor in zip(files, tensors, strict=True):
                array = tensor[0].numpy()
                is_index = re.search(rf"(?m)^Embed +\S+ +1 1 in{index} ", model.read_text())
                np.save(file, array.astype("i4").view("f4") if is_index else array.astype("f4"))
            lists.append(folder / f"{index}.txt")
            lists[-1].write_text("".join(f"{file}\n" for file in files))
            shapes.append(str(list(reversed(array.shape))).replace(" ", ""))
        return [",".join(map(str, lists)), f"shape={','.join(shapes)}", "type=1", "thread=1"]


def _options(
    *, fp16: bool = False, arithmetic: bool = False, bf16: bool = False
) -> dict[str, bool]:
    return {
        "use_fp16_packed": fp16,
        "use_fp16_storage": fp16,
        "use_fp16_arithmetic": arithmetic,
        "use_bf16_packed": bf16,
        "use_bf16_storage": bf16,
    }


@contextmanager
def _additive_masks() -> Iterator[None]:
    """pnnx cannot convert how transformers builds an encoder's mask, so arithmetic builds it."""
    if "transformers" not in sys.modules:
        yield
        return
    from transformers import masking_utils

    masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    usual = masks["sdpa"]

    def additive(**arguments: Any) -> torch.Tensor | None:
        if arguments.get("mask_function") is not masking_utils.bidirectional_mask_function:
            return usual(**arguments)
        if (mask := arguments.get("attention_mask")) is None:
            return None
        row = (mask.float() - 1) * _MASKED
        return row[:, None, None, :].expand(-1, -1, int(mask.shape[1]), -1)

    masks.register("sdpa", additive)
    try:
        yield
    finally:
        masks.register("sdpa", usual)
