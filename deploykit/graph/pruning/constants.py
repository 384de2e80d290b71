"""Finds the values that do not depend on the inputs, and folds them into the layers that read them.

The graph is run with NaN in place of every value that is unknown. Along a dynamic axis, a value is
known only if it is the same at every position and for every size.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Graph, Node

from deploykit.graph.linear_maps import LinearMap, per_channel
from deploykit.graph.nodes import (
    arguments,
    aten,
    constant,
    dynamic_axes,
    first_input,
    is_float,
    is_op,
    op_name,
    rank,
    shape,
)
from deploykit.graph.pruning.ties import (
    EDGE_PADS,
    PRODUCTS,
    WINDOWS,
    is_pointwise,
    passed_axes,
    slice_of,
)
from deploykit.graph.running import evaluate

# These turn a uniform tensor of any size into one of the same value.
_KEEP_UNIFORM = (*{*WINDOWS} - {"avg_pool2d"}, *EDGE_PADS, "mean", "permute", "select", "slice")
# At their edges these give other values, so along a dynamic axis they keep only zeros.
_KEEP_ZEROS = ("avg_pool2d", "cat", "constant_pad_nd", "softmax")
_ROUNDING = 1e-6  # Values that fp32 has computed in two ways differ by up to this share.


def known_values(graph: Graph) -> dict[Node, Tensor]:
    """Returns each tensor of which some values are known, at the sizes of the example."""
    known: dict[Node, Tensor] = {}
    for node in graph.nodes:
        if node.op == "call_function" and is_float(node) and _has_an_example(node):
            value = _result(node, known)
            if value is not None and (value := _for_all_sizes(node, value)).isfinite().any():
                known[node] = value.nan_to_num(math.nan, math.nan, math.nan)
    return known


def _has_an_example(node: Node) -> bool:
    """A size that depends on the data has no value to run the op with."""
    sizes = node.meta["val"].shape
    return all(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes)


def multiplies_by_a_mask(node: Node) -> bool:
    """Whether a constant turns some channels or heads off."""
    factor = constant(node.args[1]) if is_op(node, aten.mul.Tensor) else None
    is_vector = factor is not None and factor.squeeze().dim() <= 1
    return factor is not None and is_vector and not factor.all()


def _result(node: Node, known: dict[Node, Tensor]) -> Tensor | None:
    if layer := LinearMap.of(node):
        return _of_layer(node, layer, known.get(layer.input))
    if (part := slice_of(node)) and part.source in known:
        return known[part.source][(slice(None),) * part.axis + (part.as_slice,)]
    if not (any(source in known for source in node.all_input_nodes) or multiplies_by_a_mask(node)):
        return None
    name, source = op_name(node), first_input(node)
    if name == "reshape":
        return known[source].reshape(shape(node))
    if name in PRODUCTS:
        return _of_product(node, known)
    if not all(map(is_float, node.all_input_nodes)):
        return None
    values = {each: _value(each, known) for each in node.all_input_nodes}
    if is_pointwise(node):
        return _of_pointwise(node, values)
    if name not in (*_KEEP_UNIFORM, *_KEEP_ZEROS):
        return None
    varies = {*dynamic_axes(node), *dynamic_axes(source)} - {*passed_axes(node)}
    if name in _KEEP_ZEROS and varies:
        return _only_zeros(evaluate(node, {each: _only_zeros(it) for each, it in values.items()}))
    return evaluate(node, values)


def _value(node: Node, known: dict[Node, Tensor]) -> Tensor:
    value = known.get(node, constant(node))
    return torch.tensor(math.nan).expand(shape(node)) if value is None else value


def _only_zeros(value: Tensor) -> Tensor:
    return value.where(value == 0, math.nan)


def _for_all_sizes(node: Node, value: Tensor) -> Tensor:
    for axis in dynamic_axes(node):
        value = value.where((value == value.narrow(axis, 0, 1)).all(axis, keepdim=True), math.nan)
    return value


def _of_pointwise(node: Node, values: dict[Node, Tensor]) -> Tensor:
    result = evaluate(node, values)
    for value in values.values() if op_name(node) != "prelu" else ():
        result = result.masked_fill(value.isnan(), math.nan)
    for value in values.values() if op_name(node) == "mul" else ():
        result = result.masked_fill(value == 0, 0.0)
    return result


def _of_product(node: Node, known: dict[Node, Tensor]) -> Tensor | None:
    """A column of equal values is zero in any weighted sum, and stays if the weights add to one."""
    given, is_attention = arguments(node), op_name(node) == "scaled_dot_product_attention"
    left, right = first_input(node), node.args[2 if is_attention else 1]
    assert isinstance(right, Node)
    if min(rank(left), rank(right)) < 2 or shape(right)[:-2] != shape(node)[:-2]:
        return None
    values = _value(right, known)
    column = values[..., :1, :].where((values == values[..., :1, :]).all(-2, True), math.nan)
    if is_attention:
        adds_to_one = given["attn_mask"] is None and not given["dropout_p"]
    else:
        is_softmax = op_name(left) == "softmax"
        adds_to_one = is_softmax and arguments(left)["dim"] % rank(left) == rank(left) - 1
    result = (column if adds_to_one else _only_zeros(column)).expand(shape(node))
    return (
        result if is_attention else result.masked_fill((_value(left, known) == 0).all(-1, True), 0)
    )


def _of_layer(node: Node, layer: LinearMap, x: Tensor | None) -> Tensor | None:
    if x is None and not layer.has_zeroed_channels:
        return None
    x = _value(layer.input, {}) if x is None else x
    if layer.reads_zeros and set(dynamic_axes(layer.input)) - {0}:
        x = _only_zeros(x)
    unknown = _by_channel(x, layer).isnan().any(1).reshape(layer.groups, 1, -1)
    varying = (layer.connections & unknown).any(2).flatten()
    if varying.all():
        return None
    values = {source: constant(source) for source in node.all_input_nodes}
    result = evaluate(node, values | {layer.input: x.nan_to_num(0.0)})
    return result.masked_fill(per_channel(varying, rank(node), layer.channel_axis), math.nan)


def _by_channel(x: Tensor, layer: LinearMap) -> Tensor:
    return x.movedim(layer.channel_axis, 0).reshape(layer.inputs, -1)


def with_constants_folded(layer: LinearMap, x: Tensor) -> LinearMap:
    """Returns a layer that gives the same result, and reads few of the known channels of `x`.

    The bias takes over what is uniform, unless the layer reads padding. A few channels then stay,
    as carriers: each other known channel is a weighted sum of them, so they take over its weights.
    """
    if layer.weight.shape[1] == 1:
        return layer
    weights = layer.weight.double().reshape(*layer.connections.shape, -1).clone()
    biases = layer.bias_or_zeros().double().reshape(layer.groups, -1).clone()
    groups = _by_channel(x, layer).reshape(layer.groups, layer.weight.shape[1], -1)
    for weight, bias, maps in zip(weights, biases, groups, strict=True):
        read = (~maps.isnan().any(1) & weight.any(2).any(0)).nonzero().flatten()
        if not len(read):
            continue
        values, taps = maps[read].double(), weight[:, read]
        means = values.mean(1) * (not layer.reads_zeros)
        reach = taps.square().sum((0, 2)).sqrt()
        tolerances = _ROUNDING * (values.norm(dim=1) * reach).max() / reach
        carriers, shares = _spanning(values - means[:, None], tolerances)
        weight[:, read] = 0
        weight[:, read[carriers]] = torch.einsum("kc,oct->okt", shares, taps)
        bias += taps.sum(2) @ (means - means[carriers] @ shares)
    folded = weights.float().reshape(layer.weight.shape)
    return replace(layer, weight=folded, bias=biases.float().flatten() if biases.any() else None)


def _spanning(rows: Tensor, tolerances: Tensor) -> tuple[list[int], Tensor]:
    """Chooses rows of which all are weighted sums, and returns those weights too.

    The row that is furthest from those chosen comes next, which keeps the weights small.
    """
    columns = rest = torch.linalg.qr(rows.T, mode="r").R
    chosen: list[int] = []
    while (missing := (lengths := rest.norm(dim=0)) * (lengths > tolerances)).any():
        chosen.append(int(missing.argmax()))
        direction = rest[:, chosen[-1]] / lengths[chosen[-1]]
        rest = rest - torch.outer(direction, direction @ rest)
    return chosen, torch.linalg.pinv(columns[:, chosen], rtol=0) @ columns
