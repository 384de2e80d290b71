"""DK144 Layers on selected rows

What: A Linear or a convolution that runs on rows which the data selects, as a routed expert does.
Why: There may be no rows, and XNNPACK takes no tensor that may be empty. So the layer runs on a
portable kernel, in float.
Example:
    F.linear(x[x[:, 0] > 0], weight)
Remedy: `export` adds two rows of zeros before such layers, and drops them after them.
"""

from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.counted.sizes import counted_axes, may_be_empty, with_shape
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import aten, dynamic_axes, is_float, is_op, rank, shape, variable_inputs
from deploykit.graph.relayout import is_elementwise
from deploykit.rules.rulebook.rule import Context, Match, Phase

PHASE = Phase.EARLY
_FILLERS = 2  # torch takes a size that may be 1 for a broadcast.


def match(node: Node, context: Context) -> Match | None:
    if not (LinearMap.of(node) and _works_by_row(node) and may_be_empty(node)):
        return None
    region, pending = {node}, [node]
    while pending:
        current = pending.pop()
        near = {it for it in (*current.users, *current.all_input_nodes) if _works_by_row(it)}
        pending += near - region
        region |= near
    nodes = sorted(region)
    return Match(
        "a layer on rows that may be none runs outside XNNPACK", lambda _: _pad(nodes), 0.9, nodes
    )


def _works_by_row(node: Node) -> bool:
    if not (is_float(node) and rank(node) > 1 and counted_axes(node) == dynamic_axes(node) == [0]):
        return False
    rows = str(node.meta["val"].shape[0])
    sources = variable_inputs(node)
    has_same_rows = all(
        is_float(it) and rank(it) == rank(node) and str(it.meta["val"].shape[0]) == rows
        for it in sources
    )
    is_known = LinearMap.of(node) or is_elementwise(node) or is_op(node, aten.silu.default)
    return bool(sources and has_same_rows and is_known)


def _pad(region: list[Node]) -> None:
    padded: dict[Node, Node] = {}
    for node in region:
        build = Builder(node)
        for source in (it for it in variable_inputs(node) if it not in padded):
            fillers = build(aten.full.default, [_FILLERS, *shape(source)[1:]], 0.0)
            padded[source] = build.cat([source, fillers], 0)
        padded[node] = build.again(node, padded)
    for node in region:
        if readers := set(node.users) - set(region):
            build = Builder(node)
            rows = build(aten.slice.Tensor, padded[node], 0, 0, -_FILLERS)
            with_shape(rows, node.meta["val"].shape)
            node.replace_all_uses_with(rows, readers.__contains__)
