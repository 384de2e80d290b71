"""DK129 A 3-D convolution or pooling

What: `Conv3d`, `ConvTranspose3d`, and max, average or adaptive pooling in three dimensions.
Why: XNNPACK has only 2-D kernels, and ExecuTorch has none of its own, so the program cannot run.
Example:
    nn.Conv3d(3, 16, 3, padding=1)
Remedy: `export` takes the depth as a batch of frames. A convolution becomes a 2-D one over
neighbouring frames, and pooling runs over the image and then over the depth.
"""

import math
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from torch import Tensor
from torch.fx import Node

from deploykit.graph.builder import Builder, Size
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    arguments,
    aten,
    constant_inputs,
    first_input,
    generic_shape,
    is_float,
    is_op,
    op_name,
    rank,
    variable_inputs,
)
from deploykit.graph.relayout import is_elementwise
from deploykit.rules.rulebook.rule import Context, Match, Phase

PHASE = Phase.EARLY
_POOLING = "3-D pooling runs outside XNNPACK"
_SWAP = [0, 2, 1, 3, 4]
_POOLS = ("max_pool3d", "avg_pool3d", "adaptive_avg_pool3d")


def match(node: Node, context: Context) -> Match | None:
    if not is_float(node):
        return None
    if (layer := LinearMap.of(node)) and len(layer.kernel) == 3:
        return Match("a 3-D convolution has no kernel", lambda build: _convolution(build, layer))
    if op_name(node) in _POOLS or _is_global_mean(node):
        return Match(_POOLING, lambda build: _pooling(build, node))
    if _works_on_frames(node):
        return Match("an op between 3-D layers changes their layout", partial(_on_frames, node))
    return None


def _convolution(build: Builder, layer: LinearMap) -> Node:
    batch, frames = build.sizes(layer.input)[0], _as_frames(build, layer.input)
    if layer.transposed:
        return _transposed(build, layer, frames, batch)
    reach = (layer.kernel[0] - 1) * layer.dilation[0]
    starts = range(0, reach + 1, layer.dilation[0])
    cuts = [slice(start, start - reach, layer.stride[0]) for start in starts]
    taps = _depth_slices(build, frames, batch, (layer.padding[0],) * 2, cuts)
    return _as_volume(build, _over_taps(build, layer, layer.weight, taps), batch)


def _transposed(build: Builder, layer: LinearMap, frames: Node, batch: Size) -> Node:
    """Each of `stride` neighbouring output frames is a plain convolution over the depth."""
    stride, extra = layer.stride[0], layer.output_padding[0]
    span = (layer.kernel[0] - 1) * layer.dilation[0] + 1
    count = math.ceil(span / stride)
    added = max(0, math.ceil((span + extra - layer.padding[0]) / stride) - count)
    dense = layer.weight.new_zeros(*layer.weight.shape[:2], count * stride, *layer.kernel[1:])
    dense[:, :, : span : layer.dilation[0]] = layer.weight
    cuts = [slice(start, start - count + 1, 1) for start in range(count)]
    taps = _depth_slices(build, frames, batch, (count - 1, count - 1 + added), cuts)
    phases = [
        _over_taps(build, layer, dense[:, :, phase::stride].flip(2), taps)
        for phase in range(stride)
    ]
    frames = build.view(build.cat(phases, 1), [-1, *build.sizes(phases[0])[1:]])
    surplus = (count + added) * stride - span - extra + layer.padding[0]
    (frames,) = _depth_slices(build, frames, batch, (0, 0), [slice(layer.padding[0], -surplus, 1)])
    return _as_volume(build, frames, batch)


def _over_taps(build: Builder, layer: LinearMap, weight: Tensor, taps: list[Node]) -> Node:
    """Sums the 2-D convolutions of each tap's frames. Without groups, one kernel does all."""
    flat = replace(
        layer,
        stride=layer.stride[1:],
        padding=layer.padding[1:],
        dilation=layer.dilation[1:],
        output_padding=layer.output_padding[1:],
    )
    if layer.groups == 1:
        joined = weight.transpose(1, 2).flatten(1, 2)
        return replace(flat, weight=joined).emit(build, build.cat(taps, 1))
    terms = [
        replace(flat, weight=weight[:, :, index], bias=None if index else flat.bias).emit(
            build, tap
        )
        for index, tap in enumerate(taps)
    ]
    return reduce(build.add, terms)


