"""DK140 A convolution that is written with `unfold` or `fold`

What: Overlapping windows from `F.unfold` or `Tensor.unfold` that feed a product with weights, and
`F.fold` with or without such a product before it.
Why: The windows hold each value many times, and `index` and `index_put` move them outside XNNPACK,
at over a hundred cycles a value.
Example:
    self.project(F.unfold(image, 3, padding=1).transpose(1, 2))
Remedy: `export` writes a convolution or a transposed one. Any other `fold` becomes a permute, with
a sum of shifted slices where its windows overlap.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from deploykit.backends.xnnpack.kernels.kernel_costs import Work
from deploykit.graph import builder
from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    FLOAT_ONLY,
    FP32_ONLY,
    aten,
    dynamic_axes,
    elements,
    generic_shape,
    is_float_op,
    only_user,
    op_name,
    rank,
    shape,
)
from deploykit.graph.relayout import is_elementwise
from deploykit.rules.indexing.folding import Fold
from deploykit.rules.indexing.rearrangement import GATHERS, Rearrangement, rearrangements
from deploykit.rules.rulebook.rule import Context, Match, Phase

PHASE = Phase.EARLY
_PASSES = 2  # Without a convolution, slicing and joining the windows costs about two transposes.


def match(node: Node, context: Context) -> Match | None:
    if is_float_op(node, aten.col2im.default):
        fold = Fold.of(node)
        return Match("fold runs outside XNNPACK", fold.emit, waste=0.95) if fold else None
    layer = LinearMap.of(node)
    if layer is None or not layer.is_pointwise or layer.groups > 1:
        return None
    larger = (
        _Windows.of(moved, layer)
        for moved in reversed([*rearrangements(layer.input)])
        if op_name(moved.nodes[0]) in GATHERS and elements(moved.source) < elements(layer.input)
    )
    windows = next(filter(None, larger), None)
    if windows is None or not windows.pays(context, node):
        return None
    message = f"windows of {windows.convolution.taps} taps are copied for a product"
    return Match(message, lambda build: windows.replace(build, node), 0.95, windows.nodes)


@dataclass(frozen=True)
class _Windows:
    """The convolution that a layer on windows equals, and which axes of its source are which."""

    convolution: LinearMap
    batch: list[int]
    channels: list[int]
    spans: dict[int, range]  # For each axis that the windows move along, the part that they read.
    nodes: Sequence[Node]

    @classmethod
    def of(cls, moved: Rearrangement, layer: LinearMap) -> "_Windows | None":
        if moved.positions is None or len(dynamic_axes(layer.input)) > 1:
            return None
        table = moved.positions.movedim(layer.channel_axis, -1).reshape(-1, layer.inputs)
        if not torch.equal(table - table[:1], (table[:, :1] - table[0, 0]).expand_as(table)):
            return None
        sizes = shape(moved.source)
        taps = moved.coordinates(table[0].long())
        shifts = [each - each[0] for each in moved.coordinates(table[:, 0].long())]
        kernels, places = ([_evenly(each) for each in both] for both in (taps, shifts))
        if not all(kernels) or not all(places):
            return None
        moving = [axis for axis in range(len(sizes)) if len(places[axis]) > 1]
        batch = [axis for axis in moving if len(places[axis]) == sizes[axis]]
        sliding = [axis for axis in moving if axis not in batch]
        channels = [axis for axis in range(len(sizes)) if axis not in moving]
        spans = {at: range(kernels[at][0], places[at][-1] + kernels[at][-1] + 1) for at in sliding}
        is_regular = (
            len(sliding) in (1, 2)
            and moving == batch + sliding
            and _is_grid([shifts[at] for at in moving], [places[at] for at in moving])
            and all(len(kernels[axis]) == sizes[axis] for axis in channels)
            and all(span.stop <= sizes[axis] for axis, span in spans.items())
            and len(table[0].unique()) == layer.inputs == math.prod(map(len, kernels))
        )
        rows = math.prod(generic_shape(moved.source)[axis] for axis in batch)
        rows *= math.prod(len(places[axis]) for axis in sliding)
        if not is_regular or rows * layer.inputs != math.prod(generic_shape(layer.input)):
            return None
        if not {*dynamic_axes(moved.source)} <= {*batch}:
            return None
        order = sum(
            taps[axis] * math.prod(sizes[at] for at in (channels + sliding)[rank + 1 :])
            for rank, axis in enumerate(channels + sliding)
        )
        weight = layer.weight.flatten(1)[:, torch.as_tensor(order).argsort()]
        convolution = LinearMap(
            moved.source,
            weight.reshape(layer.outputs, -1, *(len(kernels[axis]) for axis in sliding)),
            layer.bias,
            stride=tuple(places[axis].step for axis in sliding),
            padding=(0,) * len(sliding),
            dilation=tuple(kernels[axis].step for axis in sliding),
            output_padding=(0,) * len(sliding),
        )
        return cls(convolution, batch, channels, spans, moved.nodes)

    def pays(self, context: Context, node: Node) -> bool:
        """Over a single channel with many taps, as in framed sound, a convolution is slower."""
        layer = LinearMap.of(node)
        assert layer is not None
        copying = _PASSES * context.cpu.cost(Work("transpose", (elements(layer.input), 0)))
        pixels = elements(node) // layer.outputs
        after, before = (
            min(context.cpu.linear_map(each, pixels, form) for form in context.layer_precisions)
            for each in (self.convolution, layer)
        )
        return after < before + copying

    def replace(self, build: Builder, node: Node) -> None:
        layer, x = LinearMap.of(node), self.convolution.input
        assert layer is not None
        for (axis, span), stride in zip(self.spans.items(), self.convolution.stride, strict=True):
            # Less than a stride at the end adds no window, and may be padding that DK119 can move.
            stop = shape(x)[axis] if shape(x)[axis] - span.stop < stride else span.stop
            x = build.slice(x, axis, span.start, stop)
        sizes = generic_shape(x)
        merged = [math.prod(sizes[axis] for axis in axes) for axes in (self.batch, self.channels)]
        wanted = [*merged, *(sizes[axis] for axis in self.spans)]
        order = [*self.batch, *self.channels, *self.spans]
        large = [axis for axis in order if sizes[axis] > 1]
        x = build.reshape(x if large == sorted(large) else build.permute(x, order), wanted)
        y = self.convolution.emit(build, x)
        # DK132 keeps a matrix on the left in float, but here that matrix holds a layer's weights.
        y.meta[FLOAT_ONLY] = bool(y.meta[FP32_ONLY])
        last = node  # An activation can fuse with the convolution only before the reshape.
        while (user := only_user(last)) and is_elementwise(user) and user.all_input_nodes == [last]:
            y, last = Builder(user).again(user, {last: y}), user
        build, result = Builder(last), list(generic_shape(node))
        result.append(result.pop(layer.channel_axis))
        y = build.reshape(build.permute(y, [0, *range(2, rank(y)), 1]), result)
        back = list(range(len(result) - 1))
        back.insert(layer.channel_axis, len(back))
        builder.replace(last, build.permute(y, back))


def _evenly(values: Tensor) -> range:
    """Returns the distinct values as a range, which is empty if they are unevenly spaced."""
    distinct = values.unique().tolist()
    step = distinct[1] - distinct[0] if len(distinct) > 1 else 1
    spaced = range(distinct[0], distinct[-1] + 1, step)
    return spaced if list(spaced) == distinct else range(0)


def _is_grid(coordinates: Sequence[Tensor], axes: Sequence[range]) -> bool:
    """Whether the coordinates run through these axes in row-major order."""
    grids = torch.meshgrid(*map(torch.tensor, axes), indexing="ij")
    return all(map(torch.equal, coordinates, map(torch.flatten, grids)))
