"""DK143 Max-unpooling

What: `max_unpool1d` or `max_unpool2d` with the indices of a pooling whose windows do not overlap,
as in SegNet.
Why: XNNPACK pools without indices, so both ops run in portable kernels, and `index_put` takes over
a hundred cycles a value.
Example:
    pooled, indices = F.max_pool2d(x, 2, return_indices=True)
    F.max_unpool2d(self.body(pooled), indices, 2)
Remedy: `export` pools in XNNPACK, and finds each window's first maximum by arithmetic, so that ties
fall as they do in PyTorch.
"""

import math
import operator
from functools import reduce

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.support import pair
from deploykit.graph import builder
from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    arguments,
    aten,
    dynamic_axes,
    first_input,
    generic_shape,
    is_float,
    is_float_op,
    is_op,
    rank,
    shape,
)
from deploykit.rules.rulebook.rule import Context, Match

KERNELS = "Pooling|Transpose"
_MOST_TAPS = 16  # Each tap takes seven ops.


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, aten.max_unpool2d.default):
        return None
    indices = arguments(node)["indices"]
    while is_op(indices, aten.reshape.default):  # The 1-D ops are written as 2-D ones.
        indices = first_input(indices)
    if not is_op(indices, operator.getitem) or not _tiles(pool := first_input(indices)):
        return None
    if generic_shape(node)[:-2] != generic_shape(indices)[:-2] or len(node.all_input_nodes) > 2:
        return None

    def rewrite(build: Builder) -> None:
        builder.replace(node, _unpooled(build, node, pool))
        if not pool._erased and [user.args[1] for user in pool.users] == [0]:
            (maxima,) = pool.users
            builder.replace(maxima, Builder(pool)(aten.max_pool2d.default, *pool.args))

    message = "max-unpooling and its pooling run outside XNNPACK"
    return Match(message, rewrite, waste=0.85, nodes=[node, pool])


def _tiles(pool: Node) -> bool:
    """Whether this is a pooling whose windows lie side by side."""
    if not (is_op(pool, aten.max_pool2d_with_indices.default) and is_float(first_input(pool))):
        return False
    given, x = arguments(pool), first_input(pool)
    kernel = pair(given["kernel_size"])
    is_plain = not any(given["padding"]) and max(given["dilation"]) == 1
    is_inside = all(shape(pool)[at] * kernel[at] <= shape(x)[at] for at in (-2, -1))
    is_fixed = {*dynamic_axes(x)} <= {0} and len(pool.all_input_nodes) == 1
    is_tiled = pair(given["stride"] or [*kernel]) == kernel and 1 < math.prod(kernel) <= _MOST_TAPS
    return is_plain and is_inside and is_fixed and is_tiled


def _unpooled(build: Builder, node: Node, pool: Node) -> Node:
    x, (tall, wide) = first_input(pool), pair(arguments(pool)["kernel_size"])
    *leading, height, width = generic_shape(x)
    rows, columns = shape(pool)[-2:]
    spare = {rank(x) - 2: height - rows * tall, rank(x) - 1: width - columns * wide}
    lines = math.prod(leading) * rows
    # Each tap gets a line of its own, with one value for each window.
    windows = build.pad(x, {axis: (0, -size) for axis, size in spare.items()})
    windows = build.permute(build.reshape(windows, [lines, tall, columns, wide]), (1, 3, 0, 2))
    windows = build.reshape(windows, [tall * wide, lines * columns])
    taps = [build.slice(windows, 0, tap, tap + 1) for tap in range(tall * wide)]
    parts = _shared_out(build, build.reshape(first_input(node), [1, lines * columns]), taps)
    result = build.reshape(build.cat(parts, 0), [tall, wide, lines, columns])
    result = build.permute(result, (2, 0, 3, 1))
    result = build.reshape(result, [*leading, rows * tall, columns * wide])
    result = build.pad(result, {axis: (0, size) for axis, size in spare.items()})
    # An index counts through the flattened plane, whatever size the result is asked to have.
    if missing := math.prod(shape(node)[-2:]) - height * width:
        planes = build.reshape(result, [math.prod(leading), height * width])
        result = build.pad(planes, {1: (0, missing)})
    return build.reshape(result, generic_shape(node))


def _shared_out(build: Builder, values: Node, taps: list[Node]) -> list[Node]:
    """Gives each value to the first tap that holds its window's maximum, and zero to the others."""
    exact = build.in_fp32  # Any rounding between a maximum and its taps would hide their equality.
    largest = reduce(lambda left, right: exact(aten.maximum.default, left, right), taps)
    parts = []
    for tap in taps[:-1]:
        gap = exact(aten.ceil.default, exact.sub(largest, tap))
        passed_on = exact.mul(values, exact(aten.clamp.default, gap, 0.0, 1.0))
        parts.append(exact.sub(values, passed_on))
        values = passed_on
    return [*parts, values]
