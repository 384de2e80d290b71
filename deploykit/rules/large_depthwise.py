"""DK101 A depthwise convolution with more than 25 taps

What: A convolution with one channel in each group and a kernel larger than 5x5, or longer than 25.
Why: XNNPACK's depthwise kernels stop at 25 taps. A larger one is still delegated, but runs as a
general matrix product that fills one column of each tile, and in int8 is slower than in fp32.
Example:
    nn.Conv2d(96, 96, 7, padding=3, groups=96)
Remedy: `export` splits it into a sum of depthwise convolutions of at most 25 taps, which is exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, reduce
from typing import TYPE_CHECKING

from deploykit.backends.xnnpack.kernels.kernel_costs import MAX_DEPTHWISE_TAPS, Work
from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.rules.rulebook.rule import Context, Match, Observation

if TYPE_CHECKING:
    from torch.fx import Node

    from deploykit.graph.builder import Builder
    from deploykit.graph.linear_maps import LinearMap

KERNELS = "DWConv"
Piece = tuple[range, ...]  # The taps that it takes along each axis.

# These count taps: the sizes of XNNPACK's kernels, and the overheads of each piece.
_KERNEL_SIZES = (9, MAX_DEPTHWISE_TAPS)
_SUM_COST, _MARGIN_COST = 2, 3
_MAX_STEP = 8


def inspect(survey: Survey) -> Iterator[Observation]:
    for it in survey.layers:
        if not (it.window and it.work.kernel == "igemm"):
            continue
        pixels, depth, columns, taps, groups = it.work.sizes
        if depth == columns == 1 < groups and taps > MAX_DEPTHWISE_TAPS:
            sizes = ((pixels, groups, math.prod(map(len, piece))) for piece in _pieces(it.window))
            after = sum(
                survey.cpu.cost(Work("depthwise", each), it.number_format) for each in sizes
            )
            size = "x".join(map(str, it.window))
            message = f"depthwise kernel {size} has {taps} taps, so it runs as a generic IGEMM"
            yield Observation(message, it.origin, it.shapes, it.cost, max(0.0, it.cost - after))


def match(node: Node, context: Context) -> Match | None:
    from deploykit.graph.linear_maps import LinearMap

    layer = LinearMap.of(node)
    if not (
        layer and layer.is_depthwise and layer.taps > MAX_DEPTHWISE_TAPS and len(layer.kernel) <= 2
    ):
        return None
    pieces = _pieces(layer.kernel)
    return Match(
        "a depthwise kernel has too many taps",
        lambda build: reduce(
            build.add, (_emit(build, layer, piece, piece is pieces[0]) for piece in pieces)
        ),
    )


def _pieces(kernel: tuple[int, ...]) -> tuple[Piece, ...]:
    return _best_split(kernel, MAX_DEPTHWISE_TAPS, 1)[1]


@cache
def _best_split(kernel: tuple[int, ...], room: int, taken: int) -> tuple[int, tuple[Piece, ...]]:
    """Cuts the first axis, then the rest for each part. `taken` is the taps of earlier axes."""
    if not kernel:
        return next(size for size in _KERNEL_SIZES if size >= taken) + _SUM_COST, ((),)
    options = []
    for parts in _partitions(kernel[0], room):
        cost, pieces = 0, list[Piece]()
        for part in parts:
            rest_cost, rest = _best_split(kernel[1:], room // len(part), taken * len(part))
            centred = part[0] + part[-1] == kernel[0] - 1  # Only then can its own padding align it.
            cost += rest_cost + (0 if centred else _MARGIN_COST * len(rest))
            pieces += [(part, *others) for others in rest]
        options.append((cost, tuple(pieces)))
    return min(options, key=lambda option: option[0])


def _partitions(length: int, room: int) -> Iterator[list[range]]:
    whole = range(length)
    for step in range(1, min(length, _MAX_STEP) + 1):
        for size in range(1, min(room, length) + 1):
            lattices = [whole[start::step] for start in range(step)]
            yield [
                taps[start : start + size]
                for taps in lattices
                for start in range(0, len(taps), size)
            ]
    if 2 < length <= room + 2 and room > 1:
        yield [whole[1:-1], whole[:: length - 1]]


def _emit(build: Builder, layer: LinearMap, piece: Piece, with_bias: bool) -> Node:
    margins, dilation = [], []
    for taps, size, gap, own in zip(
        piece, layer.kernel, layer.dilation, layer.padding, strict=True
    ):
        margins.append((own - taps[0] * gap, own - (size - 1 - taps[-1]) * gap))
        dilation.append(gap * taps.step if len(taps) > 1 else 1)
    weight = layer.weight[:, :, *(slice(taps[0], taps[-1] + 1, taps.step) for taps in piece)]
    bias = layer.bias if with_bias else None
    part = replace(layer, weight=weight, bias=bias, dilation=tuple(dilation))
    return part.emit_padded(build, layer.input, margins)
