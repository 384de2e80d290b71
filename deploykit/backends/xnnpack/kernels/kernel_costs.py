"""What work costs on a CPU, from the tables that benchmarks/calibrate.py measures.

The unit is an estimated cycle on ARM and a nanosecond on x86-64; only ratios are ever shown.
Nothing here imports torch, so that a written program can be costed too.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from deploykit.formats.config.target import Target
from deploykit.formats.number_format import NumberFormat
from deploykit.support.host_cpu import host_cpu_class

MAX_DEPTHWISE_TAPS = 25
MATRIX_KERNELS = ("gemm", "narrow_gemm", "igemm", "bmm", "portable_convolution", "portable_matmul")
KERNEL_NAMES = {
    "gemm": "GEMM", "narrow_gemm": "GEMM", "igemm": "IGEMM", "depthwise": "DWConv",
    "bmm": "batch GEMM", "table": "lookup table",
}  # fmt: skip
_STREAM_KERNELS = {
    "add": ("add", "sub", "maximum", "minimum"),
    "mul": ("mul", "div", "prelu"),
    "clamp": ("relu", "hardtanh", "clamp", "abs", "neg", "ceil", "floor", "pow", "leaky_relu"),
    "hardswish": ("hardswish", "sqrt", "rsqrt"),
    "exp": ("exp",),
    "gelu": ("gelu", "tanh", "log", "sin", "cos"),
    "sigmoid": ("sigmoid",),
    "resize": ("upsample_bilinear2d",),
}
KERNEL_OF = {name: kernel for kernel, names in _STREAM_KERNELS.items() for name in names}
TABLES = Path(__file__).with_name("costs")
_FIRST_CACHE_BYTES = 32 << 10
_TAP_TILES = {
    NumberFormat.INT8: (9, 25),
    NumberFormat.FP32: (4, 9, 25),
    NumberFormat.FP16: (4, 9, 25),
}


@dataclass(frozen=True)
class Work:
    """`sizes` are (rows, depth, columns, taps, groups) for a matrix kernel, (pixels, channels,
    taps) for a depthwise one, and (elements, rows) for any other."""

    kernel: str
    sizes: tuple[int, ...]


def product_work(rows: int, depth: int, columns: int, groups: int = 1) -> Work:
    """Describes a matrix product. In fp32, XNNPACK has a separate kernel for one or two columns."""
    return Work("gemm" if columns > 2 else "narrow_gemm", (rows, depth, columns, 1, groups))


def convolution_work(
    weight_shape: tuple[int, ...], groups: int, pixels: int, *, pointwise: bool
) -> Work:
    """`weight_shape` is [outputs, inputs / groups, *kernel]."""
    outputs, depth, taps = weight_shape[0], weight_shape[1], math.prod(weight_shape[2:])
    if depth == 1 and outputs == groups and taps <= MAX_DEPTHWISE_TAPS:
        return Work("depthwise", (pixels, outputs, taps))
    if pointwise and groups == 1:
        return product_work(pixels, depth, outputs)
    return Work("igemm", (pixels, depth, outputs // groups, taps, groups))


@dataclass(frozen=True)
class KernelCosts:
    name: str
    has_fp16: bool
    lacks_dot_product: bool

    @classmethod
    def of(cls, target: Target) -> Self:
        if target.cpu_class:
            has_fp16 = NumberFormat.FP16.is_fast_with(target.features)
            return cls(target.cpu_class, has_fp16, "dotprod" not in target.features)
        return cls(host_cpu_class(), False, False)

    def cost(self, work: Work, precision: NumberFormat = NumberFormat.FP32) -> float:
        entry = self._entry(work.kernel, precision)
        amounts = features(work, precision, entry["tile"])
        computing = sum(a * b for a, b in zip(amounts, entry["weights"], strict=True))
        return float(
            computing + waiting_cycles(work, precision, _table(self.name).get("memory", ()))
        )

    def tile(self, kernel: str, precision: NumberFormat) -> Sequence[int]:
        return tuple(self._entry(kernel, precision)["tile"])

    def stream(self, kernel: str, count: int, precision: NumberFormat = NumberFormat.FP32) -> float:
        return self.cost(Work(kernel, (count, 0)), precision)

    @property
    def partition_cost(self) -> float:
        """The fixed cost of entering the delegate once more."""
        return self.stream("partition", 0)

    @property
    def last_cache_bytes(self) -> int | None:
        caches = _table(self.name).get("memory")
        return caches[-1][0] if caches else None

    def _entry(self, kernel: str, precision: NumberFormat) -> Any:
        """Looks up a kernel's costs, or those of a plainer format if the table lacks this one."""
        table = _table(self.name)
        in_fp32 = table.get(f"{kernel}/fp32", table["portable/fp32"])
        return table.get(f"{kernel}/{precision}") or table.get(
            f"{kernel}/{precision.fallback}", in_fp32
        )


