"""Calibration and verification samples, streamed so that only a few are ever in memory."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deploykit.formats.options import ExportOptions
from deploykit.frontend.model import Model
from deploykit.frontend.noise import MASK_MAGNITUDE
from deploykit.frontend.sample_files import FORMS
from deploykit.frontend.sample_reader import SampleReader, as_array, require_count
from deploykit.frontend.shapes import InputShapes
from deploykit.frontend.spread import held_out_positions
from deploykit.frontend.structure import Tensors
from deploykit.graph.memo import NodeMemo
from deploykit.graph.running import plain
from deploykit.support.errors import BadInputError
from deploykit.support.progress import log
from deploykit.support.tensors import Array, TensorSpec

_MOST_HELD_OUT = 8  # Every plan is simulated on each of them.
_UNUSUAL_LEVEL = 4  # A sample so many times quieter or louder than all held-out ones is unusual.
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
        self._ranges = [(math.inf, -math.inf)] * len(example)
        self._digests, levels = list[bytes](), list[list[float]]()
        for sample in self.everything():
            self._ranges = list(map(_widened, self._ranges, sample))
            self._digests.append(_digest(sample))
            levels.append(list(map(_level, sample)))
        self.count = len(self._digests)
        if not self.count:
            raise BadInputError(
                f"{path or 'calibration()'} holds no sample.",
                f"{FORMS} For other files, have preprocess(path) in the model file return inputs.",
            )
        # A copy of a sample that calibrates would be no evidence, so copies count as one.
        distinct = sorted({it: at for at, it in reversed([*enumerate(self._digests)])}.values())
        held = [distinct[at] for at in held_out_positions(len(distinct), _MOST_HELD_OUT)]
        unusual = _unusual(np.array(levels), held) if held else []
        kept = {at: it for at, it in enumerate(self.everything()) if at in (0, *held, *unusual)}
        self.held_out, self._held_digests = bool(held), {self._digests[at] for at in held}
        self.verification: list[Tensors] = [kept[at] for at in held or [0]]
        # By position, the quietest and the loudest sample, if no held-out one is like them.
        self.unusual = {at: kept[at] for at in unusual}
        if self.provided:
            log.info("Read %d sample(s) from %s", self.count, self._reader.source)

    def calibration(self) -> Iterator[Tensors]:
        pairs = zip(self.everything(), self._digests, strict=True)
        return (sample for sample, digest in pairs if digest not in self._held_digests)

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


def _digest(sample: Tensors) -> bytes:
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in sample)).digest()


def _level(tensor: Tensor) -> float:
    """Returns the root mean square of a float tensor, or else NaN."""
    values = _ordinary(tensor).double()
    return values.square().mean().sqrt().item() or math.nan


def _unusual(levels: Array, held: list[int]) -> list[int]:
    """`levels` has a row for each sample, and a column for each input."""
    found = []
    for sign in (1, -1):
        heights = sign * np.log(levels)
        excess = np.nan_to_num(heights - np.fmax.reduce(heights[held])).max(1, initial=0)
        found += [int(excess.argmax())] if excess.max() > math.log(_UNUSUAL_LEVEL) else []
    return sorted(set(found))


def _ordinary(tensor: Tensor) -> Tensor:
    """Masks hold huge values that say nothing about the scale, so those are left out."""
    if not tensor.is_floating_point():
        return tensor.new_empty(0)
    return tensor[tensor.float().abs() < MASK_MAGNITUDE]


def _widened(span: Span, tensor: Tensor) -> Span:
    values = _ordinary(tensor)
    if not values.numel():
        return span
    return min(span[0], values.min().item()), max(span[1], values.max().item())


def _disagree(*spans: Span) -> bool:
    """Whether one is far wider than the other, or has no negative values where the other has."""
    peaks, lows = [max(-low, high) for low, high in spans], [low for low, _ in spans]
    signed = any(low < -peak / 4 for low, peak in zip(lows, peaks, strict=True))
    return max(peaks) > _RANGE_RATIO * min(peaks) or (signed and max(lows) >= 0)
