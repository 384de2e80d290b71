"""Steers around the ops that ExecuTorch lowers to XNNPACK wrongly. Runs on every export."""

import math
import operator
from functools import partial, reduce

import torch
from torch.fx import GraphModule, Node

from deploykit.backends.xnnpack.kernels.support import is_channels_last, is_delegated
from deploykit.backends.xnnpack.kernels.units import MAX_FUSED_NODES, find_units
from deploykit.graph.builder import Builder, replace, tidied
from deploykit.graph.counted.sizes import counted_axes, may_be_empty, with_shape
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import arguments, aten, dynamic_axes, first_input, is_op, rank, shape
from deploykit.graph.relayout import as_image, as_sequence, is_elementwise

_BILINEAR, _ZEROS, _BORDER = 0, 0, 1  # The modes of grid_sample.
_WITH_INDICES = {aten.amax.default: aten.max.dim, aten.amin.default: aten.min.dim}


def legalize(module: GraphModule, *, exact_gelu: bool) -> GraphModule:
    for node in list(module.graph.nodes):
        layer = LinearMap.of(node)
        if is_op(node, aten._softmax.default) and is_delegated(node) and rank(node) == 4:
            if len(dynamic_axes(node)) <= 1 or is_channels_last(node):
                replace(node, _softmax_channels_first(node))
        elif layer and len(layer.kernel) == 1 and len(dynamic_axes(node)) <= 1:
            # The delegate's own 1-D pass takes a float layer beside int8 ones for an int8 layer.
            build = Builder(node)
            image = layer.as_2d().emit(build, as_image(build, layer.input))
            replace(node, as_sequence(build, image))
        elif is_op(node, aten.gelu.default):
            if arguments(node)["approximate"] == "tanh" and exact_gelu:
                replace(node, _tanh_gelu(node))
            else:  # Only ExecuTorch 1.6 has a node for the tanh form, so every release gets erf.
                node.args, node.kwargs = node.args[:1], {}
        elif is_op(node, aten.cat.default) and may_be_empty(node):
            _restore_empty_shape(node)
        elif is_op(node, *_WITH_INDICES) and may_be_empty(first_input(node)):
            replace(node, _extreme_with_indices(node))
        elif is_op(node, aten.index_select.default) and may_be_empty(first_input(node)):
            replace(node, _selected_by_index(node))
        elif is_op(node, aten.grid_sampler_2d.default) and dynamic_axes(node):
            if node.args[2:4] == (_BILINEAR, _ZEROS):
                replace(node, _sampled_with_border(node))
        elif is_op(node, aten.silu.default):
            # Lowering would split it into these two delegated ops, and the planner has to know.
            build, x = Builder(node), first_input(node)
            replace(node, build.mul(x, build(aten.sigmoid.default, x)))
    return tidied(module)


def limit_table_fusion(module: GraphModule) -> GraphModule:
    """Interrupts runs of element-wise units that could fuse into too long a table in int8."""
    # Maps the last node of each run to the run's length and the tensors that it involves.
    runs: dict[Node, tuple[int, set[Node]]] = {}
    for unit in find_units(module.graph):
        if not all(map(is_elementwise, unit.nodes)):
            continue
        length, values = len(unit.nodes) + 2, set(unit.inputs)
        for source in unit.inputs:
            before, known = runs.get(source, (0, set()))
            if not (values <= known and set(source.users) <= set(unit.nodes)):
                continue
            if before + length <= MAX_FUSED_NODES:
                length, values = before + length, known
            else:
                barrier = Builder(unit.head)(aten.constant_pad_nd.default, source, [0, 0], 0.0)
                for node in unit.nodes:
                    node.replace_input_with(source, barrier)
            break
        runs[unit.output] = (length, values | set(unit.nodes))
    return tidied(module)


def _softmax_channels_first(node: Node) -> Node:
    """Rewrites a 4-D softmax, which the delegate would run over the channels if they are last."""
    build, dynamic = Builder(node), dynamic_axes(node)
    if len(dynamic) > 1:  # Too dynamic to reshape; on another axis it stays outside the delegate.
        swapped = build.permute(first_input(node), (0, 1, 3, 2))
        return build.permute(build(aten._softmax.default, swapped, 2, False), (0, 1, 3, 2))
    sizes = [-1 if axis in dynamic else size for axis, size in enumerate(shape(node))]
    rows = build.reshape(first_input(node), [1, *sizes])
    return build.reshape(build(aten._softmax.default, rows, -1, False), sizes)


def _restore_empty_shape(node: Node) -> None:
    """The kernel of cat skips empty tensors, and so loses the width of a result without rows."""
    build, axis = Builder(node.next), arguments(node)["dim"]
    if set(counted_axes(node)) - {axis}:
        parts = [build.sizes(part) for part in arguments(node)["tensors"]]
        length = reduce(partial(build, operator.add), (sizes[axis] for sizes in parts))
        length = length if axis in dynamic_axes(node) else shape(node)[axis]
        restored = build.view(node, [*parts[0][:axis], length, *parts[0][axis + 1 :]])
        node.replace_all_uses_with(restored, lambda user: user is not restored)


def _extreme_with_indices(node: Node) -> Node:
    """The kernels of amax and amin abort on a tensor without rows. Those of max and min do not."""
    build, x, (_, axes, keepdim) = Builder(node), first_input(node), arguments(node).values()
    for axis in sorted((it % rank(x) for it in axes or range(rank(x))), reverse=True):
        x = build(operator.getitem, build(_WITH_INDICES[node.target], x, axis, keepdim), 0)
    return x


def _selected_by_index(node: Node) -> Node:
    """The kernel of index_select fails on an empty tensor, even if it is to select nothing."""
    source, axis, rows = arguments(node).values()
    indices = [*[None] * (axis % rank(source)), rows]
    return with_shape(Builder(node)(aten.index.Tensor, source, indices), node.meta["val"].shape)


def _sampled_with_border(node: Node) -> Node:
    """On arm64, the kernel for padding with zeros leaves its result at the largest size.

    The portable kernel runs for any other padding, so this repeats a border of zeros instead.
    """
    build, (x, grid, mode, _, aligns_corners) = Builder(node).in_fp32, arguments(node).values()
    sides = [build(aten.full.default, [1], it, dtype=torch.float32) for it in build.sizes(x)[:1:-1]]
    spans = build.sub(build.cat(sides, 0), float(aligns_corners))
    grid = build.mul(grid, build(aten.div.Tensor, spans, build.add(spans, 2.0)))
    padded = build.pad(x, {2: (1, 1), 3: (1, 1)})
    return build(aten.grid_sampler_2d.default, padded, grid, mode, _BORDER, aligns_corners)


def _tanh_gelu(node: Node) -> Node:
    """Spells out GELU's tanh form. The delegate would run the erf form, up to 0.0005 off."""
    build, x, factor = Builder(node), first_input(node), 2 * math.sqrt(2 / math.pi)
    inner = build.add(build.mul(build.square(x), factor * 0.044715), factor)
    return build.mul(x, build(aten.sigmoid.default, build.mul(x, inner)))
