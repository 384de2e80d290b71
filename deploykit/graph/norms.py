"""Normalization written in ops that a delegate runs."""

from dataclasses import replace

import torch
from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap, per_channel
from deploykit.graph.nodes import arguments, aten, constant, is_float_op, rank, shape

# Powers of two round nothing. The last suits an epsilon of 1e-6, and a larger one would overflow.
_GAIN_ROOTS = (1.0, 2.0, 4.0, 8.0)
_SMALLEST_FP16 = torch.finfo(torch.float16).smallest_normal


def is_plain_layer_norm(node: Node) -> bool:
    """Whether this is a LayerNorm over only the last axis, with constant parameters."""
    if not is_float_op(node, aten.layer_norm.default):
        return False
    return len(arguments(node)["normalized_shape"]) == 1 and has_constant_parameters(node)


def has_constant_parameters(node: Node) -> bool:
    return all(constant(source) is not None for source in node.all_input_nodes[1:])


def weighted_sum(build: Builder, x: Node, axis: int, weight: float) -> Node:
    """Sums over the last axis or the channels, times `weight`. The axis is kept with size one."""
    weights = torch.full((1, shape(x)[axis]), weight)
    if axis == rank(x) - 1:
        return build.in_float.linear(x, weights)
    return build.in_float.conv(x, weights.reshape(1, -1, *(1,) * (rank(x) - 2)))


def centring_producer(x: Node, axis: int) -> LinearMap | None:
    """Returns the layer that produces `x`, changed so that its outputs have zero mean."""
    layer = LinearMap.of(x)
    if layer is None or layer.groups > 1 or layer.channel_axis != axis or len(x.users) > 1:
        return None
    bias = None if layer.bias is None else layer.bias - layer.bias.mean()
    return replace(layer, weight=layer.weight - layer.weight.mean(0, keepdim=True), bias=bias)


def layer_norm_along(build: Builder, norm: Node, x: Node, axis: int, *, only_user: bool) -> Node:
    """Applies `norm` to `x` along `axis`. With `only_user`, x's layer may subtract the mean."""
    given, share = arguments(norm), 1 / shape(x)[axis]
    if only_user and (layer := centring_producer(x, axis)):
        centred = layer.emit(Builder(x))
    else:
        centred = build.sub(x, weighted_sum(build, x, axis, share))
    exact, gain = build.in_float, _root_of_gain(given["eps"])
    variance = weighted_sum(build, exact.square(centred), axis, share * gain**2)
    factor = exact(aten.rsqrt.default, exact.add(variance, given["eps"] * gain**2))
    weight, bias = constant(given["weight"]), constant(given["bias"])
    if weight is None or (weight == 1).all():
        result = build.mul(centred, exact.mul(factor, gain) if gain != 1 else factor)
    else:
        result = build.mul(build.mul(centred, factor), per_channel(weight * gain, rank(x), axis))
    return result if bias is None else build.add(result, per_channel(bias, rank(x), axis))


def _root_of_gain(eps: float) -> float:
    """Returns the root of the factor on a variance that makes its epsilon a normal fp16 number.

    The sum of the squares starts at epsilon. ARM's fp16 kernels flush a smaller partial sum to
    zero. Without the factor they lose epsilon, and every term until one is large enough by itself.
    """
    return next((root for root in _GAIN_ROOTS if eps * root**2 >= _SMALLEST_FP16), 1.0)
