"""Builds `F.fold` from ops that XNNPACK has."""

import math
from dataclasses import dataclass

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.support import pair
from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    arguments,
    aten,
    dynamic_axes,
    first_input,
    generic_shape,
    is_op,
    only_user,
    rank,
    shape,
)
from deploykit.rules.indexing.picks import MOST_SLICES


@dataclass(frozen=True)
class _Axis:
    size: int
    kernel: int
    dilation: int
    padding: int
    stride: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def windows(self) -> int:
        return (self.size + 2 * self.padding - self.reach) // self.stride + 1

    @property
    def overlap(self) -> int:
        """So many windows can cover one place."""
        return -(-self.reach // self.stride)

    def margins(self, length: int) -> tuple[int, int]:
        """Returns the padding that turns the summed windows, of this length, into the result."""
        return -self.padding, self.size + self.padding - length


@dataclass(frozen=True)
class Fold:
    node: Node
    axes: tuple[_Axis, ...]

    @classmethod
    def of(cls, node: Node) -> "Fold | None":
        is_batch = {*dynamic_axes(node), *dynamic_axes(first_input(node))} <= {rank(node) - 4}
        if len(node.all_input_nodes) > 1 or not is_batch:
            return None
        names = ("output_size", "kernel_size", "dilation", "padding", "stride")
        axes = tuple(map(_Axis, *(pair(arguments(node)[name]) for name in names)))
        return cls(node, axes) if max(axis.overlap for axis in axes) <= MOST_SLICES else None

    def emit(self, build: Builder) -> Node:
        layer = self._layer()
        summed = self._transposed(build, layer) if layer else self._summed(build)
        last = rank(summed) - 2
        margins = {
            last + at: it.margins(shape(summed)[last + at]) for at, it in enumerate(self.axes)
        }
        result = build.reshape(build.pad(summed, margins), generic_shape(self.node))
        if layer is None or layer.bias is None:
            return result
        columns = layer.bias[:, None].expand(shape(first_input(self.node))[1:])
        return build.add(result, aten.col2im.default(columns, *self.node.args[1:]))

    def _layer(self) -> LinearMap | None:
        """Returns the Linear or 1x1 convolution that makes the windows, if they overlap."""
        x = first_input(self.node)
        is_turned = is_op(x, aten.permute.default) and list(arguments(x)["dims"]) == [0, 2, 1]
        maker = first_input(x) if is_turned else x
        layer = LinearMap.of(maker)
        if not (layer and layer.is_pointwise and layer.groups == 1 and rank(x) == 3):
            return None
        overlaps = any(axis.overlap > 1 for axis in self.axes)
        is_plain = all(axis.dilation == 1 and axis.kernel >= axis.stride for axis in self.axes)
        fits = layer.channel_axis == 1 + is_turned and only_user(x) and only_user(maker)
        return layer if overlaps and is_plain and fits else None

    def _transposed(self, build: Builder, layer: LinearMap) -> Node:
        rows, columns = self.axes
        sizes = [generic_shape(layer.input)[0], layer.inputs, rows.windows, columns.windows]
        x = layer.input if layer.kernel else build.permute(layer.input, (0, 2, 1))
        x = build.reshape(x, sizes)
        weight = layer.weight.reshape(-1, rows.kernel, columns.kernel, layer.inputs).movedim(3, 1)
        geometry = ((rows.stride, columns.stride), (0, 0), (1, 1), 1, True, (0, 0))
        return LinearMap(x, weight, None, *geometry).emit(build)

    def _summed(self, build: Builder) -> Node:
        rows, columns = self.axes
        *leading, _, _ = generic_shape(self.node)
        sizes = [math.prod(leading), rows.kernel, columns.kernel, rows.windows, columns.windows]
        x = build.reshape(first_input(self.node), sizes)
        for at, axis in enumerate(self.axes, 1):
            x = _overlapped(build, _dilated(build, x, at, axis), at, axis)
        _, *phases, height, width = shape(x)
        x = build.permute(x, (0, 3, 1, 4, 2))
        return build.reshape(x, [*leading, height * phases[0], width * phases[1]])


def _dilated(build: Builder, x: Node, at: int, axis: _Axis) -> Node:
    """Puts zeros between the taps, which lie along the axis `at`."""
    if axis.dilation == 1:
        return x
    sizes = list(generic_shape(x))
    taps = build.reshape(x, [math.prod(sizes[: at + 1]), 1, math.prod(sizes[at + 1 :])])
    sizes[at] *= axis.dilation
    return build.reshape(build.pad(taps, {1: (0, axis.dilation - 1)}), sizes)


def _overlapped(build: Builder, x: Node, at: int, axis: _Axis) -> Node:
    """Cuts the taps into strides, and adds each to the window in whose first stride it falls."""
    total = None
    for shift in range(axis.overlap):
        start = shift * axis.stride
        if axis.stride == 1 and start % axis.dilation:
            continue  # This part holds only the zeros between taps.
        part = build.slice(x, at, start, min(start + axis.stride, shape(x)[at]))
        margins = {
            at: (0, axis.stride - shape(part)[at]),
            at + 2: (shift, axis.overlap - 1 - shift),
        }
        part = build.pad(part, margins)
        total = part if total is None else build.add(total, part)
    assert total is not None
    return total
