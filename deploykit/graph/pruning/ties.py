"""Says which axes of an op's operands and result must keep the same entries."""

import operator
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.fx import Node

from deploykit.graph.nodes import (
    arguments,
    aten,
    dynamic_axes,
    first_input,
    generic_shape,
    is_op,
    is_tensor,
    op_name,
    rank,
    shape,
    tensor_inputs,
)
from deploykit.graph.relayout import is_elementwise, pad_margins
from deploykit.graph.slicing import Slice

Axis = tuple[Node, int]
PRODUCTS = ("bmm", "matmul", "scaled_dot_product_attention")
# Each of these works on the last two axes, and treats all slices of the others alike.
WINDOWS = (
    "adaptive_avg_pool2d", "avg_pool2d", "max_pool2d", "upsample_bilinear2d", "upsample_nearest2d"
)  # fmt: skip
EDGE_PADS = ("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d")
_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default, aten.any.dim)


@dataclass(frozen=True)
class Tie:
    """The entries of `part` are those of `whole` from `start` on. Several axes count flattened."""

    whole: tuple[Axis, ...]
    part: tuple[Axis, ...]
    start: int = 0


def ties_of(node: Node) -> list[Tie]:
    """An axis that is in none of these ties cannot lose an entry, as far as this op goes."""
    if node.op != "call_function" or not is_tensor(node) or not node.all_input_nodes:
        return []
    if is_op(node, aten.reshape.default):
        return _through_reshape(first_input(node), node)
    if part := slice_of(node):
        ties = [_same((part.source, axis), (node, axis)) for axis in _others(node, part.axis)]
        window = Tie(((part.source, part.axis),), ((node, part.axis),), part.indices.start)
        return [*ties, window] if part.indices.step == 1 else ties
    if (kept := _input_axes(node)) is not None:
        source = first_input(node)
        return [_same((source, old), (node, new)) for new, old in enumerate(kept) if old >= 0]
    ties = [tie for axis in passed_axes(node) for tie in _broadcast(node, axis)]
    if is_op(node, aten.cat.default) and (axis := arguments(node)["dim"]) not in dynamic_axes(node):
        parts = arguments(node)["tensors"]
        starts = accumulate((shape(each)[axis] for each in parts), initial=0)
        ties += [
            Tie(((node, axis),), ((it, axis),), at) for it, at in zip(parts, starts, strict=False)
        ]
    if is_op(node, aten.prelu.default) and shape(weight := arguments(node)["weight"]) > (1,):
        ties.append(_same((weight, 0), (node, 1)))
    return ties


def slice_of(node: Node) -> Slice | None:
    """Also sees one part of a split as a slice."""
    if not (is_op(node, operator.getitem) and is_op(node.args[0], aten.split_with_sizes.default)):
        return Slice.of(node)
    given, position = arguments(first_input(node)), node.args[1]
    axis, sizes = given["dim"] % rank(node), given["split_sizes"]
    if not all(isinstance(size, int) and size for size in sizes):
        return None
    start = sum(sizes[:position])
    return Slice(given["self"], axis, range(start, start + sizes[position]))


def is_pointwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or is_elementwise(node) or op_name(node) in ("to", "prelu")


def passed_axes(node: Node) -> list[int]:
    """The axes along which the op neither moves nor combines values."""
    name, axes = op_name(node), list(range(rank(node)))
    if is_pointwise(node) or name == "expand":
        return axes
    if name in (*WINDOWS, *PRODUCTS):
        return axes[:-2] if all(rank(each) > 1 for each in tensor_inputs(node)) else []
    if name in (*EDGE_PADS, "constant_pad_nd"):
        return [axis for axis in axes if pad_margins(node).get(axis, (0, 0)) == (0, 0)]
    if name in ("softmax", "log_softmax", "cat", "slice"):
        return _others(node, arguments(node)["dim"])
    return axes[: -len(arguments(node)["normalized_shape"])] if name == "layer_norm" else []


def _others(node: Node, axis: int) -> list[int]:
    return [other for other in range(rank(node)) if other != axis % rank(node)]


def _same(one: Axis, other: Axis) -> Tie:
    return Tie((one,), (other,))


def _broadcast(node: Node, axis: int) -> list[Tie]:
    """The result's own tie lets it shrink also where every operand is broadcast."""
    operands = [first_input(node)] if op_name(node) == "prelu" else tensor_inputs(node)
    aligned = [(each, axis + rank(each) - rank(node)) for each in (node, *operands)]
    spanning = [(each, at) for each, at in aligned if at >= 0 and shape(each)[at] != 1]
    if any(shape(each)[at] != shape(node)[axis] for each, at in spanning):
        return []  # In grouped-query attention, keys have fewer heads than queries.
    return [_same((node, axis), each) for each in spanning]


def _input_axes(node: Node) -> list[int] | None:
    """For an op that reorders or drops axes, each axis that the result had in the input, or -1."""
    if is_op(node, aten.permute.default):
        return list(arguments(node)["dims"])
    if not is_op(node, aten.select.int, *_REDUCTIONS):
        return None
    given, axes = arguments(node), range(rank(first_input(node)))
    named = [given["dim"]] if isinstance(given["dim"], int) else given["dim"] or axes
    gone = {axis % max(1, len(axes)) for axis in named}
    return [-1 if it in gone else it for it in axes if it not in gone or given.get("keepdim")]


def _through_reshape(source: Node, node: Node) -> list[Tie]:
    """Ties each run of axes to the run that holds the same entries, unless a size is dynamic."""
    ends = [list(accumulate(generic_shape(it), operator.mul)) for it in (source, node)]
    cuts = sorted({*ends[0]} & {*ends[1]})
    runs: list[tuple[list[Axis], list[Axis]]] = [([], []) for _ in range(len(cuts) + 1)]
    for side, tensor in enumerate((source, node)):
        for axis, end in enumerate(ends[side]):
            runs[bisect_left(cuts, end)][side].append((tensor, axis))
    return [
        Tie(tuple(before), tuple(after))
        for before, after in runs[:-1]
        if before and after
        if not any(axis in dynamic_axes(tensor) for tensor, axis in (*before, *after))
    ]
