"""DK122 A mean, sum or power that XNNPACK would take in another form

What: A mean, sum or variance over some axes, a feature map's `amax`, or a power such as `x ** 2.0`.
Hand-written norms and attention gates are made of these.
Why: XNNPACK takes only `mean((2, 3), keepdim=True)` and `x ** 2`. Anything else ends a partition
and runs in a portable kernel.
Example:
    x * torch.rsqrt(x.pow(2.0).mean(-1, keepdim=True) + eps)
Remedy: `export` writes them in the forms that XNNPACK takes, in float.
"""

import math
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
    is_static,
    op_name,
    open_shape,
    rank,
    shape,
)
from deploykit.graph.norms import weighted_sum
from deploykit.rules.rulebook.rule import Context, Match

KERNELS = "Mean|Square"
_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.var.correction, aten.amax.default)
_IMAGE = [2, 3]
_POWERS: dict[float, Callable[[Builder, Node], Node]] = {
    2: lambda build, x: build.square(x),
    3: lambda build, x: build.mul(build.square(x), x),
    0.5: lambda build, x: build(aten.sqrt.default, x),
    -0.5: lambda build, x: build(aten.rsqrt.default, x),
    -1: lambda build, x: build(aten.div.Tensor, build.like(x, 1.0), x),
}


def match(node: Node, context: Context) -> Match | None:
    kinds = (aten.pow.Tensor_Scalar, aten.reciprocal.default, *_REDUCTIONS)
    if not (is_float_op(node, *kinds) and is_float(first_input(node))) or is_delegated(node):
        return None
    x, given, name = first_input(node), arguments(node), op_name(node)
    message = f"this form of {name} runs outside XNNPACK"
    if name in ("pow", "reciprocal"):
        power = _POWERS.get(given.get("exponent", -1))
        return Match(message, lambda build: power(build, x)) if power else None
    axes = sorted(axis % max(rank(x), 1) for axis in given["dim"] or ())
    if not (axes and rank(node) and open_shape(generic_shape(node))):
        return None
    takes_any_size = name == "mean" and rank(x) == 4 and axes == _IMAGE
    if not takes_any_size and set(axes) & set(dynamic_axes(x)):
        return None
    if name == "amax" and not (is_channels_last(x) and is_static(x) and axes in ([1], _IMAGE)):
        return None
    count = math.prod(shape(x)[axis] for axis in axes)
    divisor = count - (1 if given.get("correction") is None else given["correction"])
    if name == "var" and divisor <= 0:
        return None

    def rewrite(build: Builder) -> Node:
        if name == "amax":
            result = _largest(build, x, axes)
        elif name == "var":
            exact = build.in_float
            squares = exact.square(exact.sub(x, _mean(exact, x, axes, 1.0)))
            result = _mean(exact, squares, axes, count / divisor)
        else:
            result = _mean(build, x, axes, count if name == "sum" else 1.0)
        return build.reshape(result, generic_shape(node))

    return Match(message, rewrite)


def _mean(build: Builder, x: Node, axes: list[int], factor: float) -> Node:
    """Returns the mean over `axes` times `factor`. The axes are kept with size one."""
    if rank(x) == 4 and axes[-2:] == _IMAGE:
        x, rest = build(aten.mean.dim, x, _IMAGE, True), axes[:-2]
    elif axes[-1] in _IMAGE and is_channels_last(x) and is_static(x) and shape(x)[axes[-1]] > 1:
        # Unlike a product, pooling leaves the map channels-last.
        window = [shape(x)[axis] if axis == axes[-1] else 1 for axis in _IMAGE]
        x, rest = build(aten.avg_pool2d.default, x, window, window), axes[:-1]
    else:
        x, rest, factor = _summed(build, x, axes[-1], factor / shape(x)[axes[-1]]), axes[:-1], 1.0
    if rest:
        return _mean(build, x, rest, factor)
    return x if factor == 1 else build.in_float.mul(x, factor)


def _summed(build: Builder, x: Node, axis: int, weight: float) -> Node:
    if axis == 1 and is_channels_last(x):
        return weighted_sum(build, x, 1, weight)
    to_end = [*(other for other in range(rank(x)) if other != axis), axis]
    total = weighted_sum(build, build.permute(x, to_end), rank(x) - 1, weight)
    kept = [1 if other == axis else size for other, size in enumerate(generic_shape(x))]
    return build.reshape(total, kept)


def _largest(build: Builder, x: Node, axes: list[int]) -> Node:
    """Takes a feature map's maximum by pooling. For its channels, the pixels become channels."""
    if axes != _IMAGE:
        x = build.permute(build.reshape(x, [*shape(x)[:2], 1, -1]), (0, 3, 1, 2))
    window = list(shape(x)[2:])
    return x if window == [1, 1] else build(aten.max_pool2d.default, x, window, window)
