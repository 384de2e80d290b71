"""DK136 A layer that multiplies by zeroed filters

What: A convolution or Linear in which many filters or input channels are zero.
Why: DK135 cannot remove a channel that another op needs, as in a residual sum to which other layers
add. The kernel then still multiplies by all its zeros.
Example:
    x + prune.ln_structured(conv, "weight", amount=0.5, n=1, dim=0)(x)
Remedy: Where the channels must stay, `export` computes only the live ones, and a small 1x1 layer
puts them in their places. That is one more rounding, so the search also tries the layer as it is.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import elements, only_user, op_name
from deploykit.rules.rulebook.rule import Context, Match

KERNELS = "GEMM"
MAY_ROUND_WORSE = True
_WORTH_A_ROUNDING = 0.85  # The two layers may take this share of the one's cost.


def match(node: Node, context: Context) -> Match | None:
    layer = LinearMap.of(node)
    if layer is None or layer.groups > 1 or not layer.has_zeroed_channels:
        return None
    read, live = layer.connections[0].any(0), layer.connections[0].any(1)
    if not live.any():
        return None
    reads, lives, before = int(read.sum()), int(live.sum()), context.cost(layer, node)

    def cost(like: LinearMap, *sizes: int) -> float:
        weight = torch.empty(*sizes, *like.kernel, device="meta")
        return context.cost(replace(like, weight=weight), node)

    small = layer.pointwise(torch.ones(1, 1))
    positions = elements(layer.input) / layer.inputs / (elements(node) / layer.outputs)
    spreading = cost(layer, lives, layer.inputs) + cost(small, layer.outputs, lives)
    gathering = cost(layer, layer.outputs, reads) + positions * cost(small, reads, layer.inputs)
    if (after := min(spreading, gathering)) > _WORTH_A_ROUNDING * before:
        return None
    if after == spreading:
        message = f"{layer.outputs - lives} of {layer.outputs} filters are zero"
        return Match(message, partial(_spread, node, layer, live), 1 - after / before)
    message = f"the weights for {layer.inputs - reads} of {layer.inputs} inputs are zero"
    return Match(message, partial(_gathered, layer, read), 1 - after / before)


def _spread(node: Node, layer: LinearMap, live: Tensor, build: Builder) -> Node:
    x = layer.narrowed(live.new_ones(layer.inputs), live).emit(build)
    if (user := only_user(node)) and op_name(user) in ("relu", "hardtanh"):
        x = build.again(user, {node: x})  # Then int8 spends no range on values that are clipped.
    spread = layer.pointwise(_selection(live).T)
    return replace(spread, bias=layer.bias_or_zeros() * ~live).emit(build, x)


def _gathered(layer: LinearMap, read: Tensor, build: Builder) -> Node:
    x = layer.pointwise(_selection(read)).emit(build)
    return layer.narrowed(read, read.new_ones(layer.outputs)).emit(build, x)


def _selection(mask: Tensor) -> Tensor:
    return (mask.nonzero() == torch.arange(len(mask))).float()
