"""Convolutions and Linear layers with constant weights, seen as one kind of thing."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    Origin,
    arguments,
    aten,
    constant,
    elements,
    is_float_op,
    origin,
    rank,
)


@dataclass(frozen=True)
class LinearMap:
    """A convolution or Linear. `weight` is [outputs, inputs / groups, *kernel], even transposed."""

    input: Node
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
    output_padding: tuple[int, ...] = ()

    @classmethod
    def of(cls, node: object) -> "LinearMap | None":
        if not is_float_op(node, aten.linear.default, aten.convolution.default):
            return None
        given = arguments(node)
        weight, bias = constant(given["weight"]), constant(given["bias"])
        if weight is None or weight.dim() < 2 or (bias is None) != (given["bias"] is None):
            return None
        if node.target is aten.linear.default:
            return cls(given["input"], weight, bias)

        def per_axis(name: str) -> tuple[int, ...]:
            values = tuple(given[name])
            return values * (weight.dim() - 2) if len(values) == 1 else values

        return cls(
            given["input"],
            swap_channels(weight, given["groups"]) if given["transposed"] else weight,
            bias,
            per_axis("stride"),
            per_axis("padding"),
            per_axis("dilation"),
            given["groups"],
            given["transposed"],
            per_axis("output_padding"),
        )

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[2:])

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1] * self.groups

    @property
    def channel_axis(self) -> int:
        return 1 if self.kernel else rank(self.input) - 1

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.inputs == self.outputs and not self.transposed

    @property
    def is_pointwise(self) -> bool:
        """Whether each position maps to itself, as in Linear and a plain 1x1 convolution."""
        unmoved = not any(self.padding) and all(step == 1 for step in self.stride)
        return self.taps == 1 and unmoved and not self.transposed

    @property
    def reads_zeros(self) -> bool:
        """Whether some outputs read padding, so that an input shift cannot fold into the bias."""
        return self.transposed or any(self.padding)

    @cached_property
    def connections(self) -> Tensor:
        """Whether each output reads each input of its group, as [groups, outputs, inputs]."""
        return self.weight.reshape(self.groups, -1, self.weight.shape[1], self.taps).any(3)

    @property
    def has_zeroed_channels(self) -> bool:
        """Whether all the weights of some output, or for some input, are zero."""
        corners = self.weight.reshape(self.outputs, -1, self.taps)[..., 0]
        # A zeroed channel shows in the first column or in a group's first row, which is quick.
        if corners[:, :1].all() and corners[:: max(1, self.outputs // self.groups)].all():
            return False
        return not (self.connections.any(2).all() and self.connections.any(1).all())

    def narrowed(self, inputs: Tensor, outputs: Tensor) -> "LinearMap":
        """Keeps the channels of these masks. All groups that stay must keep equally many."""
        read = inputs.reshape(self.groups, -1).repeat_interleave(self.outputs // self.groups, 0)
        weight = self.weight[read & outputs[:, None]].reshape(int(outputs.sum()), -1, *self.kernel)
        bias = None if self.bias is None else self.bias[outputs]
        return replace(self, weight=weight, bias=bias, groups=int(inputs.sum()) // weight.shape[1])

    def pointwise(self, matrix: Tensor) -> "LinearMap":
        """Returns a layer on the same input that applies a matrix to each position."""
        ones, zeros = (1,) * len(self.kernel), (0,) * len(self.kernel)
        weight = matrix.reshape(*matrix.shape, *ones)
        return LinearMap(self.input, weight, None, ones, zeros, ones, output_padding=zeros)

    def composes_with(self, outer: "LinearMap") -> bool:
        """Whether one layer equals this one followed by `outer`."""
        keeps_padding = self.is_pointwise and not (outer.reads_zeros and self.bias is not None)
        return len(self.kernel) == len(outer.kernel) and (outer.is_pointwise or keeps_padding)

    def then(self, outer: "LinearMap") -> "LinearMap":
        """Returns that layer. It has the groups that both have."""
        groups = math.gcd(self.groups, outer.groups)
        weights = (it.regrouped(groups).weight.unflatten(0, (groups, -1)) for it in (outer, self))
        # One kernel is 1x1, so broadcasting the taps is their convolution.
        weight = torch.einsum("gom...,gmi...->goi...", *map(Tensor.double, weights)).flatten(0, 1)
        bias = outer.after_affine(torch.ones(outer.inputs), self.bias_or_zeros()).bias
        window = self if outer.is_pointwise else outer
        return replace(window, input=self.input, weight=weight.float(), bias=bias, groups=groups)

    def bias_or_zeros(self) -> Tensor:
        return torch.zeros(self.outputs) if self.bias is None else self.bias

    def then_affine(self, scale: Tensor, shift: Tensor) -> "LinearMap":
        weight = self.weight * per_channel(scale, self.weight.dim(), 0)
        bias = self.bias_or_zeros() * scale + shift
        return replace(self, weight=weight, bias=bias if bias.any() else None)

    def after_affine(self, scale: Tensor, shift: Tensor) -> "LinearMap":
        """Folds in a scale and shift of the input. A shift is exact only without padding."""
        bias = self.bias_or_zeros() + (self.weight * self._per_input(shift)).flatten(1).sum(1)
        weight = self.weight * self._per_input(scale)
        return replace(self, weight=weight, bias=bias if bias.any() else None)

    def regrouped(self, groups: int) -> "LinearMap":
        """Returns the same map with fewer groups, each with block-diagonal weights."""
        merged, per_group = self.groups // groups, self.weight.shape[1]
        blocks = self.weight.reshape(groups, merged, -1, per_group, *self.kernel)
        wide = blocks.new_zeros(*blocks.shape[:3], merged, per_group, *self.kernel)
        for index in range(merged):
            wide[:, index, :, index] = blocks[:, index]
        weight = wide.reshape(self.outputs, merged * per_group, *self.kernel)
        return replace(self, weight=weight, groups=groups)

    def as_2d(self) -> "LinearMap":
        """Turns a 1-D convolution into a 2-D one over images of height one."""
        return replace(
            self,
            weight=self.weight.unsqueeze(2),
            stride=(1, *self.stride),
            padding=(0, *self.padding),
            dilation=(1, *self.dilation),
            output_padding=(0, *self.output_padding),
        )

    def emit(self, build: Builder, x: Node | None = None) -> Node:
        x = self.input if x is None else x
        if not self.kernel:
            return build.linear(x, self.weight, self.bias)
        return build(
            aten.convolution.default,
            x,
            swap_channels(self.weight, self.groups) if self.transposed else self.weight,
            self.bias,
            list(self.stride),
            list(self.padding),
            list(self.dilation),
            self.transposed,
            list(self.output_padding),
            self.groups,
        )

    def emit_padded(self, build: Builder, x: Node, margins: Sequence[tuple[int, int]]) -> Node:
        """Emits the layer with this (before, after) on each axis in place of its own padding."""
        padding = tuple(max(0, min(pair)) for pair in margins)
        rest = {
            2 + axis: (before - padding[axis], after - padding[axis])
            for axis, (before, after) in enumerate(margins)
        }
        return replace(self, padding=padding).emit(build, build.pad(x, rest))

    def _per_input(self, values: Tensor) -> Tensor:
        rows = values.reshape(self.groups, -1).repeat_interleave(self.outputs // self.groups, 0)
        return rows.reshape(*rows.shape, *(1,) * len(self.kernel))


def multiply_adds(module: GraphModule) -> int:
    layers = {node: layer for node in module.graph.nodes if (layer := LinearMap.of(node))}
    return sum(elements(node) * layer.weight[0].numel() for node, layer in layers.items())


def multiply_add_shares(precisions: Mapping[Node, str]) -> dict[str, float]:
    """Returns each precision's share of these layers' multiply-adds, largest first."""
    products: Counter[str] = Counter()
    for node, precision in precisions.items():
        if layer := LinearMap.of(node):
            products[precision] += elements(node) * layer.weight[0].numel()
    return {name: round(count / products.total(), 4) for name, count in products.most_common()}


def scattered_zeros(module: GraphModule) -> dict[Origin, float]:
    """Returns the share of each layer's weights that are zero, apart from its zeroed channels."""
    shares = {}
    for node in module.graph.nodes:
        if (layer := LinearMap.of(node)) and (place := origin(node)) and layer.weight.any():
            links = layer.connections
            live = (links.any(2).sum(1) * links.any(1).sum(1)).sum() * layer.taps
            shares[place] = 1 - float(layer.weight.count_nonzero() / live)
    return shares


def per_channel(values: Tensor, dimensions: int, axis: int) -> Tensor:
    """Shapes a vector to broadcast along `axis` of a tensor with that many dimensions."""
    return values.reshape(-1, *(1,) * (dimensions - 1 - axis))


def swap_channels(weight: Tensor, groups: int) -> Tensor:
    return weight.reshape(groups, -1, *weight.shape[1:]).transpose(1, 2).flatten(0, 1)
