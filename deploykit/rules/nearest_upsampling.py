"""DK120 Nearest-neighbour upsampling

What: `interpolate` or `Upsample` in nearest or nearest-exact mode, by a whole factor.
Why: XNNPACK resizes only bilinearly. The portable kernel ends a partition, and needs the tensor in
float and channels-first.
Example:
    F.interpolate(x, scale_factor=2.0)
Remedy: `export` writes it as a transposed convolution whose weights are ones. Before a sum, product
or concatenation with another feature map, it broadcasts each pixel instead if that costs less.
Ops: upsample_nearest2d
"""

import torch
from torch.fx import Node

from deploykit.backends.xnnpack.kernels.kernel_costs import Work
from deploykit.backends.xnnpack.kernels.support import is_channels_last, is_delegated
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    arguments,
    aten,
    elements,
    first_input,
    generic_shape,
    is_float_op,
    is_static,
    is_tensor,
    shape,
)
from deploykit.graph.relayout import suits_any_layout
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match

KERNELS = "Deconvolution|Add"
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
    layer, message = layer.regrouped(channels // width), "nearest upsampling runs outside XNNPACK"
    if _can_broadcast(node) and _saves(node, layer, context):
        return Match(message, lambda build: _broadcast(build, node, factors))
    return Match(message, layer.emit)


def _can_broadcast(node: Node) -> bool:
    """Whether channels-last maps lie on both sides, so that lowering cancels both permutes."""

    def has_other_map(user: Node) -> bool:
        others = (other for other in user.all_input_nodes if other is not node)
        return is_delegated(user) and suits_any_layout(user) and any(map(is_channels_last, others))

    is_fixed = all(map(is_static, filter(is_tensor, node.graph.find_nodes(op="placeholder"))))
    is_between = is_channels_last(first_input(node)) and all(map(has_other_map, node.users))
    return is_fixed and is_static(node) and is_between


def _saves(node: Node, layer: LinearMap, context: Context) -> bool:
    """The sum runs in float, so amid int8 layers it costs two conversions as well."""
    cpu, inner, count = context.cpu, context.float_precision, elements(node)
    pixels = count // shape(node)[1]
    cost = cpu.cost(Work("add", (count, pixels)), inner)
    cost += sum(cpu.stream("copy", elements(each), inner) for each in (layer.input, node))
    if context.quantizes:
        cost += cpu.conversion(layer.input, NumberFormat.INT8, inner)
        cost += cpu.conversion(node, inner, NumberFormat.INT8)
    return cost < WORTHWHILE * context.cost(layer, node)


def _broadcast(build: Builder, node: Node, factors: tuple[int, ...]) -> Node:
    x = first_input(node)
    batch, channels, height, width = shape(x)
    pixels = build.reshape(build.permute(x, (0, 2, 3, 1)), [batch * height, 1, width, 1, channels])
    repeated = build.in_float.add(pixels, torch.zeros(1, factors[0], 1, factors[1], 1))
    return build.permute(build.reshape(repeated, [batch, *shape(node)[2:], channels]), (0, 3, 1, 2))
