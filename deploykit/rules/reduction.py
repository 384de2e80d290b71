"""DK122 A mean, sum or power that XNNPACK would take in another form

What: A mean or sum over the last axis, the channels or the image without `keepdim`, or a power such
as `x ** 2.0`. Hand-written norms are made of these.
Why: XNNPACK takes only `mean((2, 3), keepdim=True)` and `x ** 2`. Anything else ends a partition
and runs in a portable kernel.
Example:
    x * torch.rsqrt(x.pow(2.0).mean(-1, keepdim=True) + eps)
Remedy: `export` writes them in the forms that XNNPACK takes, in float.
"""

from collections.abc import Callable

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.support import is_channels_last, is_delegated
from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    arguments,
    aten,
    dynamic_axes,
    first_input,
    generic_shape,
    is_float,
    is_float_op,
    op_name,
    open_shape,
    rank,
    shape,
)
from deploykit.graph.norms import weighted_sum
from deploykit.rules.rulebook.rule import Context, Match

KERNELS = "Mean|Square"
_POWERS: dict[float, Callable[[Builder, Node], Node]] = {
    2: lambda build, x: build.square(x),
    3: lambda build, x: build.mul(build.square(x), x),
    0.5: lambda build, x: build(aten.sqrt.default, x),
    -0.5: lambda build, x: build(aten.rsqrt.default, x),
    -1: lambda build, x: build(aten.div.Tensor, build.like(x, 1.0), x),
}


def match(node: Node, context: Context) -> Match | None:
    kinds = (aten.pow.Tensor_Scalar, aten.reciprocal.default, aten.mean.dim, aten.sum.dim_IntList)
    if not (is_float_op(node, *kinds) and is_float(first_input(node))) or is_delegated(node):
        return None
    x, given, name = first_input(node), arguments(node), op_name(node)
    message = f"this form of {name} runs outside XNNPACK"
    if name in ("pow", "reciprocal"):
        power = _POWERS.get(given.get("exponent", -1))
        return Match(message, lambda build: power(build, x)) if power else None
    axes = sorted(axis % max(rank(x), 1) for axis in given["dim"] or ())
    if not rank(node) or not open_shape(generic_shape(node)):
        return None
    if rank(x) == 4 and axes == [2, 3] and name == "mean":
        return Match(
            message,
            lambda build: build.reshape(build(aten.mean.dim, x, axes, True), generic_shape(node)),
        )
    if len(axes) != 1 or axes[0] in dynamic_axes(x):
        return None
    axis, weight = axes[0], 1 / shape(x)[axes[0]] if name == "mean" else 1.0

    def rewrite(build: Builder) -> Node:
        if axis == 1 and is_channels_last(x):
            total = weighted_sum(build, x, 1, weight)
        else:
            to_end = [*(other for other in range(rank(x)) if other != axis), axis]
            total = weighted_sum(build, build.permute(x, to_end), rank(x) - 1, weight)
        return build.reshape(total, generic_shape(node))

    return Match(message, rewrite)
