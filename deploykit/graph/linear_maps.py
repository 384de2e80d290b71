"""Convolutions and Linear layers with constant weights, seen as one kind of thing."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import arguments, aten, constant, elements, is_float_op, rank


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


def per_channel(values: Tensor, dimensions: int, axis: int) -> Tensor:
    """Shapes a vector to broadcast along `axis` of a tensor with that many dimensions."""
    return values.reshape(-1, *(1,) * (dimensions - 1 - axis))


def swap_channels(weight: Tensor, groups: int) -> Tensor:
    return weight.reshape(groups, -1, *weight.shape[1:]).transpose(1, 2).flatten(0, 1)
