"""Groups nodes into units: what XNNPACK fuses into one kernel, and so what gets one precision."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from torch.fx import Graph, Node

from deploykit.backends.xnnpack.kernels.support import (
    ARITHMETIC,
    MEANS,
    MOVES,
    UNARY,
    is_channels_last,
    is_delegated,
)
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    constant_inputs,
    elements,
    is_float,
    only_user,
    op_name,
    variable_inputs,
)

# XNNPACK fuses up to ten nodes into a table, conversions included, and corrupts its heap at ten.
MAX_FUSED_NODES = 9
_MAX_TABLE_NODES = MAX_FUSED_NODES - 2
_FUSED_CLAMPS = ("relu", "hardtanh")


class Kind(Enum):
    LINEAR_MAP = auto()  # A convolution or Linear, with any clamp after it.
    ARITHMETIC = auto()
    TABLE = auto()  # A function of one value: in int8, a lookup table.
    GATED_TABLE = auto()  # x * f(x), also one table.
    MOVE = auto()  # Copies or selects values, so in int8 it keeps its input's scale.
    MEAN = auto()
    FLOAT = auto()  # Delegated, with no int8 kernel.
    OUTSIDE = auto()


@dataclass(frozen=True, eq=False)
class Unit:
    kind: Kind
    nodes: tuple[Node, ...]

    @property
    def head(self) -> Node:
        return self.nodes[0]

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def inputs(self) -> list[Node]:
        """The float activations that come from other units."""
        found = (source for node in self.nodes for source in variable_inputs(node))
        return [node for node in dict.fromkeys(found) if is_float(node) and node not in self.nodes]


def find_units(graph: Graph) -> list[Unit]:
    """Groups all calls of the graph into units, in an order in which they can run."""
    units, taken = [], set[Node]()
    for node in graph.nodes:
        if node.op == "call_function" and node not in taken:
            units.append(_unit_from(node))
            taken.update(units[-1].nodes)
    return units


def is_pointwise_function(node: Node) -> bool:
    """Whether each result depends on one value of one tensor, and on nothing but scalars."""
    if not is_delegated(node) or len(variable_inputs(node)) != 1:
        return False
    if op_name(node) not in ARITHMETIC:
        return op_name(node) in UNARY
    constants = constant_inputs(node)
    # In channels-last, even a scalar is transposed at run time, so XNNPACK sees no constant.
    are_scalars = all(elements(operand) == 1 for operand in constants)
    return are_scalars and not (constants and is_channels_last(node))


def _unit_from(node: Node) -> Unit:
    name = op_name(node)
    if not is_delegated(node):
        return Unit(Kind.OUTSIDE, (node,))
    if LinearMap.of(node):
        return Unit(Kind.LINEAR_MAP, _with_clamp(node, _FUSED_CLAMPS))
    if is_pointwise_function(node):
        return _table_from(node)
    if name in ("add", "sub", "mul"):
        return Unit(Kind.ARITHMETIC, _with_clamp(node, ("relu",) if name == "add" else ()))
    if name in MOVES:
        return Unit(Kind.MOVE, (node,))
    return Unit(Kind.MEAN if name in MEANS else Kind.FLOAT, (node,))


def _with_clamp(node: Node, clamps: tuple[str, ...]) -> tuple[Node, ...]:
    user = only_user(node)
    return (node, user) if user and op_name(user) in clamps else (node,)


def _table_from(first: Node) -> Unit:
    chain, (source,) = [first], variable_inputs(first)
    while (user := only_user(chain[-1])) and len(chain) < _MAX_TABLE_NODES:
        if is_delegated(user) and op_name(user) == "mul" and set(user.args) == {source, chain[-1]}:
            return Unit(Kind.GATED_TABLE, (*chain, user))
        if not is_pointwise_function(user):
            break
        chain.append(user)
    return Unit(Kind.TABLE, tuple(chain))
