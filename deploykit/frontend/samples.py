"""Calibration and verification samples, streamed so that only a few are ever in memory."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deploykit.formats.options import ExportOptions
from deploykit.frontend.model import Model
from deploykit.frontend.sample_files import FORMS
from deploykit.frontend.sample_reader import SampleReader, as_array, require_count
from deploykit.frontend.shapes import InputShapes
from deploykit.frontend.structure import Tensors
from deploykit.graph.memo import NodeMemo
from deploykit.graph.running import plain
from deploykit.support.errors import BadInputError
from deploykit.support.progress import log
from deploykit.support.tensors import TensorSpec

# Every fourth sample is kept out of calibration, until there are eight.
_HELD_OUT = range(1, 32, 4)
_RANGE_RATIO = 8  # Peaks that lie further apart than this suggest different preprocessing.

Span = tuple[float, float]


class Samples:
    def __init__(
        self,
        model: Model,
        shapes: InputShapes,
        path: Path | None,
        options: ExportOptions | None = None,
    ) -> None:
        self.model = model
        self._smallest = shapes.at(0)
        example = model.signature.example
        self.specs = [
            TensorSpec(name=name, dtype=numpy_dtype(tensor, name), shape=high, dynamic=low != high)
            for name, tensor, low, high in zip(
                model.signature.names, example, self._smallest, shapes.at(1), strict=True
            )
        ]
        self.provided = path is not None or model.calibration is not None
        self.calibrated = NodeMemo()  # What these samples showed in the latest graphs.
        self._reader = SampleReader(
            model, self.specs, self._smallest, self.conform, path, options or ExportOptions()
        )
        self.warnings = self._reader.warnings  # What was left out of the data.
        self._ranges = [(math.inf, -math.inf)] * len(example)
        kept, count = [], 0
        for count, sample in enumerate(self.everything(), start=1):
            self._ranges = list(map(_widened, self._ranges, sample))
            kept += [sample] if count == 1 or count - 1 in _HELD_OUT else []
        if not kept:
            raise BadInputError(
                f"{path or 'calibration()'} holds no sample.",
                f"{FORMS} For other files, have preprocess(path) in the model file return inputs.",
            )
        self.held_out = len(kept) > 1
        self.verification: list[Tensors] = kept[1:] or kept
        if self.provided:
            log.info("Read %d sample(s) from %s", count, self._reader.source)

    def calibration(self) -> Iterator[Tensors]:
        return (sample for index, sample in enumerate(self.everything()) if index not in _HELD_OUT)

    def everything(self) -> Iterator[Tensors]:
        if not self.provided:
            yield self.model.signature.example
        yield from self._reader

    def includes_example(self) -> bool:
        example = self.model.signature.example
        return self.provided and any(
            all(map(torch.equal, sample, example)) for sample in self.everything()
        )

    def range_warnings(self) -> Iterator[str]:
        """Names the inputs whose data seems to be scaled differently from the example."""
        for spec, example, data in zip(
            self.specs, self.model.signature.example, self._ranges, strict=True
        ):
            own = _widened((math.inf, -math.inf), example)
            # A constant example is only a placeholder, and says nothing about the range.
            if example.is_floating_point() and own[0] < own[1] and _disagree(own, data):
                yield (
                    f"In the calibration data {spec.name} lies in {data[0]:.3g} to {data[1]:.3g}, "
                    f"and in the example in {own[0]:.3g} to {own[1]:.3g}. The export has to suit "
                    "both ranges, which may make it slower. Preprocess the data as the app will, "
                    "and have build() return a real sample."
                )

    def conform(self, values: list[Any], origin: str) -> Tensors:
        require_count(values, self.specs, origin)
        tensors = []
        for value, spec, smallest in zip(values, self.specs, self._smallest, strict=True):
            array = spec.conform(as_array(value), origin)
            if any(size < low for size, low in zip(array.shape, smallest, strict=True)):
                raise BadInputError(
                    f"{origin} is {list(array.shape)}, but {spec.name} is "
                    f"at least {list(smallest)}.",
                    "Pad the sample, or lower the Dim's min.",
                )
            if np.isnan(array).any():
                raise BadInputError(f"{origin} holds NaN in {spec.name}.", "Leave that sample out.")
            tensors.append(plain(torch.from_numpy(array)))
        return tuple(tensors)


def numpy_dtype(tensor: Tensor, name: str) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype == "bfloat16" or tensor.is_complex() or tensor.is_quantized:
        raise BadInputError(
            f"{name} is {dtype}, which cannot be an input or output of an artifact.",
            "Use float32: call .float() on the model and its inputs; --precision does the rest.",
        )
    return dtype


def _widened(span: Span, tensor: Tensor) -> Span:
    """Masks hold huge values that say nothing about the scale, so those are left out."""
    values = (
        tensor[tensor.float().abs() < 1e30] if tensor.is_floating_point() else tensor.new_empty(0)
    )
    if not values.numel():
        return span
    return min(span[0], values.min().item()), max(span[1], values.max().item())


def _disagree(*spans: Span) -> bool:
    """Whether one is far wider than the other, or has no negative values where the other has."""
    peaks, lows = [max(-low, high) for low, high in spans], [low for low, _ in spans]
    signed = any(low < -peak / 4 for low, peak in zip(lows, peaks, strict=True))
    return max(peaks) > _RANGE_RATIO * min(peaks) or (signed and max(lows) >= 0)
