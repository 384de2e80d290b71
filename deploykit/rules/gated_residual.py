"""DK151 A tensor that is added to a scaled copy of itself

What: `x + x * gate`, where the gate is far smaller than `x`, as in ConvNeXt V2's response
normalization and in residual attention. Further small factors and shifts may come between.
Why: Each product and sum is a pass over the large tensor.
Example:
    x + self.weight * (x * gate) + self.bias
Remedy: `export` combines the small operands first, and multiplies the large tensor once.
"""

import math

import torch
from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import aten, elements, generic_shape, is_op, only_user, shape
from deploykit.graph.relayout import is_elementwise
from deploykit.rules.rulebook.rule import Context, Match

KERNELS = "Add|Multiply"
# The small operands are combined in float, where a value costs up to four times as much as in int8.
_LEAST_RATIO = 8

Step = tuple[Node, Node]  # A product or sum, and its small operand.


def match(node: Node, context: Context) -> Match | None:
    if not (is_op(node, aten.add.Tensor) and is_elementwise(node)):
        return None
    if len(sides := node.all_input_nodes) != 2:
        return None
    for x, branch in (sides, sides[::-1]):
        steps = _steps(x, branch)
        if not any(step.target is aten.mul.Tensor for step, _ in steps):
            continue
        combined = math.prod(torch.broadcast_shapes(*(shape(small) for _, small in steps)))
        if _LEAST_RATIO * combined <= elements(x):
            return _match(node, x, steps)
    return None


def _steps(x: Node, branch: Node) -> list[Step]:
    """Lists the products and sums that lead from `x` to `branch`, or none if other ops do."""
    steps: list[Step] = []
    while branch is not x:
        is_step = is_op(branch, aten.mul.Tensor, aten.add.Tensor) and is_elementwise(branch)
        if not (is_step and only_user(branch) and len(branch.all_input_nodes) == 2):
            return []
        small, large = sorted(branch.all_input_nodes, key=elements)
        if generic_shape(large) != generic_shape(branch):
            return []
        steps.insert(0, (branch, small))
        branch = large
    return steps


def _match(node: Node, x: Node, steps: list[Step]) -> Match:
    def rewrite(build: Builder) -> Node:
        exact = build.in_float
        scale: Node | None = None
        shift: Node | None = None
        for step, small in steps:
            if step.target is aten.mul.Tensor:
                scale = exact.mul(scale, small) if scale else small
                shift = exact.mul(shift, small) if shift else None
            else:
                shift = exact.add(shift, small) if shift else small
        assert scale is not None
        scaled = build.mul(x, exact.add(scale, 1.0))
        return build.add(scaled, shift) if shift else scaled

    passes = [*(step for step, _ in steps), node]
    message = f"{len(passes)} passes over a tensor only scale and shift it"
    return Match(message, rewrite, waste=0.5, nodes=passes)
