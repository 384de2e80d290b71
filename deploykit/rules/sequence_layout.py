"""DK123 1-D convolutions that change layout one by one

What: Conv1d layers, and the element-wise ops between them.
Why: The delegate runs each Conv1d as a 2-D one, and transposes to channels-last before it and back
after it, even when the next op is another Conv1d.
Example:
    nn.Sequential(nn.Conv1d(64, 64, 3), nn.GELU(), nn.Conv1d(64, 64, 3))
Remedy: `export` keeps the whole run 2-D, so that it is transposed once at each end.
"""

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.support import is_channels_last
from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    aten,
    dynamic_axes,
    first_input,
    generic_shape,
    is_op,
    rank,
    variable_inputs,
)
from deploykit.graph.relayout import as_image, as_sequence, in_layout, suits_any_layout
from deploykit.rules.rulebook.rule import Context, Match

KERNELS = "Convolution"
_MESSAGE = "a 1-D convolution is transposed on the way in and out"


def match(node: Node, context: Context) -> Match | None:
    tensors = (node, *variable_inputs(node))
    if rank(node) != 3 or any(len(dynamic_axes(tensor)) > 1 for tensor in tensors):
        return None
    if (layer := LinearMap.of(node)) and layer.kernel:
        return Match(
            _MESSAGE,
            lambda build: as_sequence(
                build, layer.as_2d().emit(build, _lifted(build, layer.input))
            ),
            waste=0.1,
        )
    if suits_any_layout(node) and any(map(_is_lowered, variable_inputs(node))):

        def rewrite(build: Builder) -> Node:
            inputs = {source: _lifted(build, source) for source in variable_inputs(node)}
            return as_sequence(build, in_layout(build, node, inputs, (0, 1, None, 2)))

        return Match(_MESSAGE, rewrite, waste=0.0)
    return None


def _is_lowered(node: Node) -> bool:
    if not is_op(node, aten.reshape.default) or rank(node) != 3:
        return False
    batch, channels, length = generic_shape(node)
    source = first_input(node)
    return generic_shape(source) == (batch, channels, 1, length) and is_channels_last(source)


def _lifted(build: Builder, x: Node) -> Node:
    return first_input(x) if _is_lowered(x) else as_image(build, x)
