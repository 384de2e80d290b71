"""DK141 Indexing by constants

What: Reading or writing at constant indices: a list of indices, `gather`, `flip`, `roll`, `unfold`,
circular padding, `index_add`, or an assignment to a part of a tensor.
Why: XNNPACK has none of these. Most of their portable kernels work out the coordinates of every
value, which takes 60 to 160 cycles, and each ends a partition.
Example:
    features.roll((-3, -3), (1, 2))
Remedy: `export` writes slices, permutes and concatenations. Where those would be too many, it
copies whole rows with `index_select`.
"""

import itertools
import math
from collections.abc import Callable

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.kernel_costs import Work
from deploykit.backends.xnnpack.kernels.support import MAX_RANK
from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    aten,
    dynamic_axes,
    elements,
    generic_shape,
    is_float,
    is_op,
    op_name,
    rank,
    shape,
)
from deploykit.rules.indexing.picks import UNCHANGED, Way, cost_outside, op_cost, pick
from deploykit.rules.indexing.rearrangement import GATHERS, Lookup, Rearrangement, rearrangements
from deploykit.rules.indexing.scattering import Scatter
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match

KERNELS = "Slice|Copy|Transpose"
_MOST_ORDERED_AXES = 3  # Every order of the axes of a lookup is tried, if it has no more than this.


def match(node: Node, context: Context) -> Match | None:
    if not is_float(node):
        return None
    name = op_name(node)
    if name in GATHERS:
        return _gather(next(rearrangements(node), None), context)
    if name == "slice_scatter" and (padding := _padding(node)):
        return _gather(padding, context) if padding.nodes[-1] is node else None
    if (scatter := Scatter.of(node)) and (way := scatter.way(context)):
        return _if_cheaper([node], way.cost, lambda build: way.emit(build, scatter.values), context)
    return None


def _padding(node: Node) -> Rearrangement | None:
    """Circular padding fills an empty tensor in steps, and only the last holds no garbage."""
    while later := [user for user in node.users if is_op(user, aten.slice_scatter.default)]:
        node = max(later)
    return next((it for it in itertools.islice(rearrangements(node), 8) if it.lookups), None)


def _gather(moved: Rearrangement | None, context: Context) -> Match | None:
    if moved is None or not moved.lookups or rank(moved.nodes[-1]) > MAX_RANK:
        return None
    source, node, lookups = moved.source, moved.nodes[-1], moved.lookups
    may_reshape = len(dynamic_axes(source)) <= 1
    if not may_reshape and any(it.source_axes != it.result_axes for it in lookups):
        return None
    sizes = [math.prod(shape(source)[axis] for axis in it.source_axes) for it in lookups]
    way, layouts = UNCHANGED, dict[int, tuple[int, ...]]()
    # What shrinks the tensor goes first, so that the rest has less to copy.
    for at in sorted(range(len(sizes)), key=lambda at: lookups[at].index.numel() / sizes[at]):
        step, layouts[at] = _best_layout(context, sizes, at, lookups[at], may_reshape)
        way, sizes[at] = way.then(step), lookups[at].index.numel()
    first = [axis for lookup in lookups for axis in lookup.source_axes]
    last = [axis for at in sorted(layouts) for axis in layouts[at]]
    permutes = [
        elements(x) for x, order in ((source, first), (node, last)) if order != sorted(order)
    ]
    cost = way.cost + sum(op_cost(context, Work("transpose", (count, 0))) for count in permutes)

    def rewrite(build: Builder) -> Node:
        before, after = generic_shape(source), generic_shape(node)
        merged = [math.prod(before[axis] for axis in it.source_axes) for it in lookups]
        x = way.emit(build, _reshaped(build, build.permute(source, first), merged))
        x = _reshaped(build, x, [after[axis] for axis in last])
        return build.permute(x, [last.index(axis) for axis in range(len(last))])

    return _if_cheaper(list(moved.nodes), cost, rewrite, context)


def _best_layout(
    context: Context, sizes: list[int], axis: int, lookup: Lookup, may_reshape: bool
) -> tuple[Way, tuple[int, ...]]:
    """Windows are few slices if their taps come first, so each order of the axes is tried."""
    count = len(lookup.result_axes)
    orders = itertools.permutations(range(count))
    options = [
        (
            pick(
                context, sizes, axis, lookup.index.permute(order).flatten(), may_reshape=may_reshape
            ),
            tuple(lookup.result_axes[at] for at in order),
        )
        for order in itertools.islice(orders, None if count <= _MOST_ORDERED_AXES else 1)
    ]
    return min(options, key=lambda option: option[0].cost)


def _reshaped(build: Builder, x: Node, sizes: list[int]) -> Node:
    return x if tuple(sizes) == generic_shape(x) else build.reshape(x, sizes)


def _if_cheaper(
    nodes: list[Node], cost: float, rewrite: Callable[[Builder], Node], context: Context
) -> Match | None:
    before = sum(cost_outside(context, node) for node in nodes)
    if cost > WORTHWHILE * before:
        return None
    message = f"{op_name(nodes[-1])} with constant indices runs outside XNNPACK"
    return Match(message, rewrite, waste=1 - cost / before, nodes=nodes)
