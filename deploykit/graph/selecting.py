"""Finds the last steps of a graph that select, such as topk, and what they select from."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from deploykit.graph.builder import copy_module
from deploykit.graph.counted.sizes import counted_axes, counts
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    FLOAT_ONLY,
    FP32_ONLY,
    arguments,
    aten,
    first_input,
    is_float,
    is_tensor,
    op_name,
    origin,
    shape,
)
from deploykit.support.detections import CountedOutput
from deploykit.support.selections import Selection

_RANKINGS = ("topk", "sort")
_PICKS = ("argmax", "argmin")
_THRESHOLDS = ("gt", "ge", "lt", "le")


@dataclass(frozen=True)
class Tail:
    selections: tuple[Selection, ...]
    sources: tuple[Node, ...]  # The float tensors that the selecting steps read.
    counted: tuple[CountedOutput, ...] = ()  # The outputs whose number of rows is selected too.
    exact: tuple[Node, ...] = ()  # The steps that make those from the last layers' results.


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
    counted = _counted_outputs(module, after_layers)
    selections = tuple(
        Selection(output=index, axis=_axis_of(rows[node], shape(node)))
        for index, node in enumerate(outputs)
        if node in rows and index not in (each.output for each in counted)
    )
    if not (counted or any(map(counted_axes, rows))):
        return Tail(selections, tuple(sources) if selections else ())
    # Scores that are all low say nothing in decibels, and coordinates beside them would drown
    # them. So a detector is judged by what its last layers return, and all the rest is exact.
    ends = [outputs[it.output] for it in selections] + [outputs[it.output] for it in counted]
    exact = _ancestors(ends, after_layers - before_layers)
    heads = (source for node in exact for source in node.all_input_nodes if source not in exact)
    fixed = [it for it in heads if is_float(it) and it in after_layers and not counted_axes(it)]
    return Tail(selections, tuple(dict.fromkeys(fixed)), counted, tuple(exact))


def _counted_outputs(
    module: GraphModule, after_layers: Collection[Node]
) -> tuple[CountedOutput, ...]:
    """Finds the outputs with a number of rows that the layers' rounding can change."""
    uncertain = {symbol for symbol, (node, _) in counts(module).items() if node in after_layers}
    found, firsts = [], dict[Any, int]()
    outputs: Any = module.graph.output_node().args[0]
    for index, node in enumerate(outputs):
        if len(axes := counted_axes(node)) == 1:
            size = node.meta["val"].shape[axes[0]].node.expr
            if not uncertain.isdisjoint(size.free_symbols):
                first = firsts.setdefault(size, index)
                found.append(CountedOutput(output=index, axis=axes[0], rows_of=first))
    return tuple(found)


def _ancestors(ends: Sequence[Node], within: Collection[Node]) -> dict[Node, None]:
    """These nodes and all that they are computed from, as far as that lies `within`."""
    found, pending = dict[Node, None](), list(ends)
    while pending:
        if (node := pending.pop()) in within and node not in found:
            found[node] = None
            pending += node.all_input_nodes
    return found


def written_values(module: GraphModule, state: Collection[str]) -> list[Node]:
    """The float tensors that a call leaves in these buffers."""
    writes = module.graph.find_nodes(op="call_function", target=aten.copy_.default)
    values = (write.args[1] for write in writes if first_input(write).target in state)
    return [value for value in values if is_tensor(value) and is_float(value)]


def with_outputs(module: GraphModule, extra: Sequence[Node], exact: Sequence[Node]) -> GraphModule:
    """A copy that also returns the `extra` nodes, and keeps the `exact` ones in fp32."""
    result = copy_module(module)
    twins = dict(zip(module.graph.nodes, result.graph.nodes, strict=True))
    for node in exact:
        twins[node].meta |= {FLOAT_ONLY: True, FP32_ONLY: True}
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
