"""Calibration: the values that each tensor takes, and the scale and zero point for them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.frontend.structure import Tensors
from deploykit.graph.nodes import aten, constant, is_float, op_name
from deploykit.graph.running import run_watched

# Histogram bins are the top bits of a float32: 3% wide at any magnitude, so one pass is enough.
_DROPPED_BITS = 18
_BINS = 1 << (32 - _DROPPED_BITS)
# A large tensor is sampled with a stride. These are primes, so no row or channel is favoured.
_STRIDES, _COUNTED_VALUES = (101, 31, 11, 3), 50_000
_CLIP_CANDIDATES = torch.logspace(0, -1, 33)
_CLIPPING_WEIGHT = 4.0  # Unseen inputs have longer tails than the calibration set.
_PLENTY_OF_VALUES = 1e5
# The range is widened for unseen inputs if a tensor had few values or there were few samples.
_HEADROOM_FOR_FEW_VALUES, _HEADROOM_FOR_ONE_SAMPLE = 0.8, 0.15
_SETTLING_CALLS, _GROWTH = 16, 1.5
_LARGEST_VALUE = 1e30
_SMALLEST_SCALE = 2.0**-40


@dataclass(frozen=True)
class QParams:
    """The quantization parameters of an int8 tensor."""

    scale: float
    zero_point: int

    @classmethod
    def covering(cls, low: float, high: float) -> "QParams":
        low, high = max(min(low, 0.0), -_LARGEST_VALUE), min(max(high, 0.0), _LARGEST_VALUE)
        scale = max((high - low) / 255, _SMALLEST_SCALE) if high > low else 1 / 255
        return cls(float(torch.tensor(scale)), max(-128, min(127, round(-128 - low / scale))))

    @property
    def low(self) -> float:
        return (-128 - self.zero_point) * self.scale

    @property
    def high(self) -> float:
        return (127 - self.zero_point) * self.scale

    def round(self, values: Tensor) -> Tensor:
        return (values.clamp(self.low, self.high) / self.scale).round() * self.scale


class Observed:
    def __init__(self) -> None:
        self.low, self.high, self.samples = math.inf, -math.inf, 0
        self.grows = False  # Whether it accumulates from call to call, beyond any fixed range.
        self._counts = torch.zeros(_BINS)

    def add(self, values: Tensor) -> None:
        if values.numel():
            low, high = torch.aminmax(values)
            self.low = min(self.low, low.nan_to_num(-math.inf, neginf=-math.inf).item())
            self.high = max(self.high, high.nan_to_num(math.inf, posinf=math.inf).item())
            count = values.numel()
            stride = next((step for step in _STRIDES if count >= step * _COUNTED_VALUES), 1)
            bins = (values.reshape(-1)[::stride].view(torch.int32) >> _DROPPED_BITS) & (_BINS - 1)
            self._counts += stride * torch.bincount(bins, minlength=_BINS)
        self.samples += 1

    @property
    def peak(self) -> float:
        return max(-self.low, self.high, 0.0)

    @cached_property
    def qparams(self) -> QParams:
        """Minimizes the squared error of rounding and clipping, with headroom if data is scarce."""
        if not (self.low <= self.high and self.peak < _LARGEST_VALUE):
            return QParams.covering(0, 0)
        bins = self._counts.nonzero().flatten()
        counts = self._counts[bins].double()
        middle = ((bins << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)).to(torch.int32)
        values = middle.view(torch.float32).double().clamp(self.low, self.high)
        lows = min(self.low, 0.0) * _CLIP_CANDIDATES.double()
        highs = max(self.high, 0.0) * _CLIP_CANDIDATES.double()
        below = (lows[:, None] - values).clamp(min=0).square() @ counts
        above = (values - highs[:, None]).clamp(min=0).square() @ counts
        rounded = counts[values.abs() > 1e-30].sum()  # Zero is always exact.
        rounding = rounded * ((highs - lows[:, None]) / 255).square() / 12
        best = int((rounding + _CLIPPING_WEIGHT * (below[:, None] + above)).argmin())
        low, high = lows[best // len(highs)].item(), highs[best % len(highs)].item()
        widening = headroom(counts.sum().item(), self.samples)
        saturates = counts[values >= self.high * 0.97].sum() > 0.01 * counts.sum() > 10
        return QParams.covering(low * widening, high if saturates else high * widening)


Ranges = dict[Node, Observed]


def headroom(values: float, samples: int) -> float:
    """The factor that widens a range, which was seen in so many values from so many samples."""
    scarcity = 1 - min(1.0, math.log10(1 + values) / math.log10(_PLENTY_OF_VALUES))
    return 1 + _HEADROOM_FOR_FEW_VALUES * scarcity + _HEADROOM_FOR_ONE_SAMPLE / samples


def calibrate(module: GraphModule, samples: Iterable[Tensors]) -> Ranges:
    ranges = {
        node: Observed() for node in module.graph.nodes if is_float(node) and constant(node) is None
    }

    run_watched(module, samples, lambda node, value: ranges[node].add(value), ranges)
    return ranges


def calibrate_sequence(module: GraphModule, samples: Iterable[Tensors]) -> Ranges:
    """For a model with state. It goes on for longer than the data, to see which tensors grow."""
    sequence = list(samples)
    ranges, peaks = calibrate(module, sequence), defaultdict[Node, list[float]](list)

    def watch(node: Node, value: Tensor) -> None:
        peaks[node].append(value.abs().max().item() if value.numel() else 0.0)

    settling = max(len(sequence), _SETTLING_CALLS)
    with suppress(IndexError, RuntimeError):  # A cache with a position of its own runs full.
        run_watched(module, islice(cycle(sequence), 4 * settling), watch, ranges)
    for node, seen in peaks.items():
        # A plain sum is known by its form, as it may grow too slowly to be seen.
        adds_up = op_name(node) in ("add", "sub") and any(
            user.target is aten.copy_.default and user.args[0] in node.args for user in node.users
        )
        ranges[node].grows = adds_up or max(seen) > _GROWTH * max(seen[:settling])
    return ranges
