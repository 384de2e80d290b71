"""Turns a Python loop that collects each class's best boxes into one topk for all classes.

As written, each class has a size of its own, and lowering 90 of those takes many minutes.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from deploykit.graph.builder import Builder, replace
from deploykit.graph.counted.sizes import counted_axes, largest, positions, with_shape
from deploykit.graph.nodes import arguments, aten, first_input, is_op, is_static, rank, shape


class _Shared(NamedTuple):
    """Each class takes the best `most` of its scores in `table` that pass `test`."""

    table: Node
    axis: int
    test: Any
    threshold: float
    most: int


class _Class(NamedTuple):
    shared: _Shared
    label: int
    mask: Node
    ranking: Node


def merge_classes(module: GraphModule) -> None:
    rankings = module.graph.find_nodes(op="call_function", target=aten.topk.default)
    by_size = {_rows(it.meta["val"][0]): own for it in rankings if (own := _class_of(it))}
    merged: dict[tuple[_Class, ...], tuple[Node, Node, Node]] = {}
    for node in module.graph.find_nodes(op="call_function", target=aten.cat.default):
        parts = arguments(node)["tensors"]
        classes = tuple(filter(None, (by_size.get(_rows(part.meta["val"])) for part in parts)))
        is_uniform = len(classes) == len(parts) and len({it.shared for it in classes}) == 1
        if not (is_uniform and counted_axes(node) == [0]):
            continue
        contents = list(map(_content, parts, classes))
        if None in contents or not _are_alike(contents):
            continue
        build = Builder(node)
        if classes not in merged:
            merged[classes] = _ranked(build, classes, node.meta["val"].shape[0])
        scores, boxes, rows = merged[classes]
        if isinstance(source := contents[0], Node):
            rows = build(aten.index.Tensor, boxes, [rows])
        elif source == "scores":
            source = scores
        else:
            numbers = torch.tensor(contents, dtype=node.meta["val"].dtype)
            source = build.constant(numbers.repeat_interleave(classes[0].shared.most))
        replace(node, build(aten.index.Tensor, source, [rows]))


def _class_of(ranking: Node) -> _Class | None:
    """Recognizes `scores[scores > threshold].topk(min(most, count))` on a column of a table."""
    given = arguments(ranking)
    if not (given["largest"] and given["sorted"] and (masked := _masked(given["self"]))):
        return None
    scores, mask = masked
    if not (is_op(scores, aten.select.int) and is_op(mask, aten.gt.Scalar, aten.ge.Scalar)):
        return None
    table, axis, label = arguments(scores).values()
    tested, threshold = first_input(mask), mask.args[1]
    is_own_mask = (tested.target, tested.args) == (scores.target, scores.args)
    if not (
        is_own_mask and rank(table) == 2 and is_static(table) and isinstance(threshold, int | float)
    ):
        return None
    size, count = ranking.meta["val"][0].shape[0], given["self"].meta["val"].shape[0]
    most = int(min(largest(size), shape(scores)[0]))
    if str(size) not in (str(count), str(torch.sym_min(most, count))):
        return None
    shared = _Shared(table, axis % 2, mask.target, threshold, most)
    return _Class(shared, label % shape(table)[axis], mask, ranking)


def _content(part: Node, own: _Class) -> Any:
    """What a class adds to a result: its scores, a number, or the rows of the node returned."""
    if is_op(part, operator.getitem) and part.args == (own.ranking, 0):
        return "scores"
    if is_op(part, aten.full.default, aten.full_like.default) and rank(part) == 1:
        return part.args[1] if isinstance(part.args[1], int | float) else None
    if not (is_op(part, aten.index.Tensor) and (masked := _masked(first_input(part)))):
        return None
    order = [getattr(index, "args", None) for index in arguments(part)["indices"]]
    is_ranked = order == [(own.ranking, 1)] and masked[1] is own.mask
    return masked[0] if is_ranked and is_static(masked[0]) else None


def _are_alike(contents: Sequence[Any]) -> bool:
    return len(set(contents)) == 1 or all(isinstance(it, int | float) for it in contents)


def _ranked(build: Builder, classes: Sequence[_Class], count: Any) -> tuple[Node, Node, Node]:
    """The best scores of all classes, the index of each one's box, and which of them pass."""
    table, axis, test, threshold, most = classes[0].shared
    labels = torch.tensor([each.label for each in classes])
    by_class = build(aten.index_select.default, build.permute(table, (axis, 1 - axis)), 0, labels)
    ranking = build.named_after(classes[0].ranking)(aten.topk.default, by_class, most)
    scores, boxes = (build.view(build(operator.getitem, ranking, part), [-1]) for part in (0, 1))
    (rows,) = positions(build, build(test, scores, threshold), count)
    return scores, boxes, with_shape(rows, [count])


def _masked(node: Node) -> tuple[Node, Node] | None:
    """Returns the two parts of `x[mask]`."""
    indices: Any = arguments(node)["indices"] if is_op(node, aten.index.Tensor) else ()
    is_mask = len(indices) == 1 and indices[0].meta["val"].dtype == torch.bool
    return (first_input(node), indices[0]) if is_mask else None


def _rows(value: torch.Tensor) -> str:
    return str(value.shape[:1])
