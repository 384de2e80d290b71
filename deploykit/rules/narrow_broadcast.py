"""DK124 A per-channel operand on a map with few channels

What: Arithmetic between a channels-last feature map and one value for each channel, as in norms and
squeeze-excite.
Why: XNNPACK calls its kernel once for each pixel. With few channels, the calls cost as much as the
arithmetic.
Example:
    x * gate  # [1, 32, 112, 112] and [1, 32, 1, 1]
Remedy: `export` repeats the small operand along the width, so that one call covers a whole row.
"""

import torch
from torch.fx import Node

from deploykit.backends.xnnpack.kernels.kernel_costs import Work
from deploykit.backends.xnnpack.kernels.support import is_channels_last
from deploykit.graph.builder import Builder
from deploykit.graph.nodes import aten, elements, is_op, is_static, op_name, shape
from deploykit.graph.relayout import is_elementwise
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match, Phase

KERNELS = "Add|Subtract|Multiply"
PHASE = Phase.LATE
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.maximum.default)


def match(node: Node, context: Context) -> Match | None:
    if not (is_op(node, *_ARITHMETIC) and is_elementwise(node)):
        return None
    small = [
        side for side in node.all_input_nodes if shape(side)[2:] == (1, 1) and shape(side)[1] > 1
    ]
    if len(small) != 1 or not (is_static(node) and is_channels_last(node)):
        return None
    _, channels, _, width = shape(node)
    count, pixels = elements(node), elements(node) // channels
    copies = elements(small[0]) * width  # Each image of a batch may have an operand of its own.
    kernel = "mul" if op_name(node) == "mul" else "add"
    steps = [
        Work(kernel, (count, pixels // width)),
        Work("add", (copies, copies // channels)),
        Work("transpose", (copies, 0)),
    ]
    before = context.cpu.cost(Work(kernel, (count, pixels)), context.float_precision)
    after = sum(context.cpu.cost(step, context.float_precision) for step in steps)
    if after > WORTHWHILE * before:
        return None

    def rewrite(build: Builder) -> Node:
        repeated = build.in_float.add(small[0], torch.zeros(1, 1, 1, width))
        return build.again(node, {small[0]: repeated})

    message = f"a kernel call covers only {channels} values"
    return Match(message, rewrite, waste=1 - after / before)
