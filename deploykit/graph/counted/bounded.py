"""Gives every counted size a bound, and every op on such a size a kernel."""

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from deploykit.graph.builder import Builder, Size, copy_module, replace, tidied
from deploykit.graph.counted.classes import merge_classes
from deploykit.graph.counted.limits import CANDIDATES, GUARDS, Limits, require_range
from deploykit.graph.counted.ranking import greedy_suppression, is_suppression, sorted_by_topk
from deploykit.graph.counted.sizes import (
    counted_axes,
    counts,
    largest,
    may_be_empty,
    positions,
    with_shape,
)
from deploykit.graph.nodes import arguments, aten, first_input, is_op, is_tensor, op_name, rank
from deploykit.graph.normalize import simplify

_EXTREMES = (
    aten.max.default,
    aten.max.dim,
    aten.amax.default,
    aten.min.default,
    aten.min.dim,
    aten.amin.default,
)


def bounded(module: GraphModule, limits: Limits) -> GraphModule:
    """Returns a converted copy of a normalized graph, or the graph itself if it counts nothing."""
    if not (symbols := counts(module)):
        return module
    module = copy_module(module)
    merge_classes(module)
    for node in list(module.graph.nodes):
        if is_op(node, aten.index.Tensor, aten.index_put.default):
            _index_by_positions(node)
        elif op_name(node) == "sort" and counted_axes(first_input(node)):
            results = sorted_by_topk(node)
            for user in list(node.users):
                replace(user, results[user.args[1]])
        elif is_op(node, *_EXTREMES) and may_be_empty(first_input(node)):
            _with_neutral_value(node)
        elif is_op(node, aten.empty_permuted.default):  # It comes from empty_like().
            dtype = node.meta["val"].dtype
            replace(node, Builder(node)(aten.full.default, node.args[0], 0, dtype=dtype))
    _keep_own_limits(module)
    _limit_pairs(module, limits.candidates)
    cuts = [node for node in module.graph.nodes if _is_cut(node, symbols)]
    for node in list(filter(is_suppression, module.graph.nodes)):
        replace(node, greedy_suppression(node, limits))
    for node in cuts:
        replace(node, _cut_by_positions(node))
    simplify(module.graph)
    return tidied(module)


def _index_by_positions(node: Node) -> None:
    """With a mask, the kernels search it again for every element that they read or write."""
    given = arguments(node)
    masks = [it for it in given["indices"] if is_tensor(it) and it.meta["val"].dtype == torch.bool]
    rows = given.get("values", node)
    if len(masks) != 1 or not counted_axes(rows):
        return
    known = {size for source in (given["self"],) for size in map(str, source.meta["val"].shape)}
    sizes = [rows.meta["val"].shape[axis] for axis in counted_axes(rows)]
    count = next((size for size in sizes if str(size) not in known), sizes[0])
    build, indices = Builder(node), list[Any]()
    for index in given["indices"]:
        indices += positions(build, index, count) if index in masks else [index]
    replace(node, with_shape(build.again(node, {}, indices=indices), node.meta["val"].shape))


def _is_cut(node: Node, symbols: Collection[Any]) -> bool:
    if not is_op(node, aten.slice.Tensor):
        return False
    size = node.meta["val"].shape[arguments(node)["dim"]]
    return any(symbol in symbols for symbol in free_unbacked_symbols(size))


def _cut_by_positions(node: Node) -> Node:
    """Lowering cannot slice where it does not know whether the slice ends before the tensor."""
    build, given = Builder(node), arguments(node)
    length = build.sizes(given["self"])[given["dim"]]

    def clipped(bound: Size) -> Node:
        if isinstance(bound, int) and bound < 0:
            return build(torch.sym_max, build(operator.add, length, bound), 0)
        if isinstance(bound, Node) and not statically_known_true(bound.meta["val"] >= 0):
            sign = build(torch.sym_max, build(torch.sym_min, bound, 0), -1)
            wrapped = build(operator.sub, bound, build(operator.mul, sign, length))
            return build(torch.sym_max, build(torch.sym_min, wrapped, length), 0)
        return build(torch.sym_min, bound, length)

    start = clipped(given["start"]) if given["start"] else 0
    is_open = given["end"] is None or (isinstance(given["end"], int) and given["end"] >= 2**31)
    end = length if is_open else clipped(given["end"])
    end = build(torch.sym_max, start, end) if start and not is_open else end
    rows = build(aten.arange.start_step, start, end, given["step"])
    cut = build(aten.index_select.default, given["self"], given["dim"], rows)
    return with_shape(cut, node.meta["val"].shape)


def _with_neutral_value(node: Node) -> None:
    """The largest of no values is an error, which the model avoids by a shortcut."""
    build, x, axes = Builder(node), first_input(node), arguments(node).get("dim")
    reduced = [axes] if isinstance(axes, int) else axes or range(rank(x))
    if (dtype := x.meta["val"].dtype) == torch.bool:
        return
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    neutral = info.min if "max" in op_name(node) else info.max
    for axis in sorted({it % rank(x) for it in reduced}.intersection(counted_axes(x))):
        sizes = build.sizes(x)
        sizes[axis] = 1
        x = build.cat([x, build(aten.full.default, sizes, neutral, dtype=dtype)], axis)
    node.update_arg(0, x)


def _keep_own_limits(module: GraphModule) -> None:
    """Asserts again each limit that the model sets itself, such as by torch._check()."""
    for node in module.graph.find_nodes(op="call_function", target=aten.nonzero.default):
        most = largest(node.meta["val"].shape[0])
        if most < math.prod(map(largest, first_input(node).meta["val"].shape)) < math.inf:
            _require_at_most(node, 0, int(most)).meta[GUARDS] = int(most)


def _limit_pairs(module: GraphModule, candidates: int) -> None:
    """Limits the rows that are compared in pairs, as memory is planned for the most of them."""
    found, symbols = counts(module), dict[Any, None]()
    for node in module.graph.nodes:
        for axis in axes if len(axes := counted_axes(node)) > 1 else ():
            if largest(size := node.meta["val"].shape[axis]) > candidates:
                symbols |= dict.fromkeys(it for it in found if it in size.node.expr.free_symbols)
    for node, axis in dict.fromkeys(map(found.__getitem__, symbols)):
        _require_at_most(node, axis, candidates).meta[GUARDS] = CANDIDATES


def _require_at_most(node: Node, axis: int, most: int) -> Node:
    build = Builder(node.next)
    return require_range(build, build(aten.sym_size.int, node, axis), 0, most)
