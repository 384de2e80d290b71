"""DK139 Channels that are reordered, repeated or selected beside a layer

What: A flip from BGR to RGB, a gray image that is repeated, or any other constant choice of
channels, before or after a convolution or Linear. Element-wise ops and permutes may lie between.
Why: It copies the tensor, mostly outside XNNPACK, and the layer's weights can do it for nothing.
Example:
    self.stem((frame[..., [2, 1, 0]] / 255 - self.mean).permute(0, 3, 1, 2))
Remedy: `export` reorders the layer's weights, and the constants on the way.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor
from torch.fx import Node

from deploykit.graph import builder
from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    arguments,
    aten,
    constant_inputs,
    first_input,
    generic_shape,
    is_float,
    is_op,
    only_user,
    op_name,
    rank,
    shape,
    variable_inputs,
)
from deploykit.graph.relayout import is_elementwise, pad_margins
from deploykit.rules.indexing.rearrangement import GATHERS, Rearrangement, rearrangements
from deploykit.rules.rulebook.rule import Context, Match, Phase

BACKENDS = ("xnnpack", "qnnpack")
PHASE = Phase.EARLY
Rewrite = Callable[[Builder], Node | None]
_BY_PLANE = ("avg_pool2d", "max_pool2d", "upsample_bilinear2d", "upsample_bicubic2d")
_MOST_STEPS = 16  # A longer way to a layer is no preprocessing.


def match(node: Node, context: Context) -> Match | None:
    is_stack = is_op(node, aten.reshape.default) and is_op(first_input(node), aten.cat.default)
    if not (
        is_float(node) and (is_stack or op_name(node) in (*GATHERS, "cat", "repeat", "expand"))
    ):
        return None
    axes = [axis for axis in range(rank(node)) if _layers_after(node, axis) is not None]
    for moved in islice(rearrangements(node), 2 if is_stack else 1):
        is_unshared = all({*it.users} <= {*moved.nodes} for it in (moved.source, *moved.nodes[:-1]))
        before = [at for at in range(rank(moved.source)) if _layer_before(moved.source, at)]
        if not (axes or before) or (found := _choice(moved)) is None:
            continue
        axis, index = found
        rewrite = _into_layers_after(moved, axis, index) if axis in axes else None
        if axis in before and is_unshared and len(index) <= shape(moved.source)[axis]:
            rewrite = _into_layer_before(moved.source, axis, index)
        if rewrite:
            message = f"{len(index)} channels are copied into another order"
            return Match(message, rewrite, waste=1.0, nodes=moved.nodes)
    return None


def _choice(moved: Rearrangement) -> tuple[int, Tensor] | None:
    """Returns the axis and the indices, if this is an `index_select` however it was written."""
    lookups = moved.lookups or ()
    if any(it.source_axes != it.result_axes or len(it.source_axes) > 1 for it in lookups):
        return None
    changed = [it for it in lookups if not moved.is_whole(it)]
    return (changed[0].source_axes[0], changed[0].index) if len(changed) == 1 else None


def _axis_after(node: Node, axis: int) -> int | None:
    """Says where an axis of the input goes, if the op treats each index along it by itself."""
    if len(inputs := variable_inputs(node)) != 1 or not is_float(node):
        return None
    if is_op(node, aten.permute.default):
        return list(arguments(node)["dims"]).index(axis)
    if is_op(node, aten.constant_pad_nd.default):
        return None if any(pad_margins(node).get(axis, ())) else axis
    if op_name(node) in _BY_PLANE:
        return axis if axis < rank(node) - 2 else None
    keeps_shape = is_elementwise(node) and generic_shape(node) == generic_shape(inputs[0])
    return axis if keeps_shape else None


def _mixes(node: Node, axis: int) -> bool:
    layer = LinearMap.of(node)
    return layer is not None and layer.groups == 1 and layer.channel_axis == axis


def _layers_after(start: Node, axis: int) -> dict[Node, int] | None:
    """Maps each op up to the next layers to its channel axis, if nothing else reads the result."""
    found, pending = dict[Node, int](), [(start, axis)]
    while pending and len(found) <= _MOST_STEPS:
        node, axis = pending.pop()
        for user in node.users:
            if _mixes(user, axis):
                found[user] = axis
            elif (later := _axis_after(user, axis)) is not None:
                found[user] = later
                pending.append((user, later))
            else:
                return None
    return None if pending else found


def _layer_before(node: Node, axis: int) -> dict[Node, int] | None:
    """Maps the last layer, and each op from there to `node`, to its channel axis."""
    found = {node: axis}
    while not _mixes(node, axis):
        inputs = variable_inputs(node)
        if len(inputs) != 1 or not only_user(inputs[0]) or len(found) > _MOST_STEPS:
            return None
        earlier = [at for at in range(rank(inputs[0])) if _axis_after(node, at) == axis]
        if not earlier:
            return None
        node, axis = inputs[0], earlier[0]
        found[node] = axis
    return found


def _into_layer_before(source: Node, axis: int, index: Tensor) -> Rewrite:
    def rewrite(_: Builder) -> Node:
        made: dict[Node, Node] = {}
        for node, at in sorted((_layer_before(source, axis) or {}).items()):
            build = Builder(node)
            if layer := LinearMap.of(node):
                bias = None if layer.bias is None else layer.bias[index]
                made[node] = replace(layer, weight=layer.weight[index], bias=bias).emit(build)
            else:
                made[node] = build.again(node, made | _constants(build, node, at, index))
        return made[source]

    return rewrite


def _into_layers_after(moved: Rearrangement, axis: int, index: Tensor) -> Rewrite | None:
    """A channel that is not chosen may hold NaN, so it is removed and gets no zero weights."""
    result = moved.nodes[-1]
    steps = _layers_after(result, axis) or {}
    kept, places = index.unique(return_inverse=True)
    # For each channel that is kept, this is one of the places that it had in the result.
    origins = torch.zeros_like(kept).scatter(0, places, torch.arange(len(index)))
    copies_agree = all(
        value.shape[at] == 1 or torch.equal(value, value.index_select(at, origins[places]))
        for node, at in steps.items()
        for value in (() if LinearMap.of(node) else constant_inputs(node).values())
    )
    if torch.equal(kept, index) or not copies_agree:
        return None

    def rewrite(build: Builder) -> None:
        made = {result: moved.source}
        if len(kept) < shape(moved.source)[axis]:
            made[result] = build(aten.index_select.default, moved.source, axis, kept)
        layers = {}
        for node, at in sorted(steps.items()):
            build = Builder(node)
            if layer := LinearMap.of(node):
                weight = torch.zeros_like(layer.weight[:, origins]).index_add(
                    1, places, layer.weight
                )
                layers[node] = replace(layer, weight=weight).emit(build, made[layer.input])
            else:
                made[node] = build.again(node, made | _constants(build, node, at, origins))
        for node, new in layers.items():
            builder.replace(node, new)

    return rewrite


def _constants(build: Builder, node: Node, axis: int, index: Tensor) -> dict[Node, Node]:
    return {
        source: build.constant(value.index_select(axis, index))
        for source, value in constant_inputs(node).items()
        if value.shape[axis] > 1
    }
