"""torch.cond as one flat graph, so that rules and planners see the layers in its branches.

Both branches are inlined, and a `where` selects each result. A backend that has control flow finds
the branches again with `branch_paths`, and runs only one.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from deploykit.graph.builder import Builder, erase, replace
from deploykit.graph.nodes import aten, is_op, is_tensor, op_name, origin, rank
from deploykit.support.grouping import group_by

Branch = tuple[int, bool]  # The index of a torch.cond's origin, and the value of its predicate.
Path = tuple[Branch, ...]  # The branches that a node lies in, the outermost first.


def inline_branches(module: GraphModule) -> None:
    """Inlines each torch.cond whose branches agree in the shapes of their results."""
    while node := next(filter(_can_inline, module.graph.nodes), None):
        predicate, *branches, operands = node.args
        assert isinstance(predicate, Node)
        results = [_inline(node, branch, operands) for branch in branches]
        build = Builder(node)
        if not is_tensor(predicate):  # It compares dynamic sizes.
            predicate = build(aten.scalar_tensor.default, predicate, dtype=torch.bool)
        elif predicate.meta["val"].dtype != torch.bool:
            predicate = build(aten.ne.Scalar, predicate, 0)
        predicate = build.reshape(predicate, [])
        for user in list(node.users):
            pair = (result[user.args[1]] for result in results)
            replace(user, build(aten.where.self, predicate, *pair))
        if not node._erased:
            erase(node)


def selection_of(node: Node) -> int | None:
    """Identifies the torch.cond, if `node` is the `where` that selects one of its results."""
    place = origin(node)
    if place is None or place.op != "cond" or op_name(node) != "where":
        return None
    return None if rank(node.all_input_nodes[0]) else place.index


def selections_by_cond(graph: Graph) -> list[tuple[Node, ...]]:
    """Groups the nodes that select the results of each torch.cond."""
    selections = (node for node in graph.nodes if selection_of(node) is not None)
    return list(map(tuple, group_by(selections, selection_of).values()))


def branch_paths(graph: Graph) -> dict[Node, Path]:
    """Places each node in the innermost branch that holds all of its uses."""
    paths: dict[Node, Path] = {}
    for node in reversed(graph.nodes):
        uses = [path for user in node.users for path in _uses(node, user, paths[user])]
        path = uses[0] if uses and node.op != "placeholder" else ()
        while any(use[: len(path)] != path for use in uses):
            path = path[:-1]
        paths[node] = path
    return paths


def _uses(node: Node, user: Node, path: Path) -> list[Path]:
    if (index := selection_of(user)) is None:
        return [path]
    places = (path, (*path, (index, True)), (*path, (index, False)))
    return [place for place, operand in zip(places, user.args, strict=True) if operand is node]


def _can_inline(node: Node) -> bool:
    if not is_op(node, torch.ops.higher_order.cond):
        return False
    true, false = (_graph_of(branch).output_node().args[0] for branch in node.args[1:3])
    alike = all(
        is_tensor(left)
        and is_tensor(right)
        and str(left.meta["val"].shape) == str(right.meta["val"].shape)
        for left, right in zip(true, false, strict=True)
    )
    return alike and all(user.target is operator.getitem for user in node.users)


def _graph_of(branch: Any) -> Any:
    return getattr(branch.graph.owning_module, branch.target).graph


def _inline(call: Node, branch: Any, operands: Any) -> Any:
    """Copies a branch in front of its call, and returns its results."""
    graph, inner = call.graph, _graph_of(branch)
    copies = dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(call):
        for node in inner.find_nodes(op="get_attr"):  # These are the branches of a nested call.
            name = f"{branch.target}_{node.name}"
            setattr(graph.owning_module, name, getattr(inner.owning_module, node.target))
            copies[node] = graph.get_attr(name)
        return graph.graph_copy(inner, copies)
