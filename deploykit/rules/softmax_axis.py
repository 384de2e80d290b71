"""DK147 Softmax over another axis than the last

What: A softmax over channels or any other inner axis, as in a segmentation head or YOLO's boxes.
Why: XNNPACK takes softmax only over the last axis, and the portable kernel is many times slower.
Example:
    logits.softmax(1)
Remedy: `export` moves that axis to the end, and back again afterwards.
Ops: softmax
"""

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.support import MAX_RANK
from deploykit.graph.builder import Builder
from deploykit.graph.counted.sizes import may_be_empty
from deploykit.graph.nodes import arguments, aten, dynamic_axes, first_input, is_float_op, rank
from deploykit.rules.rulebook.rule import Context, Match

KERNELS = "Softmax|Transpose"


def match(node: Node, context: Context) -> Match | None:
    if not (is_float_op(node, aten._softmax.default) and 1 < rank(node) <= MAX_RANK):
        return None
    axis = arguments(node)["dim"] % rank(node)
    # Between convolutions, lowering can delegate a softmax only with at most one dynamic axis.
    if axis == rank(node) - 1 or may_be_empty(node) or len(dynamic_axes(node)) > 1:
        return None
    order = [*(other for other in range(rank(node)) if other != axis), axis]

    def rewrite(build: Builder) -> Node:
        rows = build(aten._softmax.default, build.permute(first_input(node), order), -1, False)
        return build.permute(rows, [order.index(each) for each in range(rank(node))])

    return Match(f"a softmax over axis {axis} runs outside XNNPACK", rewrite, waste=0.8)
