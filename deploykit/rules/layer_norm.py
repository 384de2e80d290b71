"""DK103 LayerNorm outside the delegate

What: A LayerNorm over the last axis, where running it in XNNPACK is estimated to cost less.
Why: XNNPACK has no LayerNorm, in int8 or otherwise. Each one ends a partition and runs in fp32 on
one thread. Its own kernel is good, so this matters for short rows and small models.
Example:
    nn.Sequential(nn.Linear(128, 400), nn.LayerNorm(400))
Remedy: `export` writes it in delegated ops, and folds its weight and bias into the next layer.
Ops: native_layer_norm
"""

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.kernel_costs import Work, product_work
from deploykit.backends.xnnpack.kernels.work import outside_work
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import elements, first_input, rank, shape
from deploykit.graph.norms import centring_producer, is_plain_layer_norm, layer_norm_along
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match

KERNELS = "Subtract|Square"


def match(node: Node, context: Context) -> Match | None:
    if not is_plain_layer_norm(node):
        return None
    outside = context.cpu.cost(outside_work(node)) + context.cpu.partition_cost
    # The planner may always choose fp32. Amid fp16 ops, whatever runs in fp32 costs casts too.
    share = min(
        _delegated_cost(node, context, precision) / (outside + _casts(node, context, precision))
        for precision in (context.float_precision, NumberFormat.FP32)
    )
    if share > WORTHWHILE:
        return None
    return Match(
        "LayerNorm runs outside XNNPACK in float, and ends a partition",
        lambda build: layer_norm_along(
            build, node, first_input(node), rank(node) - 1, only_user=True
        ),
        waste=1 - share,
    )


def _casts(node: Node, context: Context, precision: NumberFormat) -> float:
    """The cost of taking a tensor of the node's size from `precision` to fp32, and back."""
    if precision is NumberFormat.FP32:
        return 0.0
    ends = (precision, NumberFormat.FP32)
    return context.cpu.conversion(node, *ends) + context.cpu.conversion(node, *ends[::-1])


def _delegated_cost(node: Node, context: Context, precision: NumberFormat) -> float:
    count, width = elements(node), shape(node)[-1]
    rows = count // width
    total = product_work(rows, width, 1)
    steps = [
        Work("clamp", (count, 0)),
        total,
        Work("hardswish", (rows, 0)),
        Work("mul", (count, rows)),
    ]
    if centring_producer(first_input(node), rank(node) - 1) is None:
        steps += [total, Work("add", (count, rows))]
    if not all(map(LinearMap.of, node.users)):
        steps += [Work("mul", (count, rows))] * (len(node.all_input_nodes) - 1)
    cost = sum(context.cpu.cost(step, precision) for step in steps)
    # A sum can cost less in fp32 than in fp16, even after a cast.
    in_fp32 = context.cpu.cost(total) + _casts(node, context, precision) / 2
    return cost - steps.count(total) * max(0.0, context.cpu.cost(total, precision) - in_fp32)
