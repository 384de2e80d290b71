"""DK102 GroupNorm or InstanceNorm outside the delegate

What: A GroupNorm or InstanceNorm over a 1-D or 2-D feature map.
Why: XNNPACK has no such op. Each one ends a partition, and its input is dequantized, transposed to
channels-first, normalized by a portable kernel on one thread, transposed back and quantized again.
Example:
    nn.Sequential(nn.Conv2d(24, 36, 1), nn.GroupNorm(4, 36))
Remedy: `export` computes it inside the delegate, channels-last, with the statistics in float.
Between convolutions, it also merges the passes over the map with those of the next norm.
Ops: native_group_norm
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from deploykit.backends.xnnpack.kernels.kernel_costs import Work
from deploykit.formats.number_format import NumberFormat
from deploykit.graph import builder
from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap, per_channel
from deploykit.graph.nodes import (
    arguments,
    aten,
    constant,
    dynamic_axes,
    elements,
    first_input,
    is_float_op,
    is_op,
    is_static,
    only_user,
    rank,
    shape,
)
from deploykit.graph.norms import has_constant_parameters
from deploykit.graph.relayout import as_image, as_sequence
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match

KERNELS = "Mean|Subtract"
_WINDOW = 5  # Its square is the most taps that a depthwise kernel has.
# A norm's scale moves only if no bias exceeds its weight by more than this factor, since the shift
# is then divided by it.
_LARGEST_BIAS_RATIO = 4


@dataclass(frozen=True)
class _Source:
    """A norm's input as `convolution * scale + shift`, with a scale and shift for each channel."""

    convolution: Node
    layer: LinearMap
    scale: Node | None
    shift: Node | None


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, aten.group_norm.default, aten.instance_norm.default):
        return None
    given = arguments(node)
    fits = rank(node) == 4 or (rank(node) == 3 and len(dynamic_axes(node)) <= 1)
    if not (fits and has_constant_parameters(node) and given.get("use_input_stats", True)):
        return None
    kind = "GroupNorm" if "num_groups" in given else "InstanceNorm"
    message = f"{kind} runs outside XNNPACK in float, between two layout changes"
    # Where no layer may be quantized, the export is meant to be as exact as the model.
    if context.quantizes and _suits_moments(node) and (source := _source(node)):
        return Match(message, lambda build: _from_moments(build, node, source, context), waste=0.6)
    return Match(message, lambda build: _emit(build, node, context), waste=0.6)


def _average(exact: Builder, x: Node, context: Context) -> Node:
    """Takes each channel's mean. In fp16, XNNPACK's mean is slower than summing windows first."""
    if context.float_precision is NumberFormat.FP16 and is_static(x):
        _, channels, height, width = shape(x)
        window = (1, _WINDOW**2) if height == 1 else (_WINDOW, _WINDOW)
        padding = (-height % window[0], -width % window[1])
        share = (height + padding[0]) * (width + padding[1]) / (height * width * _WINDOW**2)
        weight = torch.full((channels, 1, *window), share)
        sums = LinearMap(x, weight, None, window, padding, (1, 1), channels, output_padding=(0, 0))
        pixels = elements(x) // channels
        windows = round(pixels * share)

        def mean_cost(count: int) -> float:
            return context.cpu.cost(Work("mean", (count * channels, count)), NumberFormat.FP16)

        summing = context.cpu.linear_map(sums, windows, NumberFormat.FP16)
        if channels > 1 and summing + mean_cost(windows) < WORTHWHILE * mean_cost(pixels):
            x = sums.emit(exact)
    return exact(aten.mean.dim, x, [2, 3], True)


