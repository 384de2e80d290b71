"""The ways to pick constant indices along one axis, each with its estimated cost."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from deploykit.backends.xnnpack.kernels.kernel_costs import Work
from deploykit.backends.xnnpack.kernels.outside import row_copy
from deploykit.backends.xnnpack.kernels.work import outside_work
from deploykit.graph.builder import Builder
from deploykit.graph.nodes import aten, elements, generic_shape
from deploykit.rules.rulebook.rule import Context

MOST_SLICES = 32  # Each is a node, and lowering takes longer with every one.
# Besides its kernel's time, an op in the delegate costs about this share of entering a partition.
_OP_OVERHEAD = 0.25


@dataclass(frozen=True)
class Way:
    """One way to compute something from a tensor."""

    cost: float
    emit: Callable[[Builder, Node], Node]

    def then(self, other: "Way") -> "Way":
        return Way(self.cost + other.cost, lambda build, x: other.emit(build, self.emit(build, x)))


UNCHANGED = Way(0.0, lambda _, x: x)


def cheapest(ways: Iterator[Way]) -> Way:
    return min(ways, key=lambda way: way.cost)


def op_cost(context: Context, work: Work) -> float:
    return context.cpu.cost(work) + _OP_OVERHEAD * context.cpu.partition_cost


def cost_outside(context: Context, node: Node) -> float:
    return context.cpu.cost(outside_work(node)) + _leaving_cost(context, elements(node))


def slices_cost(context: Context, sizes: Sequence[int], axis: int, count: int) -> float:
    """Estimates taking so many slices, and joining them into a tensor of these sizes."""
    work = Work("copy", (math.prod(sizes) // count, math.prod(sizes[:axis])))
    return op_cost(context, work) * (1 if count == 1 else 2 * count)


def swap(context: Context, sizes: Sequence[int], first: int, second: int) -> Way:
    if first == second:
        return UNCHANGED
    order = swapped(range(len(sizes)), first, second)
    cost = op_cost(context, Work("transpose", (math.prod(sizes), 0)))
    return Way(cost, lambda build, x: build.permute(x, order))


def swapped(values: Sequence[int], first: int, second: int) -> list[int]:
    result = list(values)
    result[first], result[second] = result[second], result[first]
    return result


def resized(sizes: Sequence[int], axis: int, size: int) -> list[int]:
    return [*sizes[:axis], size, *sizes[axis + 1 :]]


def runs(index: Tensor) -> list[range]:
    """Splits a list of indices into runs of neighbours."""
    starts = [0, *(torch.nonzero(index.diff() != 1).flatten() + 1).tolist()]
    pairs = zip(index[starts].tolist(), starts, [*starts[1:], len(index)], strict=True)
    return [range(first, first + stop - start) for first, start, stop in pairs]


def pick(
    context: Context, sizes: Sequence[int], axis: int, index: Tensor, *, may_reshape: bool = True
) -> Way:
    """Returns the cheapest form of `index_select` on a tensor of these sizes."""

    def ways() -> Iterator[Way]:
        yield _in_place(context, sizes, axis, index)
        if not may_reshape:
            return
        # Every copy is quicker in long rows, so the axis can change places with an earlier one.
        for other in range(axis):
            turned = swapped(sizes, other, axis)
            back = swap(context, resized(turned, other, len(index)), other, axis)
            picked = _in_place(context, turned, other, index)
            yield swap(context, sizes, other, axis).then(picked).then(back)
        if len(index) > 1 and (step := int(index.diff().mode().values)) > 1:
            yield _by_phases(context, sizes, axis, index, step)

    return cheapest(ways())


def _in_place(context: Context, sizes: Sequence[int], axis: int, index: Tensor) -> Way:
    parts, result = runs(index), resized(sizes, axis, len(index))
    if parts == [range(sizes[axis])]:
        return UNCHANGED
    count, cost = math.prod(result), slices_cost(context, result, axis, len(parts))
    outside = context.cpu.cost(row_copy(count, math.prod(sizes[axis + 1 :])))
    outside += _leaving_cost(context, count)
    if len(parts) > MOST_SLICES or cost > outside:
        return Way(outside, lambda build, x: build(aten.index_select.default, x, axis, index))

    def emit(build: Builder, x: Node) -> Node:
        return build.cat([build.slice(x, axis, part.start, part.stop) for part in parts], axis)

    return Way(cost, emit)


def _by_phases(context: Context, sizes: Sequence[int], axis: int, index: Tensor, step: int) -> Way:
    """Sorts the axis by the remainder of its indices, so that runs with this step become dense."""
    length = -(-sizes[axis] // step)
    padded = resized(sizes, axis, length * step)

    def emit(build: Builder, x: Node) -> Node:
        x = build.pad(x, {axis: (0, length * step - sizes[axis])})
        whole = generic_shape(x)
        groups = [math.prod(whole[:axis]), length, step, math.prod(whole[axis + 1 :])]
        return build.reshape(build.permute(build.reshape(x, groups), (0, 2, 1, 3)), whole)

    count = math.prod(padded)
    steps = [Work("transpose", (count, 0)), *[Work("copy", (count, 0))] * 2]
    sorting = Way(sum(op_cost(context, work) for work in steps), emit)
    return sorting.then(_in_place(context, padded, axis, index % step * length + index // step))


def _leaving_cost(context: Context, count: int) -> float:
    """Outside the delegate a tensor is fp32, so it is usually converted there and back."""
    return context.cpu.partition_cost + 2 * context.cpu.stream("to_int8", count)
