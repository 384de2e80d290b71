"""DK145 Scattered rows

What: Writing or adding whole rows at the places that a mask selects, as routed experts do with
`index_add_` or `out[mask] = rows`.
Why: The portable kernel works out the coordinates of every value. That takes about 100 cycles each,
and can be more than the experts themselves.
Example:
    x.index_add(0, rows := torch.where(x[:, 0] > 0)[0], x[rows])
Remedy: `export` numbers the mask's true elements, and has each row of the result fetch its values
by that number with `index_select`, which copies whole rows.
"""

import math
from functools import reduce

import torch
from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    STATE,
    arguments,
    aten,
    first_input,
    is_float,
    is_op,
    is_tensor,
    rank,
    shape,
)
from deploykit.rules.rulebook.rule import Context, Match

# Numbering a row costs about as much as copying this many values.
_LEAST_ROW = 32
# The result is copied and added once for each element that the mask has for one row.
_MOST_SLOTS = 8


def match(node: Node, context: Context) -> Match | None:
    if not (is_op(node, aten.index_put.default) and is_float(node)):
        return None
    given = arguments(node)
    base, values, (index, *others) = given["self"], given["values"], given["indices"]
    if others or base.meta.get(STATE) or not (found := _mask_of(index)):
        return None
    mask, axis = found
    slots = _sizes(mask)
    fits = slots.pop(axis) == _sizes(base)[0] and _sizes(values)[1:] == _sizes(base)[1:]
    if not (fits and _sizes(values)[0] == _sizes(index)[0] and all(map(str.isdigit, slots))):
        return None
    count = math.prod(map(int, slots))
    # Of two writes to one row, PyTorch does not say which one stays.
    most = _MOST_SLOTS if given["accumulate"] else 1
    if not 0 < count <= most or math.prod(shape(base)[1:]) < _LEAST_ROW:
        return None

    def rewrite(build: Builder) -> Node:
        numbers = _numbered(build, mask, axis, count)
        if given["accumulate"]:
            return _added(build, base, values, numbers)
        return _overwritten(build, base, values, *numbers)

    return Match("rows are written outside XNNPACK, one value at a time", rewrite, waste=0.9)


def _mask_of(index: Node | None) -> tuple[Node, int] | None:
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


def _sizes(node: Node) -> list[str]:
    return list(map(str, node.meta["val"].shape))


def _numbered(build: Builder, mask: Node, axis: int, slots: int) -> list[Node]:
    """For each slot and row, the place of that element in nonzero() counted from 1, or else 0."""
    is_set = build(aten.ne.Scalar, build.view(mask, [-1]), 0)
    is_set = build(aten._to_copy.default, is_set, dtype=torch.int64)
    numbers = build(aten.mul.Tensor, build(aten.cumsum.default, is_set, 0), is_set)
    if slots == 1:
        return [numbers]
    order = [*(it for it in range(rank(mask)) if it != axis), axis]
    by_slot = build.view(build.permute(build.view(numbers, build.sizes(mask)), order), [slots, -1])
    return [build(aten.select.int, by_slot, 0, slot) for slot in range(slots)]


def _added(build: Builder, base: Node, values: Node, numbers: list[Node]) -> Node:
    zeros = build(aten.full.default, [1, *build.sizes(base)[1:]], 0.0)
    table = build.cat([zeros, values], 0)
    return reduce(
        build.add, (build(aten.index_select.default, table, 0, it) for it in numbers), base
    )


def _overwritten(build: Builder, base: Node, values: Node, numbers: Node) -> Node:
    length = build.sizes(base)[0]
    own = build(aten.arange.start_step, 0, length)
    new = build(
        aten.add.Tensor, numbers, build(aten.scalar_tensor.default, length, dtype=torch.int64)
    )
    rows = build(
        aten.where.self, build(aten.eq.Scalar, numbers, 0), own, build(aten.sub.Tensor, new, 1)
    )
    return build(aten.index_select.default, build.cat([base, values], 0), 0, rows)
