"""DK108 Two layers with nothing between them

What: A convolution or Linear that feeds another directly, one of them 1x1, where one merged layer
costs less. Low-rank pairs that are cheaper apart are left alone.
Why: The tensor between them is computed, rounded and stored for nothing.
Example:
    nn.Sequential(nn.Conv2d(3, 24, 1), nn.Conv2d(24, 36, 1))
Remedy: `export` multiplies their weights together.
"""

from dataclasses import replace

import torch
from torch.fx import Node

from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import FLOAT_ONLY, only_user
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match

BACKENDS = ("xnnpack", "qnnpack")
KERNELS = "GEMM"
_FREE_WEIGHTS, _MAX_GROWTH = 1 << 14, 1.25


def match(node: Node, context: Context) -> Match | None:
    outer = LinearMap.of(node)
    inner = LinearMap.of(outer.input) if outer else None
    if outer is None or inner is None or not inner.composes_with(outer):
        return None
    if bool(node.meta.get(FLOAT_ONLY)) != bool(outer.input.meta.get(FLOAT_ONLY)):
        return None
    geometry = inner if outer.is_pointwise else outer
    weight = torch.empty(outer.outputs, inner.inputs, *geometry.kernel, device="meta")
    outline = replace(geometry, input=inner.input, weight=weight, groups=1)
    replaced = [(node, outer), (outer.input, inner)][: 2 if only_user(outer.input) else 1]
    before = sum(context.cost(layer, place) for place, layer in replaced)
    after = context.cost(outline, node)
    allowed = _FREE_WEIGHTS + _MAX_GROWTH * sum(layer.weight.numel() for _, layer in replaced)
    if after > WORTHWHILE * before or weight.numel() > allowed:
        return None
    return Match(
        f"two layers in a row map {inner.inputs} to {inner.outputs} to {outer.outputs} channels",
        lambda build: inner.then(outer).regrouped(1).emit(build),
        waste=1 - after / before,
        nodes=[place for place, _ in replaced],
    )