def features(work: Work, precision: NumberFormat, tile: Sequence[int]) -> list[float]:
    """The amounts that a kernel's cost is linear in, for a given tile size."""
    if work.kernel in MATRIX_KERNELS:
        rows, depth, columns, taps, groups = work.sizes
        padded_rows, padded_depth, padded_columns = map(_round_up, (rows, depth, columns), tile)
        if rows == 1:
            padded_rows = 1  # There is a kernel for a single row.
        outputs = groups * padded_rows * padded_columns
        weight_bytes = depth * columns * taps * precision.weight_bits / 8
        return [
            outputs * padded_depth * taps,
            outputs,
            outputs * (taps if work.kernel == "igemm" else depth % 16 != 0),
            groups * padded_rows,
            groups * rows * depth * taps,
            groups * depth * columns * taps,
            1,
            # Each tile of rows reads all the weights again, from further away if they are large.
            outputs * padded_depth * taps * _missed_share(weight_bytes, _FIRST_CACHE_BYTES),
        ]
    if work.kernel == "depthwise":
        pixels, channels, taps = work.sizes
        padded_taps = next(size for size in _TAP_TILES[precision.activations] if size >= taps)
        values = pixels * _round_up(channels, tile[0])
        return [values * padded_taps, values, pixels * padded_taps, 1]
    return [*work.sizes, 1]


def waiting_cycles(
    work: Work, precision: NumberFormat, caches: Sequence[tuple[int, float]]
) -> float:
    """The cost of fetching what the caches lack. Each has a size, and a price for a missed byte.

    Weights were last used a whole inference ago, so they are taken to miss every cache. The tensors
    that go in and out were used just now, so they miss only as they outgrow a cache.
    """
    tensors, weights = _bytes_moved(work, precision)
    return sum(price * (weights + tensors * _missed_share(tensors, size)) for size, price in caches)


def _missed_share(data_bytes: float, cache_bytes: int) -> float:
    """Other data takes up room too, so misses begin at half a cache's size."""
    return min(1.0, max(0.0, data_bytes / cache_bytes - 0.5))


def _bytes_moved(work: Work, precision: NumberFormat) -> tuple[float, float]:
    value, weight = precision.activations.weight_bits / 8, precision.weight_bits / 8
    if work.kernel in MATRIX_KERNELS:
        rows, depth, columns, taps, groups = work.sizes
        tensors, right = groups * rows * (depth + columns), groups * depth * columns * taps
        if work.kernel in ("bmm", "portable_matmul"):
            return (tensors + right) * value, 0
        return tensors * value, right * weight
    if work.kernel == "depthwise":
        pixels, channels, taps = work.sizes
        return 2 * pixels * channels * value, channels * taps * weight
    result = value
    if work.kernel.startswith("to_"):
        result = NumberFormat(work.kernel.removeprefix("to_")).weight_bits / 8
    # A reduction writes next to nothing, and a pooling's count includes each tap.
    reduces = work.kernel.endswith(("mean", "reduction", "sum", "topk", "pool", "pool2d"))
    return work.sizes[0] * (value if reduces else value + result), 0


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@cache
def _table(name: str) -> Any:
    return json.loads((TABLES / f"{name}.json").read_text())
