"""DK120 Nearest-neighbour upsampling

What: `interpolate` or `Upsample` in nearest or nearest-exact mode, by a whole factor.
Why: XNNPACK resizes only bilinearly. The portable kernel ends a partition, and needs the tensor in
float and channels-first.
Example:
    F.interpolate(x, scale_factor=2.0)
Remedy: `export` writes it as a transposed convolution whose weights are ones.
Ops: upsample_nearest2d
"""

import torch
from torch.fx import Node

from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import arguments, aten, first_input, generic_shape, is_float_op, shape
from deploykit.rules.rulebook.rule import Context, Match

KERNELS = "Deconvolution"
_GROUP_WIDTH = 16  # Channels to a group: one tile of the widest kernel.


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, aten.upsample_nearest2d.vec, aten._upsample_nearest_exact2d.vec):
        return None
    source, channels = first_input(node), shape(node)[1]
    sizes = list(zip(generic_shape(node)[2:], generic_shape(source)[2:], strict=True))
    factors = tuple(after // before for after, before in sizes)
    asked = arguments(node)["scale_factors"]
    if any(after % before for after, before in sizes) or (asked and tuple(asked) != factors):
        return None
    ones = torch.ones(channels, 1, *factors)
    layer = LinearMap(source, ones, None, factors, (0, 0), (1, 1), channels, True, (0, 0))
    width = max(size for size in range(1, _GROUP_WIDTH + 1) if channels % size == 0)
    return Match("nearest upsampling runs outside XNNPACK", layer.regrouped(channels // width).emit)
