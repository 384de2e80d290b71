"""Keeps number formats away from tensors whose values the calibration data does not show."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch.fx import Graph, Node

from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.frontend.calls import Schedule
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import FLOAT_ONLY, aten, is_float, op_name

_ARITHMETIC = ("add", "sub", "mul", "div")
_LOSSY = frozenset(NumberFormat) - {NumberFormat.FP32}


@dataclass(frozen=True)
class Restriction:
    barred: frozenset[NumberFormat]
    reason: str


_AFTER_MOVING_STATE = Restriction(
    frozenset({NumberFormat.INT8}),
    "it follows state that is still moving when the data ends, so no fixed range would hold",
)
_UPDATE = Restriction(_LOSSY, "it updates slowly moving state, in which rounding errors add up")
# Raw features can differ in scale by any factor, and one int8 scale would erase the smaller ones.
_FIRST_LAYER = Restriction(_LOSSY, "it reads the model's input, of which no real sample is known")


def find_restrictions(
    graph: Graph, formats: AllowedFormats, schedule: Schedule
) -> dict[Node, Restriction]:
    found = dict.fromkeys(_downstream(graph, schedule.moving_state), _AFTER_MOVING_STATE)
    found |= dict.fromkeys(_updates(graph, schedule.moving_state, found), _UPDATE)
    if not (schedule.held_out or formats.named):
        found |= dict.fromkeys(_first_layers(graph), _FIRST_LAYER)
    return found


def _downstream(graph: Graph, state: Collection[str]) -> set[Node]:
    found = {node for node in graph.find_nodes(op="get_attr") if node.target in state}
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _updates(graph: Graph, state: Collection[str], downstream: Collection[Node]) -> set[Node]:
    """Finds the arithmetic that makes the next value of some state from its last one."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    sources = {node.args[1] for node in writes if node.args[0].target in state}
    found = set[Node]()
    for node in reversed(graph.nodes):
        feeds_state = node in sources or not found.isdisjoint(node.users)
        if feeds_state and node in downstream and op_name(node) in _ARITHMETIC:
            found.add(node)
    return found


def _first_layers(graph: Graph) -> Iterator[Node]:
    """Yields the layers with weights that a float input reaches before any other."""
    raw, mixed = set(filter(is_float, graph.find_nodes(op="placeholder"))), set[Node]()
    for node in graph.nodes:
        is_layer = LinearMap.of(node) is not None and not node.meta.get(FLOAT_ONLY)
        if not mixed.isdisjoint(node.all_input_nodes):
            mixed.add(node)
        elif not raw.isdisjoint(node.all_input_nodes):
            (mixed if is_layer else raw).add(node)
            if is_layer:
                yield node
