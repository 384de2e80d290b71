"""DK150 A tensor that is expanded by copying

What: `expand`, `expand_as`, or `repeat` along axes of size one, on a float tensor.
Why: In PyTorch an expansion is free. In ExecuTorch it ends a partition, and a portable kernel
copies the values, often one at a time.
Example:
    value * context.expand_as(value)
Remedy: `export` lets arithmetic broadcast the small tensor itself. For any other op, it expands the
tensor inside XNNPACK, where that is estimated to cost less.
"""

import torch
from torch.fx import Node

from deploykit.backends.xnnpack.kernels.kernel_costs import Work
from deploykit.backends.xnnpack.kernels.support import ARITHMETIC, MAX_RANK, is_delegated
from deploykit.backends.xnnpack.kernels.work import outside_work
from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    aten,
    elements,
    first_input,
    generic_shape,
    is_float_op,
    is_static,
    op_name,
    open_shape,
    rank,
    shape,
)
from deploykit.graph.relayout import is_elementwise
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match


def match(node: Node, context: Context) -> Match | None:
    if op_name(node) in ARITHMETIC and is_elementwise(node):
        return _broadcast_by_user(node)
    if not (_is_expansion(node) and is_static(node) and is_delegated(first_input(node))):
        return None
    if rank(node) > MAX_RANK or any(map(_broadcast_by_user, node.users)):
        return None
    sizes = zip(_source_shape(node), shape(node), strict=True)
    added = [1 if before == after else after for before, after in sizes]
    outside = context.cpu.cost(outside_work(node)) + context.cpu.partition_cost
    inside = context.cpu.cost(Work("add", (elements(node), elements(node) // _run(node))))
    if inside > WORTHWHILE * outside:
        return None
    return Match(
        f"{op_name(node)} runs outside XNNPACK",
        lambda build: build.in_float.add(_source(build, node), torch.zeros(added)),
        waste=1 - inside / outside,
    )


def _broadcast_by_user(user: Node) -> Match | None:
    if op_name(user) not in ARITHMETIC or not is_elementwise(user):
        return None
    for operand in filter(_is_expansion, user.all_input_nodes):
        others = [generic_shape(other) for other in user.all_input_nodes if other is not operand]
        if tuple(map(max, zip(_source_shape(operand), *others, strict=True))) == generic_shape(
            user
        ):
            return _without(user, operand)
    return None


def _without(user: Node, expansion: Node) -> Match:
    return Match(
        "an operand is copied to a size that it could be broadcast to",
        lambda build: build.again(user, {expansion: _source(build, expansion)}),
        waste=1.0,
        nodes=[expansion],
    )


def _is_expansion(node: Node) -> bool:
    if not is_float_op(node, aten.expand.default, aten.repeat.default) or 0 in shape(node):
        return False
    sizes = zip(_source_shape(node), generic_shape(node), strict=True)
    can_reshape = rank(first_input(node)) == rank(node) or open_shape(_source_shape(node))
    return bool(can_reshape) and all(before in (1, after) for before, after in sizes)


def _source_shape(node: Node) -> tuple[int, ...]:
    """The shape of what is expanded, at the rank of the result."""
    sizes = generic_shape(first_input(node))
    return (1,) * (rank(node) - len(sizes)) + sizes


def _source(build: Builder, node: Node) -> Node:
    x = first_input(node)
    return x if rank(x) == rank(node) else build.reshape(x, _source_shape(node))


def _run(node: Node) -> int:
    """The values that one call of XNNPACK's kernel covers: the last axes that expand alike."""
    run, expands = 1, None
    for before, after in zip(_source_shape(node)[::-1], shape(node)[::-1], strict=True):
        if after > 1:
            if expands not in (None, before == 1):
                break
            run, expands = run * after, before == 1
    return run
