"""Turns inlined branches back into torch.cond after partitioning, so that only one of them runs."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import Graph, GraphModule, Node

from deploykit.graph.branches import branch_paths, selection_of, selections_by_cond


def restore_branches(module: GraphModule) -> None:
    """Works from the outermost torch.cond inwards. The delegates already hold their weights."""
    while found := selections_by_cond(module.graph):
        paths = branch_paths(module.graph)
        _outline(module, next(selections for selections in found if not paths[selections[0]]))
        module.recompile()


def _outline(module: GraphModule, selections: Sequence[Node]) -> None:
    graph, index, paths = module.graph, selection_of(selections[0]), branch_paths(module.graph)
    bodies = [
        [node for node in graph.nodes if paths[node][:1] == ((index, taken),)]
        for taken in (True, False)
    ]
    results: list[Any] = [[node.args[side] for node in selections] for side in (1, 2)]
    inside = [*bodies[0], *bodies[1]]
    read = [source for node in inside for source in node.all_input_nodes]
    operands = [
        node for node in dict.fromkeys(read + results[0] + results[1]) if node not in inside
    ]
    with graph.inserting_before(selections[-1]):
        branches = []
        for side, body, outputs in zip(("true", "false"), bodies, results, strict=True):
            name = f"{side}_{selections[0].name}"
            module.add_module(name, _branch(module, operands, body, outputs))
            branches.append(graph.get_attr(name))
        arguments = (selections[0].args[0], *branches, operands)
        call = graph.call_function(torch.ops.higher_order.cond, arguments)
        call.meta["val"] = tuple(node.meta["val"] for node in selections)
        for position, selection in enumerate(selections):
            result = graph.call_function(operator.getitem, (call, position))
            result.meta["val"] = selection.meta["val"]
            result.name = selection.name  # The program's signature knows its outputs by name.
            selection.replace_all_uses_with(result)
    for node in (*selections, *reversed(inside)):
        graph.erase_node(node)
        if node.op == "get_attr":
            delattr(module, str(node.target))
    _sort(graph)


def _branch(
    module: GraphModule, operands: Sequence[Node], body: Sequence[Node], results: Sequence[Node]
) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    for operand in operands:
        copies[operand] = graph.placeholder(operand.name)
        copies[operand].meta["val"] = operand.meta["val"]
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    outputs: list[Node] = []
    for result in results:
        output = copies[result]
        if output.op == "placeholder" or output in outputs:  # A branch may not return an alias.
            output = graph.call_function(exir_ops.edge.aten.clone.default, (output,))
            output.meta["val"] = result.meta["val"].clone()
        outputs.append(output)
    graph.output(tuple(outputs))
    branch = GraphModule(module, graph)
    restore_branches(branch)
    return branch


def _sort(graph: Graph) -> None:
    """Moves the nodes that used an early result of the torch.cond behind it."""
    for node in list(graph.nodes):
        if node.all_input_nodes and (latest := max(node.all_input_nodes)) > node:
            latest.append(node)
