"""Sorting and greedy non-maximum suppression, in ops that ExecuTorch has kernels for."""

import operator

import numpy as np
import torch
from torch.fx import Node

from deploykit.graph.builder import Builder, Size
from deploykit.graph.counted.limits import CANDIDATES, GUARDS, ROUNDS, Limits, require_range
from deploykit.graph.counted.sizes import positions, with_shape
from deploykit.graph.nodes import arguments, aten, is_op, rank

# The delegate takes no tensor that may be empty, and torch takes a size of 1 for a broadcast.
_FILLERS = 2
_SMALLEST_UNION = float(np.finfo(np.float32).tiny)  # Two empty boxes do not overlap.


def is_suppression(node: Node) -> bool:
    return getattr(getattr(node.target, "_schema", None), "name", "") == "torchvision::nms"


def stable_order(build: Builder, x: Node, count: Size, axis: int, *, descending: bool) -> Node:
    """The indices of the first `count` values in order. Equal values keep theirs, as in torch."""
    ranked = build(aten.topk.default, x, count, axis, descending)
    values, indices = (build(operator.getitem, ranked, part) for part in (0, 1))
    steps = build(aten.arange.start_step, 0, count)
    before = build(aten.clamp.default, build(aten.sub.Tensor, steps, 1), 0)
    is_new = build(aten.ne.Tensor, values, build(aten.index_select.default, values, axis, before))
    runs = build(aten.cumsum.default, is_new, axis)
    keys = build(aten.add.Tensor, build(aten.mul.Tensor, runs, 2**31), indices)
    in_order = build(operator.getitem, build(aten.topk.default, keys, count, axis, False), 1)
    return build(aten.gather.default, indices, axis, in_order)


def sorted_by_topk(node: Node) -> tuple[Node, Node]:
    """Returns the values and the indices of a sort."""
    build, given = Builder(node), arguments(node)
    x = given["self"]
    axis = given["dim"] % rank(x)
    order = stable_order(build, x, build.sizes(x)[axis], axis, descending=given["descending"])
    return build(aten.gather.default, x, axis, order), order


def greedy_suppression(node: Node, limits: Limits) -> Node:
    """The indices that torchvision's nms() returns. A call fails rather than give others.

    A box is kept if no better box that is kept overlaps it. Applying that to all boxes at once
    settles one more link of each chain of overlaps, and a round that changes nothing shows that
    all are settled. Worse boxes never affect better ones, so the best candidates alone give the
    beginning of the result.
    """
    build = Builder(node, fp32_only=True)
    boxes, scores, threshold = node.args
    assert isinstance(boxes, Node)
    assert isinstance(scores, Node)
    total = build(aten.scalar_tensor.default, build.sizes(scores)[0], dtype=torch.int64)
    count = _size(build, total, limits.candidates + _FILLERS)
    scores = build.cat([_fp32(build, scores), build.constant(torch.full([_FILLERS], -np.inf))], 0)
    boxes = build.cat([_fp32(build, boxes), build.constant(torch.zeros(_FILLERS, 4))], 0)
    order = stable_order(build, scores, count, 0, descending=True)
    beats = _beats(build, build(aten.index_select.default, boxes, 0, order), count, threshold)  # type: ignore[arg-type]
    kept = earlier = everything = build(aten.full.default, [1, 1, count], 1.0)
    for _ in range(limits.rounds):
        beaten = build(aten.bmm.default, kept, beats)
        earlier, kept = kept, build(aten.relu.default, build.sub(everything, beaten))
    is_unsettled = build(aten.any.default, build(aten.ne.Tensor, kept, earlier))
    order = _guarded(build, order, is_unsettled, ROUNDS)
    is_kept = build(aten.ne.Scalar, build(aten.reshape.default, kept, [-1]), 0)
    is_kept = build(aten.logical_and.default, is_kept, build(aten.lt.Tensor, order, total))
    is_short = build(aten.gt.Scalar, total, limits.candidates)
    if (wanted := _most_wanted(node)) is not None:
        found = build(aten.sum.dim_IntList, is_kept, [0])
        is_short = build(aten.logical_and.default, is_short, build(aten.lt.Scalar, found, wanted))
    order = _guarded(build, order, is_short, CANDIDATES)
    (rows,) = positions(build, is_kept, node.meta["val"].shape[0])
    return with_shape(build(aten.index_select.default, order, 0, rows), node.meta["val"].shape)


def _size(build: Builder, total: Node, most: int) -> Node:
    """How many rows are compared: the candidates and the fillers, up to `most`."""
    rows = build(aten.clamp.default, build(aten.add.Tensor, total, _FILLERS), None, most)
    size = build(aten._local_scalar_dense.default, rows)
    torch._check(size.meta["val"] >= _FILLERS)
    require_range(build, size, _FILLERS, most)
    return size


def _beats(build: Builder, boxes: Node, count: Node, threshold: float) -> Node:
    """A matrix with 1 where the row's box comes before the column's and overlaps it too much."""

    def pairs(values: Node) -> tuple[Node, Node]:
        return build.view(values, [1, -1, 1]), build.view(values, [1, 1, -1])

    def shared(low: Node, high: Node) -> Node:
        ends = build(aten.minimum.default, *pairs(high)), build(aten.maximum.default, *pairs(low))
        return build(aten.relu.default, build.sub(*ends))

    left, top, right, bottom = (build(aten.select.int, boxes, 1, side) for side in range(4))
    places = build(aten.arange.start_step, 0, count, dtype=torch.float32)
    areas = build.mul(build.sub(right, left), build.sub(bottom, top))
    both = build.mul(shared(left, right), shared(top, bottom))
    union = build(aten.clamp.default, build.sub(build.add(*pairs(areas)), both), _SMALLEST_UNION)
    excess = build.sub(build(aten.div.Tensor, both, union), _rounded_down(threshold))
    excess = build(aten.minimum.default, excess, build.sub(*pairs(places)[::-1]))
    return build(aten.ceil.default, build(aten.clamp.default, excess, 0.0, 1.0))


def _guarded(build: Builder, values: Node, fails: Node, limit: str) -> Node:
    """The same values, by an index that is out of range if the call must fail."""
    index = build.view(build(aten._to_copy.default, fails, dtype=torch.int64), [1])
    guard = build(aten.index_select.default, build.view(values, [1, -1]), 0, index)
    guard.meta[GUARDS] = limit
    return build.view(guard, [-1])


def _most_wanted(node: Node) -> int | None:
    """How many boxes the model goes on with, if it only reads `keep[:most]`."""
    readers = [user for user in node.users if user.users]
    ends = [arguments(it)["end"] if is_op(it, aten.slice.Tensor) else None for it in readers]
    if not all(isinstance(end, int) and end >= 0 for end in ends):
        return None
    from_start = all(arguments(user)["start"] in (None, 0) for user in readers)
    return max(ends, default=None) if from_start else None  # type: ignore[type-var]


def _rounded_down(threshold: float) -> float:
    """torchvision compares an fp32 overlap with a double, as with the fp32 number below that."""
    near = np.float32(threshold)
    return float(near if float(near) <= threshold else np.nextafter(near, np.float32(-np.inf)))


def _fp32(build: Builder, x: Node) -> Node:
    is_fp32 = x.meta["val"].dtype == torch.float32
    return x if is_fp32 else build(aten._to_copy.default, x, dtype=torch.float32)
