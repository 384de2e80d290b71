"""DK128 A depthwise convolution that is neither 3x3 nor 5x5, on QNNPACK

What: A convolution with one channel in each group and any other kernel, such as 7x7 or a 1-D one.
Why: QNNPACK has depthwise kernels for exactly 3x3 and 5x5. Any other size runs as one general
convolution for each channel, which fills one column of each 8x8 tile.
Example:
    nn.Conv2d(96, 96, 7, padding=3, groups=96)
Remedy: `export` writes it as a sum of dilated 3x3 and 5x5 convolutions, which is exact.
"""

from dataclasses import replace
from functools import cache, reduce
from itertools import product

import torch
import torch.nn.functional as F
from torch.fx import Node

from deploykit.backends.qnnpack import kernels
from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import aten, elements
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match, Phase

BACKENDS = ("qnnpack",)
KERNELS = "conv"
PHASE = Phase.LATE  # DK137 would add the pieces up again.
Offset = tuple[int, int]  # A tap's distance from the kernel's centre.
Piece = tuple[int, Offset, frozenset[Offset]]  # Its size, its dilation and the taps that it takes.


def match(node: Node, context: Context) -> Match | None:
    layer = LinearMap.of(node)
    if not (layer and context.quantizes and len(layer.kernel) <= 2):
        return None
    if kernels.layer_kernel(layer) != "generic_depthwise":
        return None
    image = layer if len(layer.kernel) == 2 else layer.as_2d()
    costs = kernels.costs_for(context.abi)
    pieces = _cover(image.kernel[0] // 2, image.kernel[1] // 2, costs)
    after = elements(node) * sum(_rate(size, costs) for size, _, _ in pieces)
    before = costs.cost(node, int8=True)
    if after > WORTHWHILE * before:
        return None

    def rewrite(build: Builder) -> Node:
        flat = len(layer.kernel) == 1
        x = build(aten.unsqueeze.default, layer.input, 2) if flat else layer.input
        parts = [_emit(build, image, x, piece, piece is pieces[0]) for piece in pieces]
        total = reduce(build.add, parts)
        return build(aten.squeeze.dims, total, [2]) if flat else total

    size = "x".join(map(str, layer.kernel))
    message = f"depthwise kernel {size} has no QNNPACK kernel, so it runs channel by channel"
    return Match(message, rewrite, waste=1 - after / before)


def _rate(size: int, costs: kernels.Costs) -> float:
    """Returns the instructions for each output of a piece, including adding it to the sum."""
    kernel = kernels.FAST_DEPTHWISE[size, size]
    return size**2 * costs.rate(kernel, int8=True) + costs.rate("add", int8=True)


@cache
def _cover(rows: int, columns: int, costs: kernels.Costs) -> tuple[Piece, ...]:
    """Covers the kernel with pieces, greedily taking the most new taps for the cost.

    All pieces are centred, so their padding alone lines them up.
    """
    left = set(product(range(-rows, rows + 1), range(-columns, columns + 1)))
    shapes = list(product((5, 3), product(range(1, rows + 2), range(1, columns + 2))))
    pieces = []
    while left:
        options = [(size, gaps, frozenset(left & set(_taps(size, gaps)))) for size, gaps in shapes]
        pieces.append(max(options, key=lambda piece: len(piece[2]) / _rate(piece[0], costs)))
        left -= pieces[-1][2]
    return tuple(pieces)


def _taps(size: int, gaps: Offset) -> list[Offset]:
    steps = range(-(size // 2), size // 2 + 1)
    return [(row * gaps[0], column * gaps[1]) for row, column in product(steps, steps)]


def _emit(build: Builder, layer: LinearMap, x: Node, piece: Piece, with_bias: bool) -> Node:
    size, gaps, taken = piece
    even = [1 - length % 2 for length in layer.kernel]  # These get a last tap of zero.
    whole = F.pad(layer.weight, (0, even[1], 0, even[0]))
    centre, nothing = [length // 2 for length in layer.kernel], torch.zeros(layer.outputs, 1)
    taps = [
        whole[:, :, centre[0] + row, centre[1] + column] if (row, column) in taken else nothing
        for row, column in _taps(size, gaps)
    ]
    margins = []
    for axis, dilation in enumerate(layer.dilation):
        needed = layer.padding[axis] + (size // 2 * gaps[axis] - centre[axis]) * dilation
        margins.append((needed, needed + even[axis] * dilation))
    part = replace(
        layer,
        weight=torch.stack(taps, -1).reshape(layer.outputs, 1, size, size),
        bias=layer.bias if with_bias else None,
        dilation=tuple(gap * spacing for gap, spacing in zip(gaps, layer.dilation, strict=True)),
    )
    return part.emit_padded(build, x, margins)
