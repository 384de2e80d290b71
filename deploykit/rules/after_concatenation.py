"""DK152 A scale, shift or ReLU after layers are concatenated

What: A batch norm, another constant for each channel, or a ReLU, on the joined results of several
convolutions, as in MixNet and in Inception blocks.
Why: Each is a further pass over the tensor, which every one of the layers could do for nothing.
Example:
    self.norm(torch.cat([self.small(x), self.large(x)], 1)).relu()
Remedy: `export` applies it to each layer before the concatenation.
"""

from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    arguments,
    aten,
    constant_inputs,
    elements,
    first_input,
    is_op,
    only_user,
    shape,
    variable_inputs,
)
from deploykit.graph.relayout import is_elementwise
from deploykit.rules.rulebook.rule import Context, Match, Phase

KERNELS = "Add|Multiply|Clamp"
PHASE = Phase.EARLY
_AFFINE = (aten.mul.Tensor, aten.add.Tensor)
_CLAMPS = (aten.relu.default, aten.hardtanh.default)
_LARGEST = 1e3  # Beyond this a constant is a mask, or would swamp the weights' int8 range.


def match(node: Node, context: Context) -> Match | None:
    if not (is_op(node, *_AFFINE, *_CLAMPS) and is_elementwise(node)):
        return None
    joined = first_input(node)
    if not (is_op(joined, aten.cat.default) and only_user(joined) and not node.kwargs):
        return None
    parts, axis = arguments(joined).values()
    layers = [layer for part in parts if only_user(part) and (layer := LinearMap.of(part))]
    if len(layers) < len(parts) or len(set(parts)) < len(parts):
        return None
    if any(layer.channel_axis != axis for layer in layers):
        return None
    message = "a pass over concatenated results could be part of each layer"
    if node.target in _CLAMPS:
        return Match(
            message,
            lambda build: build.cat([build.again(node, {joined: it}) for it in parts], axis),
            waste=1.0,
        )
    if variable_inputs(node) != [joined] or len(constants := constant_inputs(node)) != 1:
        return None
    ((operand, value),) = constants.items()
    if elements(operand) != shape(operand)[axis] or not (value.abs() <= _LARGEST).all():
        return None
    pieces = value.flatten().expand(shape(node)[axis]).split([it.outputs for it in layers])

    def rewrite(build: Builder) -> Node:
        folded = []
        for part, layer, piece in zip(parts, layers, pieces, strict=True):
            is_scale = node.target is aten.mul.Tensor
            affine = (piece, 0 * piece) if is_scale else (1 + 0 * piece, piece)
            folded.append(layer.then_affine(*affine).emit(Builder(part)))
        return build.cat(folded, axis)

    return Match(message, rewrite, waste=1.0)
