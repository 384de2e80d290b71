"""Keeps number formats away from tensors whose values the calibration data does not show."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.frontend.data.noise import noise_like
from deploykit.frontend.structure import Tensors
from deploykit.graph.counted.sizes import counted_axes
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    FLOAT_ONLY,
    aten,
    elements,
    is_float,
    op_name,
    origin,
    variable_inputs,
)
from deploykit.graph.running import CallWithState, run_watched
from deploykit.verification.calls import Schedule

_ARITHMETIC = ("add", "sub", "mul", "div")
_LOSSY = frozenset(NumberFormat) - {NumberFormat.FP32}
# Where the example is a placeholder around 1, the app may pass pixels or even 16-bit sound.
_LOUDER = 2.0**15
FP16_PEAK = 1e4  # This leaves room for unseen inputs and partial sums below fp16's largest value.


@dataclass(frozen=True)
class Restriction:
    barred: frozenset[NumberFormat]
    reason: str


_AFTER_MOVING_STATE = Restriction(
    frozenset({NumberFormat.INT8}),
    "it follows state that is still moving when the data ends, so no fixed range would hold",
)
_AFTER_BAG = Restriction(
    frozenset({NumberFormat.INT8}),
    "it follows an embedding bag, whose range depends on how many rows the bag has",
)
ON_ARM = Restriction(frozenset({NumberFormat.FP16}), "in fp16 it is far less exact on ARM")
_UPDATE = Restriction(_LOSSY, "it updates slowly moving state, in which rounding errors add up")
# Raw features can differ in scale by any factor, and one int8 scale would erase the smaller ones.
_FIRST_LAYER = Restriction(_LOSSY, "it reads the model's input, of which no real sample is known")
_OF_ANY_SCALE = Restriction(
    frozenset({NumberFormat.FP16}), "it grows with the model's input, whose real scale is unknown"
)
_ROUTER = Restriction(
    _LOSSY, "it decides which layers a row goes to, so any error can be a large one"
)
# All layers before a router stay exact if they have at most this share of the multiply-adds.
_CHEAP_SHARE = 0.1


def find_restrictions(
    module: GraphModule, formats: AllowedFormats, schedule: Schedule
) -> dict[Node, list[Restriction]]:
    graph, found = module.graph, defaultdict[Node, list[Restriction]](list)
    buffers = graph.find_nodes(op="get_attr")
    after_state = _downstream(graph, (it for it in buffers if it.target in schedule.moving_state))
    groups: dict[Restriction, Iterable[Node]] = {
        _ROUTER: _routers(graph),
        _AFTER_MOVING_STATE: after_state,
        _AFTER_BAG: _downstream(graph, filter(_delimits_a_bag, graph.nodes)),
        _UPDATE: _updates(graph, schedule.moving_state, after_state),
    }
    if not (schedule.held_out or formats.named):
        if NumberFormat.FP16 in formats:
            groups[_OF_ANY_SCALE] = _overflowing(module, schedule.standalone(0))
        groups[_FIRST_LAYER] = _first_layers(graph)
    for restriction, nodes in groups.items():
        for node in nodes:
            found[node].append(restriction)
    return dict(found)


def _downstream(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _delimits_a_bag(node: Node) -> bool:
    """Whether an embedding bag computes with its offsets or indices here, as its length varies."""
    place, reads_integers = origin(node), not all(map(is_float, variable_inputs(node)))
    only_looks_up = op_name(node) in ("reshape", "to", "embedding")
    return bool(place and place.op == "embedding_bag") and reads_integers and not only_looks_up


def _routers(graph: Graph) -> set[Node]:
    """Finds what selects the rows for later layers, back to and including the nearest layers."""
    work = {
        it: elements(it) * layer.weight[0].numel()
        for it in graph.nodes
        if (layer := LinearMap.of(it))
    }
    routed = set[Node]()
    for node in reversed(graph.nodes):
        if counted_axes(node) and (node in work or not routed.isdisjoint(node.users)):
            routed.add(node)
    before = {node for node in routed if op_name(node) == "nonzero"}
    nearest = set(before)
    for node in reversed(graph.nodes):
        if not before.isdisjoint(node.users):
            before.add(node)
        if any(user in nearest and user not in work for user in node.users):
            nearest.add(node)
    is_cheap = sum(work.get(node, 0) for node in before) <= _CHEAP_SHARE * sum(work.values())
    return before if is_cheap else nearest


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


def _overflowing(module: GraphModule, call: Tensors) -> set[Node]:
    """Finds the nodes that would read or write values too large for fp16 if the input were loud.

    Those after a norm or a bounded activation are not among them.
    """
    tensors = {node for node in module.graph.nodes if is_float(node) and node.op != "get_attr"}
    found = set[Node]()

    def watch(node: Node, value: Tensor) -> None:
        if value.numel() and not value.abs().max() <= FP16_PEAK:
            found.update((node, *node.users))

    state = getattr(call, "state", {})
    calls = [CallWithState(each, state) for each in noise_like(call, _LOUDER)]
    try:
        run_watched(module, calls, watch, tensors)
    except (IndexError, RuntimeError):  # The model may compute an index from its input.
        return tensors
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
