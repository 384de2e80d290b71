"""Finds the last steps of a graph that select, such as topk, and what they select from."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from deploykit.graph.builder import copy_module
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    arguments,
    aten,
    first_input,
    is_float,
    is_tensor,
    op_name,
    origin,
    shape,
)
from deploykit.support.selections import Selection

_RANKINGS = ("topk", "sort")
_PICKS = ("argmax", "argmin")
_THRESHOLDS = ("gt", "ge", "lt", "le")


@dataclass(frozen=True)
class Tail:
    selections: tuple[Selection, ...]
    sources: tuple[Node, ...]  # The float tensors that the selecting steps read.


def find_tail(module: GraphModule) -> Tail:
    """A choice that later layers depend on, as in a mixture of experts, is no last step."""
    nodes = list(module.graph.nodes)
    after_layers, before_layers = set[Node](), set[Node]()
    for node in nodes:
        if LinearMap.of(node) or not after_layers.isdisjoint(node.all_input_nodes):
            after_layers.add(node)
    for node in reversed(nodes):
        if LinearMap.of(node) or not before_layers.isdisjoint(node.users):
            before_layers.add(node)
    rows: dict[Node, int | None] = {}  # Each node of the tail, with the number of ranked rows.
    sources: dict[Node, None] = {}
    for node in nodes[:-1]:
        earlier = [rows[source] for source in node.all_input_nodes if source in rows]
        chooser = _chooser(node) if node in after_layers and node not in before_layers else None
        if chooser or earlier:
            ranks = chooser and op_name(chooser) in _RANKINGS and shape(node)
            own = shape(node)[arguments(chooser)["dim"]] if chooser and ranks else None
            rows[node] = own or next(filter(None, earlier), None)
            read = (chooser or node).all_input_nodes
            sources |= dict.fromkeys(
                each
                for each in read
                if is_float(each) and each in after_layers and each not in rows
            )
    outputs: Any = nodes[-1].args[0]
    selections = tuple(
        Selection(output=index, axis=_axis_of(rows[node], shape(node)))
        for index, node in enumerate(outputs)
        if node in rows
    )
    return Tail(selections, tuple(sources) if selections else ())


def written_values(module: GraphModule, state: Collection[str]) -> list[Node]:
    """The float tensors that a call leaves in these buffers."""
    writes = module.graph.find_nodes(op="call_function", target=aten.copy_.default)
    values = (write.args[1] for write in writes if first_input(write).target in state)
    return [value for value in values if is_tensor(value) and is_float(value)]


def with_outputs(module: GraphModule, extra: Sequence[Node]) -> GraphModule:
    """A copy that also returns these nodes."""
    result = copy_module(module)
    twins = dict(zip(module.graph.nodes, result.graph.nodes, strict=True))
    outputs: Any = result.graph.output_node().args[0]
    result.graph.output_node().args = ((*outputs, *(twins[node] for node in extra)),)
    result.recompile()
    return result


def without_outputs(module: GraphModule, extra: slice) -> GraphModule:
    """Takes these of its outputs away again."""
    outputs = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
    if outputs[extra]:
        del outputs[extra]
        module.graph.output_node().args = (tuple(outputs),)
        module.graph.eliminate_dead_code()
        module.recompile()
    return module


def _chooser(node: Node) -> Node | None:
    """The op that makes a choice from float values, if `node` holds that choice."""
    if node.target is operator.getitem and node.args[1] == 1:
        call = first_input(node)
        gives_indices = op_name(call) in (*_RANKINGS, "max", "min")
        return call if gives_indices and is_float(first_input(call)) else None
    # Activations such as ELU are decomposed into comparisons, but the user did not write those.
    written = (place := origin(node)) and place.op in _THRESHOLDS
    chooses = op_name(node) in _PICKS or (op_name(node) in _THRESHOLDS and written)
    return node if chooses and is_tensor(node) and is_float(first_input(node)) else None


def _axis_of(rows: int | None, sizes: tuple[int, ...]) -> int | None:
    return sizes.index(rows) if rows and rows > 1 and rows in sizes else None
