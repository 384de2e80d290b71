"""Names the layer at which a program that nothing could mend goes wrong."""

from collections.abc import Callable, Sequence

from torch.fx import GraphModule

from deploykit.frontend.structure import Tensors
from deploykit.graph.builder import copy_module
from deploykit.graph.nodes import is_tensor, label, op_name, origin
from deploykit.graph.running import inference
from deploykit.support.accuracy import sqnr_db
from deploykit.support.tensors import Array

# Lowers a graph and returns its outputs on the runtime, or None if either step fails.
Execute = Callable[[GraphModule], Sequence[Array] | None]


def first_wrong_layer(
    module: GraphModule, call: Tensors, floor_db: float, execute: Execute
) -> str | None:
    """Halves the graph until the shortest beginning that fails is found, if this call fails."""
    nodes = list(module.graph.nodes)
    steps = [
        at
        for at, node in enumerate(nodes)
        if node.op == "call_function" and is_tensor(node) and origin(node)
    ]
    if not steps or _is_right(copy_module(module), call, floor_db, execute):
        return None
    low, high = 0, len(steps) - 1
    while low < high:
        middle = (low + high) // 2
        if _is_right(_up_to(module, steps[middle]), call, floor_db, execute):
            low = middle + 1
        else:
            high = middle
    node = nodes[steps[low]]
    place = origin(node)
    line = f", {place.file}:{place.line}" if place and place.file else ""
    return f"{label(node)} ({op_name(node)}{line})"


def _up_to(module: GraphModule, position: int) -> GraphModule:
    """Returns everything that the rest of the graph would have read."""
    head = copy_module(module)
    nodes = list(head.graph.nodes)
    done, rest = nodes[: position + 1], nodes[position + 1 :]
    live = [
        it
        for it in done
        if it.op == "call_function" and is_tensor(it) and any(user > done[-1] for user in it.users)
    ]
    rest[-1].args = (tuple(live),)
    for node in reversed(rest[:-1]):
        head.graph.erase_node(node)
    head.graph.eliminate_dead_code()
    head.recompile()
    return head


def _is_right(module: GraphModule, call: Tensors, floor_db: float, execute: Execute) -> bool:
    with inference(module):
        expected = [it.numpy().copy() for it in module(*call)]
    actual = execute(module)
    return actual is not None and all(
        sqnr_db(a, b) >= floor_db for a, b in zip(expected, actual, strict=True)
    )