def _pooling(build: Builder, node: Node) -> Node:
    """Every kind of pooling here is separable: the image comes first, and then the depth."""
    x, (op, over_image, over_depth) = first_input(node), _pooling_steps(node)
    if is_unbatched := rank(x) == 4:
        x = build.view(x, [1, *build.sizes(x)])
    batch = build.sizes(x)[0]
    x = _as_volume(build, build(op, _as_frames(build, x), *over_image), batch)
    if over_depth:
        _, channels, depth, *image = build.sizes(x)
        columns = build(op, build.view(x, [batch, channels, depth, -1]), *over_depth)
        x = build.view(columns, [*build.sizes(columns)[:3], *image])
    dropped = not arguments(node).get("keepdim", True)
    if dropped or is_unbatched:
        return build.view(x, build.sizes(x)[:2] if dropped else build.sizes(x)[1:])
    return x


def _pooling_steps(node: Node) -> tuple[Any, tuple[Any, ...], tuple[Any, ...]]:
    """Returns a 2-D op, with its arguments for the image and, if it pools there, for the depth."""
    name, given = op_name(node), arguments(node)
    if name == "mean":
        return aten.mean.dim, ([2, 3], True), ([2, 3], True)
    if name == "adaptive_avg_pool3d":
        size, *sizes = given["output_size"]
        return aten.adaptive_avg_pool2d.default, (sizes,), ([size, math.prod(sizes)],)
    kernel = given["kernel_size"]
    windows = [(kernel, 1), (given["stride"] or kernel, 1), (given["padding"], 0)]
    windows += [(given["dilation"], 1)] if name == "max_pool3d" else []
    op, ceil_mode = aten.max_pool2d.default, given["ceil_mode"]
    image = [*(list(values[1:] or values * 2) for values, _ in windows), ceil_mode]
    depth = [*([values[0], neutral] for values, neutral in windows), ceil_mode]
    if name == "avg_pool3d":
        op, divisor = aten.avg_pool2d.default, given["divisor_override"]
        image += [given["count_include_pad"], divisor]
        depth += [given["count_include_pad"], divisor and 1]
    return op, tuple(image), () if depth[:2] == [[1, 1], [1, 1]] else tuple(depth)


def _is_global_mean(node: Node) -> bool:
    if not (is_op(node, aten.mean.dim) and is_float(x := first_input(node)) and rank(x) == 5):
        return False
    return sorted(axis % 5 for axis in arguments(node)["dim"] or ()) == [2, 3, 4]


def _works_on_frames(node: Node) -> bool:
    """Whether the op reads only results of rewritten layers, and treats all frames alike."""
    joins_channels = is_op(node, aten.cat.default) and arguments(node)["dim"] == 1
    if rank(node) != 5 or not (is_elementwise(node) or joins_channels):
        return False
    sources, constants = variable_inputs(node), constant_inputs(node).values()
    is_aligned = all(generic_shape(x)[:3:2] == generic_shape(node)[:3:2] for x in sources)
    is_uniform = all(value.shape[0] == value.shape[2] == 1 for value in constants)
    if not sources or (joins_channels and constants):
        return False
    return is_aligned and is_uniform and all(map(_frames_behind, sources))


def _on_frames(node: Node, build: Builder) -> Node:
    operands = {source: _as_frames(build, source) for source in variable_inputs(node)}
    for source, value in constant_inputs(node).items():
        operands[source] = build.constant(value[:, :, 0])
    return _as_volume(build, build.again(node, operands), build.sizes(variable_inputs(node)[0])[0])


def _frames_behind(volume: Node) -> Node | None:
    """Returns the frames that `_as_volume` made this tensor from, if it did."""
    if not is_op(volume, aten.permute.default) or arguments(volume)["dims"] != _SWAP:
        return None
    clips = first_input(volume)
    if not is_op(clips, aten.reshape.default) or rank(frames := first_input(clips)) != 4:
        return None
    return frames if generic_shape(frames)[1:] == generic_shape(clips)[2:] else None


def _as_frames(build: Builder, volume: Node) -> Node:
    """From [N, C, D, H, W] to [N * D, C, H, W]."""
    return _frames_behind(volume) or _merged(build, build.permute(volume, _SWAP))


def _as_volume(build: Builder, frames: Node, batch: Size) -> Node:
    return build.permute(_as_clips(build, frames, batch), _SWAP)


def _depth_slices(
    build: Builder, frames: Node, batch: Size, padding: tuple[int, int], cuts: list[slice]
) -> list[Node]:
    """Pads the frames of each clip with zeros, and returns those that each of `cuts` selects."""
    axis, x = (0, frames) if batch == 1 else (1, _as_clips(build, frames, batch))
    x = build.pad(x, {axis: padding})
    parts = [
        build(aten.slice.Tensor, x, axis, cut.start, cut.stop or 2**62, cut.step) for cut in cuts
    ]
    return parts if batch == 1 else [_merged(build, part) for part in parts]


def _as_clips(build: Builder, frames: Node, batch: Size) -> Node:
    return build.view(frames, [batch, -1, *build.sizes(frames)[1:]])


def _merged(build: Builder, clips: Node) -> Node:
    return build.view(clips, [-1, *build.sizes(clips)[2:]])
