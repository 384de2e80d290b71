"""The one form that a model's own quantization has in a normalized graph.

A quantized layer takes its weight from a dequantize op, so rules see no constant and leave it
alone. Activations keep their static quantize and dequantize ops. Dynamic ones are removed, since
they hold no scale, and the backend puts back those that its kernels need.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Registers the quantized_decomposed ops.
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.graph import builder
from deploykit.graph.builder import Builder, tidied
from deploykit.graph.nodes import (
    arguments,
    aten,
    constant,
    constant_inputs,
    dequantizes,
    dynamic_axes,
    first_input,
    generic_shape,
    is_op,
    op_name,
)
from deploykit.graph.normalize import normalize
from deploykit.graph.running import evaluate

_OPS: Any = torch.ops.quantized_decomposed
QUANTIZE, DEQUANTIZE = _OPS.quantize_per_tensor.default, _OPS.dequantize_per_tensor.default
_PER_CHANNEL = _OPS.dequantize_per_channel.default
_PER_GROUP = _OPS.dequantize_per_channel_group.default
LAYERS = (aten.linear.default, aten.convolution.default)


@dataclass(frozen=True)
class QuantizedWeight:
    integers: Tensor  # In int8, whatever their range.
    # These two are [channels along `axis`, groups in each], or [1, 1] for the whole tensor.
    scales: Tensor
    zero_points: Tensor
    axis: int = 0

    @classmethod
    def of(cls, node: object) -> "QuantizedWeight | None":
        if not is_op(node, DEQUANTIZE, _PER_CHANNEL, _PER_GROUP):
            return None
        integers, scales, zero_points = map(constant, node.args[:3])
        if integers is None or scales is None or integers.dtype != torch.int8:
            return None
        scales = scales.float().reshape(len(scales) if scales.dim() else 1, -1)
        zero_points = torch.zeros_like(scales) if zero_points is None else zero_points
        axis = arguments(node).get("axis", 0)
        return cls(integers, scales, zero_points.reshape(scales.shape), axis)

    @classmethod
    def of_blocks(
        cls,
        integers: Tensor | None,
        scales: Tensor | None,
        zero_points: Tensor | None,
        *,
        block: Sequence[int],
    ) -> "QuantizedWeight | None":
        """From torchao's form. Returns None unless the blocks are parts of rows, or the whole."""
        if integers is None or scales is None or integers.dtype != torch.int8:
            return None
        by_row = block[0] == 1 and (integers.dim() == 2 or scales.numel() == len(integers))
        if not (by_row or scales.numel() == 1):
            return None
        scales = scales.detach().float().reshape(len(integers) // block[0], -1)
        zero_points = torch.zeros_like(scales) if zero_points is None else zero_points.float()
        if zero_points.frac().any():
            return None
        return cls(integers.detach(), scales, zero_points.reshape(scales.shape)).per_channel()

    @property
    def groups(self) -> int:
        return self.scales.shape[1]

    @property
    def fits_4_bits(self) -> bool:
        return bool(self.integers.min() >= -8 and self.integers.max() <= 7)

    def dequantized(self) -> Tensor:
        moved = self.integers.movedim(self.axis, 0)
        blocks = moved.reshape(*self.scales.shape, -1).float()
        values = (blocks - self.zero_points[..., None].float()) * self.scales[..., None]
        return values.reshape(moved.shape).movedim(0, self.axis).contiguous()

    def per_channel(self) -> "QuantizedWeight":
        """The same weight, with a scale for the whole tensor repeated for each channel."""
        sizes = (self.integers.shape[self.axis], self.groups)
        return replace(
            self, scales=self.scales.expand(sizes), zero_points=self.zero_points.expand(sizes)
        )

    def emit(self, build: Builder, bits: int = 8) -> Node:
        stored = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, torch.int8)
        scales, zero_points = self.scales, self.zero_points.long()
        if self.groups > 1:
            size = self.integers.shape[1] // self.groups
            grouping = (size, torch.float32)
            return build(_PER_GROUP, self.integers, scales, zero_points, *stored, *grouping)
        return build(
            _PER_CHANNEL, self.integers, scales[:, 0], zero_points[:, 0], self.axis, *stored
        )


def is_quantized(module: GraphModule) -> bool:
    return any(map(dequantizes, module.graph.nodes))


def with_own_quantization(
    module: GraphModule, weights: Mapping[Tensor, QuantizedWeight]
) -> GraphModule:
    """`module` is normalized, and `weights` says which of its float weights stand for integers."""
    if not (weights or is_quantized(module)):
        return module
    by_storage = {(tensor.data_ptr(), tensor.shape): found for tensor, found in weights.items()}
    for node in list(module.graph.nodes):
        if is_op(node, *LAYERS, aten.embedding.default):
            source = arguments(node)["weight"]
            value = constant(source)
            weight = None if value is None else by_storage.get((value.data_ptr(), value.shape))
            if weight and node.target in LAYERS:
                node.replace_input_with(source, weight.emit(Builder(node)))
            elif weight and len(dynamic_axes(node)) <= 1:
                builder.replace(node, _lookup(node, weight.per_channel()))
        elif dequantizes(node):
            _normalize_dequantize(node)
    return normalize(tidied(module))


def _normalize_dequantize(node: Node) -> None:
    source = first_input(node)
    if all(constant(operand) is not None for operand in node.all_input_nodes):
        for user in list(node.users):
            if not (is_op(user, *LAYERS) and user.args[1] is node and QuantizedWeight.of(node)):
                folded = evaluate(node, constant_inputs(node))
                user.replace_input_with(node, Builder(user).constant(folded))
    elif is_op(source, QUANTIZE):
        _round_in_int8(source)
    elif op_name(source).startswith("quantize") and is_chosen_on_each_call(source.args[1]):
        builder.replace(node, first_input(source))


def is_chosen_on_each_call(scale: object) -> bool:
    sources = scale.all_input_nodes if isinstance(scale, Node) else []
    return any(op_name(source).startswith("choose_qparams") for source in sources)


def _round_in_int8(quantize: Node) -> None:
    """Kernels use all of int8, so uint8 is shifted, and a narrower range becomes a clamp."""
    given: Any = quantize.args
    x, scale, zero_point, low, high, dtype = given
    shift = {torch.int8: 0, torch.uint8: 128}.get(dtype)
    if shift is None or not all(is_op(user, DEQUANTIZE) for user in quantize.users):
        return
    if (low, high, shift) == (-128, 127, 0):
        return
    build = Builder(quantize)
    if high - low < 254:
        x = build(aten.hardtanh.default, x, (low - zero_point) * scale, (high - zero_point) * scale)
    qparams = (scale, zero_point - shift, -128, 127, torch.int8)
    quantize.args, quantize.meta["val"] = (x, *qparams), build(QUANTIZE, x, *qparams).meta["val"]
    for user in quantize.users:
        user.args = (quantize, *qparams)


def _lookup(node: Node, table: QuantizedWeight) -> Node:
    """The table stays in integers, and only the rows that are looked up are dequantized."""
    build, indices = Builder(node).in_float, arguments(node)["indices"]

    def rows_of(stored: Tensor) -> Node:
        rows = build(aten.embedding.default, stored, indices)
        rows = build(aten._to_copy.default, rows, dtype=torch.float32)
        return build.reshape(rows, [-1, table.groups, stored.shape[1] // table.groups])

    rows = rows_of(table.integers)
    if table.zero_points.any():
        rows = build.sub(rows, rows_of(table.zero_points.float()))
    return build.reshape(build.mul(rows, rows_of(table.scales)), generic_shape(node))
