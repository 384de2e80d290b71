"""DK153 Convolutions of one tensor whose results are concatenated

What: A concatenation of convolutions that each read one feature map or some of its channels, and
perhaps of those channels themselves, as in GhostNet and MixNet.
Why: Slicing and joining channels copies a few bytes for each pixel, and a narrow layer leaves most
of its kernel's tile unused.
Example:
    torch.cat([x, self.depthwise(x).relu()], 1)
Remedy: `export` writes one convolution, where that is estimated to cost less.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from deploykit.backends.xnnpack.kernels.support import is_channels_last
from deploykit.backends.xnnpack.kernels.work import delegated_work
from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    arguments,
    aten,
    first_input,
    is_float_op,
    is_op,
    only_user,
    rank,
    shape,
)
from deploykit.graph.slicing import Slice
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match, Phase

KERNELS = "Convolution|GEMM|DWConv"
PHASE = Phase.EARLY


@dataclass(frozen=True)
class _Part:
    """An operand of the concatenation, as a layer on some channels of `source`."""

    source: Node
    channels: range
    layer: LinearMap
    convolution: Node | None  # Without one, the layer is an identity.
    cut: Node | None  # The slice that takes the channels.
    has_relu: bool


def match(node: Node, context: Context) -> Match | None:
    if not (is_float_op(node, aten.cat.default) and rank(node) == 4 and is_channels_last(node)):
        return None
    parts = [_part(operand) for operand in arguments(node)["tensors"]]
    if arguments(node)["dim"] != 1 or not _can_merge(parts):
        return None
    x, layers = parts[0].source, {it.convolution: it.layer for it in parts if it.convolution}
    copies = [node, *filter(None, (part.cut for part in parts))]
    before = sum(context.cost(layer, place) for place, layer in layers.items())
    before += sum(_copying(copy, context) for copy in copies)
    index = torch.tensor([channel for part in parts for channel in part.channels])
    is_depthwise = all(part.layer.is_depthwise for part in parts)
    layer, producer = _merged(parts, is_depthwise=is_depthwise), None
    after = context.cost(layer, node)
    if is_depthwise and index.tolist() != list(range(shape(x)[1])):
        if not (producer := _producer(x, {*copies, *layers})):
            return None
        place, narrow = producer
        after += context.cost(_with_outputs(narrow, index), place) - context.cost(narrow, place)
    if after > WORTHWHILE * before:
        return None

    def rewrite(build: Builder) -> Node:
        source = x
        if producer:
            source = _with_outputs(producer[1], index).emit(Builder(producer[0]))
            source = source if x is producer[0] else Builder(x)(aten.relu.default, source)
        build = build.named_after(next(iter(layers)))
        result = layer.emit(build, source)
        return build(aten.relu.default, result) if any(it.has_relu for it in parts) else result

    message = f"{len(parts)} parts that one convolution could give are copied together"
    return Match(message, rewrite, waste=1 - after / before, nodes=[*copies, *layers])


def _part(operand: Node) -> _Part:
    has_relu = is_op(operand, aten.relu.default) and bool(only_user(operand))
    convolution = first_input(operand) if has_relu else operand
    layer = LinearMap.of(convolution) if only_user(convolution) else None
    if layer and layer.kernel and _is_centred(layer):
        source, channels, cut = _channels(layer.input)
        return _Part(source, channels, layer, convolution, cut, has_relu)
    source, channels, cut = _channels(operand)
    ones = torch.ones(len(channels), 1, 1, 1)
    identity = LinearMap(source, ones, None, (1, 1), (0, 0), (1, 1), len(ones), False, (0, 0))
    return _Part(source, channels, identity, None, cut, has_relu=False)


def _is_centred(layer: LinearMap) -> bool:
    fits = all(size == 2 * pad + 1 for size, pad in zip(layer.kernel, layer.padding, strict=True))
    return fits and layer.dilation == (1, 1) and not layer.transposed


def _channels(node: Node) -> tuple[Node, range, Node | None]:
    if (cut := Slice.of(node)) and cut.axis == 1 and only_user(node):
        return cut.source, cut.indices, node
    return node, range(shape(node)[1]), None


def _can_merge(parts: list[_Part]) -> bool:
    """A ReLU of the layers may cover an identity too, if that carries a ReLU's result."""
    endings = {part.has_relu for part in parts if part.convolution}
    if len(endings) != 1 or len({(part.source, part.layer.stride) for part in parts}) > 1:
        return False
    is_rectified = is_op(parts[0].source, aten.relu.default)
    return is_rectified or endings == {False} or all(part.convolution for part in parts)


def _merged(parts: list[_Part], *, is_depthwise: bool) -> LinearMap:
    """Returns a depthwise layer on the parts' channels in turn, or a dense one on their source."""
    rows, columns = (max(part.layer.padding[axis] for part in parts) for axis in (0, 1))
    weights = []
    for part in parts:
        above, left = rows - part.layer.padding[0], columns - part.layer.padding[1]
        weight = (part.layer if is_depthwise else part.layer.regrouped(1)).weight
        weight = F.pad(weight, (left, left, above, above))
        if not is_depthwise:
            wide = weight.new_zeros(len(weight), shape(part.source)[1], *weight.shape[2:])
            weight = wide.index_copy(1, torch.tensor(part.channels), weight)
        weights.append(weight)
    bias = torch.cat([part.layer.bias_or_zeros() for part in parts])
    return replace(
        parts[0].layer,
        input=parts[0].source,
        weight=torch.cat(weights),
        bias=bias if bias.any() else None,
        padding=(rows, columns),
        groups=len(bias) if is_depthwise else 1,
    )


def _producer(x: Node, readers: set[Node]) -> tuple[Node, LinearMap] | None:
    """Returns the dense layer that gives `x`, with or without a ReLU, if only these read it."""
    place = first_input(x) if is_op(x, aten.relu.default) and only_user(first_input(x)) else x
    layer = LinearMap.of(place)
    if layer and layer.kernel and layer.groups == 1 and set(x.users) <= readers:
        return place, layer
    return None


def _with_outputs(layer: LinearMap, index: Tensor) -> LinearMap:
    bias = None if layer.bias is None else layer.bias[index]
    return replace(layer, weight=layer.weight[index], bias=bias)


def _copying(node: Node, context: Context) -> float:
    work = delegated_work(node, channels_last=True)
    return min(context.cpu.cost(work, it.activations) for it in context.layer_precisions)