def _emit(build: Builder, node: Node, context: Context) -> Node:
    given, channels = arguments(node), shape(node)[1]
    groups, exact = given.get("num_groups", channels), build.in_float
    members = torch.eye(groups).repeat_interleave(channels // groups, 1)  # [groups, channels]

    def mix(values: Node, weights: Tensor) -> Node:
        return values if groups == channels else exact.conv(values, weights[:, :, None, None])

    def group_mean(values: Node) -> Node:
        return mix(_average(exact, values, context), members * groups / channels)

    x = given["input"] if rank(node) == 4 else as_image(build, given["input"])
    # Centred before squaring: E[x²] - E[x]² loses all precision once the mean is large.
    centred = build.sub(x, mix(group_mean(x), members.T))
    variance = exact.add(group_mean(exact.square(centred)), given["eps"])
    scale = mix(exact(aten.rsqrt.default, variance), members.T)
    if (weight := constant(given["weight"])) is not None:
        scale = exact.mul(scale, per_channel(weight, 4, 1))
    result = build.mul(centred, scale)
    if (bias := constant(given["bias"])) is not None:
        result = build.add(result, per_channel(bias, 4, 1))
    return result if rank(node) == 4 else as_sequence(build, result)


def _from_moments(build: Builder, norm: Node, source: _Source, context: Context) -> Node | None:
    """Builds a norm after a convolution in as few passes over the feature map as possible.

    The statistics come from each channel's mean and mean square, so the norm is one scale and one
    shift. Where a ReLU, a convolution and another norm follow, one of the two moves past them, and
    the next norm takes it into its own statistics. It then replaces that convolution itself, and
    returns None.
    """
    following, (weight, bias) = _next_convolution(norm), _parameters(norm)
    after = LinearMap.of(following)
    moves_scale = bool(
        after
        and after.is_depthwise
        and source.scale is None
        and ((weight != 0) & (bias.abs() <= _LARGEST_BIAS_RATIO * weight.abs())).all()
    )
    # A scale passes a ReLU only if it is positive, so the convolution takes over its sign.
    sign = weight.sign() if moves_scale else torch.ones_like(weight)
    layer = replace(source.layer, bias=None).then_affine(sign, torch.zeros_like(sign))
    x = layer.emit(Builder(source.convolution))
    scale, shift = _affine(build.in_float, norm, source, x, sign, context)
    if not (following and after and (moves_scale or after.is_pointwise)):
        return build.add(build.mul(x, scale), shift)
    later = Builder(following)
    unbiased = replace(after, bias=None)
    if moves_scale:
        # relu(x * scale + shift) = relu(x + shift / scale) * scale
        shifted = build.add(x, build.in_float(aten.div.Tensor, shift, scale))
        result = later.mul(unbiased.emit(later, build(aten.relu.default, shifted)), scale)
        result = later.add(result, per_channel(after.bias_or_zeros(), 4, 1))
    else:
        # relu(y + shift) = max(y, -shift) + shift
        floor = build.in_float(aten.neg.default, shift)
        result = unbiased.emit(later, build(aten.maximum.default, build.mul(x, scale), floor))
        result = later.add(result, after.emit(later.in_float, shift))
    builder.replace(following, result)
    return None


def _affine(
    exact: Builder, norm: Node, source: _Source, x: Node, sign: Tensor, context: Context
) -> tuple[Node, Node]:
    """Returns the scale and the shift that take `x` to the norm's result."""
    given, channels = arguments(norm), shape(norm)[1]
    groups, (weight, bias) = given["num_groups"], _parameters(norm)
    members = torch.eye(groups).repeat_interleave(channels // groups, 1)[:, :, None, None]

    def of_groups(values: Node) -> Node:
        return exact.conv(values, members * groups / channels)

    def spread(values: Node, factors: Tensor) -> Node:
        return exact.conv(values, members.transpose(0, 1) * per_channel(factors, 4, 0))

    def signed(values: Node) -> Node:
        return values if (sign > 0).all() else exact.mul(values, per_channel(sign, 4, 1))

    def scaled(values: Node) -> Node:
        return values if source.scale is None else exact.mul(values, source.scale)

    own_mean = _mean(exact, x, context)
    excess = exact.sub(_average(exact, exact.square(x), context), exact.square(own_mean))
    own_variance = scaled(scaled(exact(aten.relu.default, excess)))
    layer_bias = per_channel(source.layer.bias_or_zeros(), 4, 1)
    mean = scaled(exact.add(signed(own_mean), layer_bias))
    mean = mean if source.shift is None else exact.add(mean, source.shift)
    deviation = exact.sub(mean, spread(of_groups(mean), torch.ones(channels)))
    variance = of_groups(exact.add(own_variance, exact.square(deviation)))
    factor = spread(exact(aten.rsqrt.default, exact.add(variance, given["eps"])), weight)
    scale = scaled(signed(factor))
    shift = exact.add(exact.mul(deviation, factor), per_channel(bias, 4, 1))
    return scale, exact.sub(shift, exact.mul(own_mean, scale))


def _mean(exact: Builder, x: Node, context: Context) -> Node:
    """The mean of a 1x1 convolution that widens its input is cheaper to take before it."""
    layer = LinearMap.of(x)
    if layer and layer.kernel and layer.is_pointwise and layer.inputs < layer.outputs:
        return layer.emit(exact, _mean(exact, layer.input, context))
    return _average(exact, x, context)


def _suits_moments(norm: Node) -> bool:
    """A mean square less a squared mean loses precision where a channel is nearly constant.

    In a group of several channels, their different means make up for that.
    """
    if not (is_float_op(norm, aten.group_norm.default) and rank(norm) == 4 and is_static(norm)):
        return False
    return has_constant_parameters(norm) and arguments(norm)["num_groups"] < shape(norm)[1]


def _source(norm: Node) -> _Source | None:
    x, operands = first_input(norm), list[Node | None]()
    for op in (aten.add.Tensor, aten.mul.Tensor):
        found = is_op(x, op) and only_user(x) and not x.kwargs and len(x.all_input_nodes) == 2
        if found and shape(x.all_input_nodes[1])[1:] == (shape(x)[1], 1, 1):
            x, operand = x.all_input_nodes
            operands.append(operand)
        else:
            operands.append(None)
    layer = LinearMap.of(x)
    if layer and layer.kernel and only_user(x) and shape(x) == shape(norm):
        return _Source(x, layer, scale=operands[1], shift=operands[0])
    return None


def _next_convolution(norm: Node) -> Node | None:
    """Returns the convolution of a chain of this norm, ReLU, convolution and another norm."""
    relu = only_user(norm)
    convolution = only_user(relu) if is_op(relu, aten.relu.default) else None
    layer = LinearMap.of(convolution)
    later = only_user(convolution) if convolution and layer and layer.kernel else None
    return convolution if later and _suits_moments(later) else None


def _parameters(norm: Node) -> tuple[Tensor, Tensor]:
    given, channels = arguments(norm), shape(norm)[1]
    weight, bias = constant(given["weight"]), constant(given["bias"])
    return (
        torch.ones(channels) if weight is None else weight,
        torch.zeros(channels) if bias is None else bias,
    )
