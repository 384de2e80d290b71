"""DK109 Average pooling after ops that it commutes with

What: Average pooling of the result of a 1x1 convolution, a per-channel scale or shift, or a sum.
Why: Those ops run on the full-size map, though only their average is used.
Example:
    nn.Sequential(nn.Conv2d(24, 48, 1), nn.AvgPool2d(2))
Remedy: `export` pools first.
"""

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.support import is_delegated
from deploykit.backends.xnnpack.kernels.work import delegated_work
from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    arguments,
    aten,
    constant,
    elements,
    first_input,
    generic_shape,
    is_op,
    op_name,
    shape,
)
from deploykit.graph.relayout import is_elementwise
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match

BACKENDS = ("xnnpack", "qnnpack")
KERNELS = "Pooling|Mean"
_POOLS = (aten.avg_pool2d.default, aten.adaptive_avg_pool2d.default, aten.mean.dim)


def match(node: Node, context: Context) -> Match | None:
    if not (is_op(node, *_POOLS) and is_delegated(node)) or any(arguments(node).get("padding", ())):
        return None
    source = first_input(node)
    kept = elements(node) / elements(source)
    pooling = _cost(node, context)

    def pool_cost(at: Node) -> float:
        return pooling * shape(at)[1] / shape(source)[1]

    def best(at: Node) -> tuple[float, list[Node]]:
        """Returns the least cost of pooling `at`, net of savings above it, and the nodes passed."""
        operands = _pooled_operands(at)
        if not operands:
            return pool_cost(at), []
        plans = [best(operand) for operand in operands]
        cost = sum(subtotal for subtotal, _ in plans) - (1 - kept) * _cost(at, context)
        moved = [at, *(passed for _, nodes in plans for passed in nodes)]
        return (cost, moved) if cost < WORTHWHILE * pool_cost(at) else (pool_cost(at), [])

    def emit(at: Node, user: Node) -> Node:
        if at not in crossed:
            return Builder(user).again(node, {source: at})
        pooled = {operand: emit(operand, at) for operand in _pooled_operands(at)}
        return Builder(at).again(at, pooled)

    _, crossed = best(source)
    if not crossed:
        return None
    message = f"{len(crossed)} op(s) run at full size just before average pooling"
    return Match(message, lambda _: emit(source, node), waste=1 - kept, nodes=crossed)


def _pooled_operands(node: Node) -> list[Node]:
    """Returns the operands to pool instead, if the node is linear in them and has one user."""
    if len(node.users) > 1:
        return []
    if layer := LinearMap.of(node):
        return [layer.input] if layer.kernel and layer.is_pointwise else []
    if not is_elementwise(node) or op_name(node) not in ("add", "sub", "mul"):
        return []
    varying = [
        side for side in node.args if isinstance(side, Node) and generic_shape(side)[2:] != (1, 1)
    ]
    whole = all(
        generic_shape(side) == generic_shape(node) and constant(side) is None for side in varying
    )
    return varying if whole and (len(varying) == 1 or op_name(node) != "mul") else []


def _cost(node: Node, context: Context) -> float:
    if layer := LinearMap.of(node):
        return context.cost(layer, node)
    return context.cpu.cost(delegated_work(node, channels_last=True), context.float_precision)
