"""DK112 split, chunk or an integer index

What: `split`, `chunk`, or indexing with an integer, on a float tensor.
Why: XNNPACK has only slices, so each of these ends a partition and runs in float.
Example:
    left, right = x.chunk(2, dim=1)
Remedy: `export` writes them as slices.
Ops: split_with_sizes
"""

import operator

from torch.fx import Node

from deploykit.graph.nodes import (
    arguments,
    aten,
    dynamic_axes,
    first_input,
    generic_shape,
    is_float_op,
    is_op,
    open_shape,
    rank,
    shape,
)
from deploykit.rules.rulebook.rule import Context, Match, Phase

PHASE = Phase.EARLY


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, operator.getitem, aten.select.int):
        return None
    is_split = node.target is operator.getitem
    call = first_input(node) if is_split else node
    if is_split and not is_op(call, aten.split_with_sizes.default):
        return None
    given = arguments(call)
    source = given["self"]
    axis = given["dim"] % rank(source)
    is_dynamic = len(call.all_input_nodes) > 1 or axis in dynamic_axes(source)
    if is_dynamic or not open_shape(generic_shape(node)):
        return None
    if is_split:
        position = node.args[1]
        start, length = sum(given["split_sizes"][:position]), given["split_sizes"][position]
    else:
        start, length = given["index"] % shape(source)[axis], 1
    return Match(
        f"{'split' if is_split else 'an integer index'} runs outside XNNPACK",
        lambda build: build.reshape(
            build.slice(source, axis, start, start + length), generic_shape(node)
        ),
    )
