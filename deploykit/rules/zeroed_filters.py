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
    before = context.cost(layer, node)
    narrow = layer.narrowed(torch.ones_like(read), live)
    spread = replace(layer.pointwise(_selection(live).T), bias=layer.bias_or_zeros() * ~live)
    after = context.cost(narrow, node) + context.cost(spread, node)
    if after <= _WORTH_A_ROUNDING * before:
        return Match(
            f"{int((~live).sum())} of {layer.outputs} filters are zero",
            lambda build: spread.emit(build, _clamped(build, narrow.emit(build), node)),
            waste=1 - after / before,
        )
    narrow, gather = layer.narrowed(read, torch.ones_like(live)), layer.pointwise(_selection(read))
    positions = elements(layer.input) / layer.inputs / (elements(node) / layer.outputs)
    after = context.cost(narrow, node) + positions * context.cost(gather, node)
    if after <= _WORTH_A_ROUNDING * before:
        return Match(
            f"the weights for {int((~read).sum())} of {layer.inputs} input channels are zero",
            lambda build: narrow.emit(build, gather.emit(build)),
            waste=1 - after / before,
        )
    return None


def _selection(mask: Tensor) -> Tensor:
    return torch.eye(len(mask))[mask]


def _clamped(build: Builder, x: Node, layer: Node) -> Node:
    """Applies the layer's activation early too, so that int8 spends no range on what it clips."""
    user = only_user(layer)
    return build.again(user, {layer: x}) if user and op_name(user) in ("relu", "hardtanh") else x
