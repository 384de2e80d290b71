"""DK121 Average pooling that XNNPACK lacks

What: Adaptive pooling to more than 1x1, or average pooling with `ceil_mode`, counted padding or a
divisor.
Why: The portable kernel ends a partition, and needs the tensor in float and channels-first.
Example:
    nn.AvgPool2d(3, stride=2, padding=1)
Remedy: `export` uses plain pooling with a correction at the border, or two small matrix products.
Ops: avg_pool2d adaptive_avg_pool2d
"""

import torch
import torch.nn.functional as F
from torch.fx import Node

from deploykit.backends.xnnpack.kernels.support import is_delegated, pair
from deploykit.graph.builder import Builder
from deploykit.graph.nodes import arguments, aten, first_input, is_float_op, is_static, rank, shape
from deploykit.rules.rulebook.rule import Context, Match

KERNELS = "Pooling"
_ADAPTIVE = (aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default)


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, aten.avg_pool2d.default, *_ADAPTIVE) or is_delegated(node):
        return None
    if rank(node) != 4 or not is_static(first_input(node)):
        return None
    emit = _adaptive if node.target in _ADAPTIVE else _corrected
    return Match(
        "this kind of average pooling runs outside XNNPACK", lambda build: emit(build, node)
    )


def _adaptive(build: Builder, node: Node) -> Node:
    x = first_input(node)
    sizes = list(zip(shape(x)[2:], shape(node)[2:], strict=True))
    if not any(before % after for before, after in sizes):
        kernel = [before // after for before, after in sizes]
        return x if kernel == [1, 1] else build(aten.avg_pool2d.default, x, kernel, kernel)
    for before, after in reversed(sizes):
        matrix = F.adaptive_avg_pool1d(torch.eye(before), after).T
        x = build.permute(build.in_float.linear(x, matrix), (0, 1, 3, 2))
    return x


def _corrected(build: Builder, node: Node) -> Node:
    """Every variant sums the same windows, and differs only in what it divides by."""
    given, x = arguments(node), first_input(node)
    kernel, padding = list(pair(given["kernel_size"])), list(pair(given["padding"]))
    stride = list(pair(given["stride"] or kernel))
    reach = [(shape(node)[2 + at] - 1) * stride[at] + kernel[at] - 2 * padding[at] for at in (0, 1)]
    extra = [max(0, reach[at] - shape(x)[2 + at]) for at in (0, 1)]
    plain = (kernel, stride, padding, False, False)
    ones = torch.ones(1, 1, *shape(x)[2:])
    wanted = aten.avg_pool2d.default(ones, *node.args[1:], **node.kwargs)
    got = aten.avg_pool2d.default(F.pad(ones, (0, extra[1], 0, extra[0])), *plain)
    padded = build.pad(x, {2: (0, extra[0]), 3: (0, extra[1])})
    return build.mul(build(aten.avg_pool2d.default, padded, *plain), wanted / got)
