"""Gives a Linear integer weights, and has its input quantized on each call."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from deploykit.graph.builder import Builder, erase_if_unused, replace
from deploykit.graph.nodes import constant, first_input, is_op
from deploykit.graph.quantized import QuantizedWeight

_OPS: Any = torch.ops.quantized_decomposed
_INT8_RANGE = (-128, 127)
_BITS = "deploykit_weight_bits"
_COLUMNS = 16  # The kernels compute this many outputs at once.


def quantize_in_pieces(layer: Node, weight: QuantizedWeight, count: int) -> Node:
    """Gives each of `count` layers a share of the outputs, and returns their concatenation."""
    build, (x, floats, *bias) = Builder(layer), layer.args
    assert isinstance(x, Node)
    size, pieces = math.ceil(len(weight.integers) / count / _COLUMNS) * _COLUMNS, []
    for rows in (slice(start, start + size) for start in range(0, len(weight.integers), size)):
        own = [value[rows] for value in map(constant, (floats, *bias)) if value is not None]
        pieces.append(build.linear(x, *own))
        parts = (weight.integers[rows], weight.scales[rows], weight.zero_points[rows])
        quantize_on_each_call(pieces[-1], QuantizedWeight(*parts), 8)
    joined = build.cat(pieces, -1)
    joined.meta = layer.meta
    replace(layer, joined)
    return joined


def quantize_on_each_call(layer: Node, weight: QuantizedWeight, bits: int) -> None:
    """Layers with the same input and kernel share one conversion. Call it in the graph's order."""
    build, x, replaced = Builder(layer), first_input(layer), layer.all_input_nodes[1]
    conversions = (user for user in x.users if is_op(user, _OPS.quantize_per_tensor.tensor))
    integers = next((each for each in conversions if each.meta.get(_BITS) == bits), None)
    if integers is None:
        chosen = build(_OPS.choose_qparams.tensor, x, *_INT8_RANGE, 2.0**-23, torch.int8)
        qparams = [build(operator.getitem, chosen, index) for index in (0, 1)]
        integers = build(_OPS.quantize_per_tensor.tensor, x, *qparams, *_INT8_RANGE, torch.int8)
        integers.meta[_BITS] = bits
    layer.update_arg(0, build(_OPS.dequantize_per_tensor.tensor, integers, *integers.args[1:]))
    layer.update_arg(1, weight.per_channel().emit(build, bits))
    erase_if_unused(replaced)
