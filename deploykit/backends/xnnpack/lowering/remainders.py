"""Gives `%` on dynamic sizes its meaning in Python. The runtime's has the sign of the dividend."""

import operator
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from deploykit.graph.nodes import op_name


def floor_remainders(module: GraphModule) -> None:
    """This comes after all tracing, which would simplify the result back to what it was."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in list(filter(_may_differ, part.graph.nodes)):
                _through_floor_division(node)
            part.recompile()


def _may_differ(node: Node) -> bool:
    return op_name(node) == "mod" and not all(
        statically_known_true(_value(side) >= 0) for side in node.args
    )


def _through_floor_division(node: Node) -> None:
    dividend, divisor = node.args

    def call(function: Any, *operands: Any) -> Node:
        with node.graph.inserting_before(node):
            made = node.graph.call_function(function, operands)
        made.meta["val"] = function(*map(_value, operands))
        return made

    multiple = call(operator.mul, call(operator.floordiv, dividend, divisor), divisor)
    node.target, node.args = operator.sub, (dividend, multiple)


def _value(operand: Any) -> Any:
    return operand.meta["val"] if isinstance(operand, Node) else operand
