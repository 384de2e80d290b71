"""DK145 Scattered rows

What: Writing or adding whole rows at the places that a mask selects, as routed experts do with
`index_add_` or `out[mask] = rows`, and reading them by a mask of several axes.
Why: The portable kernel works out the coordinates of every value. That takes about 100 cycles each,
and can be more than the experts themselves.
Example:
    x.index_add(0, rows := torch.where(x[:, 0] > 0)[0], x[rows])
Remedy: `export` numbers the mask's true elements, and has each row of the result fetch its values
by that number with `index_select`, which copies whole rows.
"""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    STATE,
    arguments,
    aten,
    dynamic_axes,
    first_input,
    is_float_op,
    is_op,
    is_tensor,
    rank,
    shape,
)
from deploykit.rules.rulebook.rule import Context, Match

Rewrite = Callable[[Builder], Node]
# Numbering a row costs about as much as copying this many values.
_LEAST_ROW = 32
# The result is copied and added once for each element that the mask has for one row.
_MOST_SLOTS = 8


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, aten.index.Tensor, aten.index_put.default):
        return None
    given = arguments(node)
    base, indices = given["self"], given["indices"]
    columns = list(filter(None, map(_column_of, indices)))
    if len(columns) < len(indices) or math.prod(shape(base)[len(indices) :]) < _LEAST_ROW:
        return None
    mask, axes = columns[0][0], [axis for _, axis in columns]
    selected = [_sizes(mask)[axis] for axis in axes]
    if any(it is not mask for it, _ in columns) or selected != _sizes(base)[: len(axes)]:
        return None
    reads = node.target is aten.index.Tensor
    rewrite = _reading(base, indices) if reads else _writing(node, mask, axes)
    message = "rows are moved outside XNNPACK, one value at a time"
    return Match(message, rewrite, waste=0.9) if rewrite else None


def _reading(base: Node, indices: list[Node]) -> Rewrite | None:
    def rewrite(build: Builder) -> Node:
        rows = indices[0]
        for index, size in zip(indices[1:], build.sizes(base)[1:], strict=False):
            rows = build(aten.add.Tensor, build(aten.mul.Scalar, rows, size), index)
        return build(aten.index_select.default, _as_rows(build, base, len(indices)), 0, rows)

    return rewrite if len(indices) > 1 else None  # For one index, the kernel copies whole rows.


def _writing(node: Node, mask: Node, axes: list[int]) -> Rewrite | None:
    given = arguments(node)
    base, values = given["self"], given["values"]
    others = [axis for axis in range(rank(mask)) if axis not in axes]
    is_whole = _sizes(values) == [*_sizes(given["indices"][0]), *_sizes(base)[len(axes) :]]
    is_regular = len(others) + len(axes) == rank(mask) and not {*others} & {*dynamic_axes(mask)}
    slots = math.prod(shape(mask)[axis] for axis in others)
    # Of two writes to one row, PyTorch does not say which one stays.
    most = _MOST_SLOTS if given["accumulate"] else 1
    if base.meta.get(STATE) or not (is_whole and is_regular and 0 < slots <= most):
        return None

    def rewrite(build: Builder) -> Node:
        numbers, rows = (
            _numbered(build, mask, others + axes, slots),
            _as_rows(build, base, len(axes)),
        )
        written = (_added if given["accumulate"] else _overwritten)(build, rows, values, numbers)
        return build.view(written, build.sizes(base))

    return rewrite


def _column_of(index: Node | None) -> tuple[Node, int] | None:
    """Returns the mask and its axis if `index` is one column of the mask's nonzero()."""
    if not (is_tensor(index) and rank(index) == 1):
        return None
    column = first_input(index) if is_op(index, aten.reshape.default) else index
    if is_op(column, aten.nonzero.default):
        return (first_input(column), 0) if rank(first_input(column)) == 1 else None
    if not is_op(column, aten.select.int, aten.slice.Tensor):
        return None
    found, given = first_input(column), arguments(column)
    if not (is_op(found, aten.nonzero.default) and given["dim"] % 2 == 1):
        return None
    if rank(column) == 2 and shape(column)[1] != 1:
        return None
    axis = given.get("index", given.get("start")) or 0
    mask = first_input(found)
    return (mask, axis % rank(mask)) if isinstance(axis, int) else None


def _as_rows(build: Builder, x: Node, merged_axes: int) -> Node:
    return x if merged_axes == 1 else build.view(x, [-1, *build.sizes(x)[merged_axes:]])


def _sizes(node: Node) -> list[str]:
    return list(map(str, node.meta["val"].shape))


def _numbered(build: Builder, mask: Node, order: list[int], slots: int) -> list[Node]:
    """For each slot and row, the place of that element in nonzero() counted from 1, or else 0."""
    is_set = build(aten.ne.Scalar, build.view(mask, [-1]), 0)
    is_set = build(aten._to_copy.default, is_set, dtype=torch.int64)
    numbers = build(aten.mul.Tensor, build(aten.cumsum.default, is_set, 0), is_set)
    by_slot = build.view(build.permute(build.view(numbers, build.sizes(mask)), order), [slots, -1])
    return [build(aten.select.int, by_slot, 0, slot) for slot in range(slots)]


def _added(build: Builder, base: Node, values: Node, numbers: list[Node]) -> Node:
    zeros = build(aten.full.default, [1, *build.sizes(base)[1:]], 0.0)
    table = build.cat([zeros, values], 0)
    return reduce(
        build.add, (build(aten.index_select.default, table, 0, it) for it in numbers), base
    )


def _overwritten(build: Builder, base: Node, values: Node, slots: list[Node]) -> Node:
    (numbers,) = slots
    length = build.sizes(base)[0]
    own = build(aten.arange.start_step, 0, length)
    new = build(
        aten.add.Tensor, numbers, build(aten.scalar_tensor.default, length, dtype=torch.int64)
    )
    rows = build(
        aten.where.self, build(aten.eq.Scalar, numbers, 0), own, build(aten.sub.Tensor, new, 1)
    )
    return build(aten.index_select.default, build.cat([base, values], 0), 0, rows)
