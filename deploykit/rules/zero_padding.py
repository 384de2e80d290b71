"""DK119 Zero padding just before a convolution

What: `F.pad` or `ZeroPad2d` feeding a convolution, which could do that padding itself.
Why: The padded tensor is a copy; a convolution's own padding is free.
Example:
    self.conv(F.pad(x, (1, 1, 1, 1)))
Remedy: `export` moves it into the convolution. One-sided padding follows as the program is written,
if its input is channels-last.
"""

from dataclasses import replace

from torch.fx import Node

from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import arguments, aten, dynamic_axes, first_input, is_op, shape
from deploykit.graph.relayout import pad_margins
from deploykit.rules.rulebook.rule import Context, Match


def match(node: Node, context: Context) -> Match | None:
    layer = LinearMap.of(node)
    if layer is None or not layer.kernel or layer.transposed:
        return None
    pad = layer.input
    if not is_op(pad, aten.constant_pad_nd.default) or len(pad.all_input_nodes) > 1:
        return None
    source, margins = first_input(pad), pad_margins(pad)
    if arguments(pad)["value"] or any(any(margins.get(axis, ())) for axis in (0, 1)):
        return None
    padding = []
    for index, own in enumerate(layer.padding):
        axis = 2 + index
        before, after = margins.get(axis, (0, 0))
        reach = layer.dilation[index] * (layer.kernel[index] - 1) + 1
        size = (shape(source)[axis] + 2 * (own + before) - reach) // layer.stride[index] + 1
        unread = size == shape(node)[axis] and axis not in dynamic_axes(source)
        if min(before, after) < 0 or not (before == after or unread):
            return None
        padding.append(own + before)
    moved = replace(layer, input=source, padding=tuple(padding))
    return Match("zero padding copies the tensor", moved.emit, waste=1.0, nodes=[pad])
