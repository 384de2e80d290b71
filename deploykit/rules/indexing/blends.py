"""Results that are fixed weighted sums of a few values along an axis, as in resizing."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from deploykit.backends.xnnpack.kernels.kernel_costs import Work, product_work
from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import per_channel
from deploykit.rules.indexing.picks import (
    MOST_SLICES,
    UNCHANGED,
    Way,
    cheapest,
    op_cost,
    pick,
    resized,
    slices_cost,
    swap,
    swapped,
)
from deploykit.rules.rulebook.rule import Context

_MOST_WEIGHTS = 1 << 16  # The matrices of one axis may add this many values to the file.
_TILE = 16  # The widest product kernel computes so many columns at once.
_NEGLIGIBLE = 1e-7  # A weight below this is rounding noise, and tells no position.


@dataclass(frozen=True)
class Blend:
    """Result i is the sum of weight[tap, i] * x[index[tap, i]] over the taps."""

    index: Tensor
    weight: Tensor

    @classmethod
    def probed(
        cls, function: Callable[[Tensor], Tensor], sizes: Sequence[int], reach: int
    ) -> "Blend":
        """Measures a linear function of which each result reads `reach` neighbours an axis.

        A comb with teeth that far apart hits one of them, and so gives its weight. The same comb
        times the coordinates gives its place. Both the input and the result count as flattened.
        """
        grids = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
        indices, weights = [], []
        for phases in itertools.product(range(reach), repeat=len(sizes)):
            teeth = [grid % reach == phase for grid, phase in zip(grids, phases, strict=True)]
            comb = torch.stack(teeth).all(0).float()
            weight = function(comb).flatten()
            weight = weight.where(weight.abs() > _NEGLIGIBLE, 0)
            index = torch.zeros(len(weight), dtype=torch.int64)
            for grid, size in zip(grids, sizes, strict=True):
                place = (function(comb * grid).flatten() / weight).where(weight != 0, 0)
                index = index * size + place.round().long().clamp(0, size - 1)
            indices.append(index)
            weights.append(weight)
        return cls.of(torch.stack(indices), torch.stack(weights))

    @classmethod
    def of(cls, index: Tensor, weight: Tensor) -> "Blend":
        """Drops the taps that no result needs. Other unused ones read what a used one does."""
        order = weight.abs().argsort(dim=0, descending=True, stable=True)
        taps = max(1, int((weight != 0).sum(0).max()))
        index, weight = index.gather(0, order)[:taps], weight.gather(0, order)[:taps]
        return cls(index.where(weight != 0, index[:1]), weight)

    @property
    def length(self) -> int:
        return self.index.shape[1]

    def along(self, context: Context, sizes: Sequence[int], axis: int) -> Way:
        """Returns the cheapest way to apply it to this axis of a tensor of these sizes."""
        if len(self.index) == 1 and (self.weight == 1).all():
            return pick(context, sizes, axis, self.index[0])

        def ways() -> Iterator[Way]:
            for other in range(len(sizes)):
                turned = swapped(sizes, other, axis)
                there = swap(context, sizes, other, axis)
                back = swap(context, resized(turned, other, self.length), other, axis)
                products = self._products(context, turned) if other == len(sizes) - 1 else ()
                for way in (self._tap_by_tap(context, turned, other), *products):
                    yield there.then(way).then(back)

        return cheapest(ways())

    def _tap_by_tap(self, context: Context, sizes: Sequence[int], axis: int) -> Way:
        picks = [pick(context, sizes, axis, index) for index in self.index]
        count, run = math.prod(resized(sizes, axis, self.length)), math.prod(sizes[axis + 1 :])
        passes = [Work("mul", (count, count // run if run > 1 else 0)), Work("add", (count, 0))]

        def emit(build: Builder, x: Node) -> Node:
            total, *others = (
                build.in_float.mul(way.emit(build, x), per_channel(weight, len(sizes), axis))
                for way, weight in zip(picks, self.weight, strict=True)
            )
            for term in others:
                total = build.in_float.add(total, term)
            return total

        each = sum(op_cost(context, work) for work in passes)
        return Way(sum(way.cost + each for way in picks), emit)

    def _products(self, context: Context, sizes: Sequence[int]) -> Iterator[Way]:
        """The matrix is mostly zeros, so each block of its rows gets only the columns it reads."""
        rows, last = math.prod(sizes[:-1]), len(sizes) - 1
        counts = (2**power for power in range(MOST_SLICES.bit_length()))
        for height in sorted({math.ceil(self.length / count / _TILE) * _TILE for count in counts}):
            parts = zip(self.index.split(height, 1), self.weight.split(height, 1), strict=True)
            blocks = [Blend(*part) for part in parts]
            shapes = [(len(block._window), block.length) for block in blocks]
            if sum(map(math.prod, shapes)) > _MOST_WEIGHTS:
                continue
            cost = sum(op_cost(context, product_work(rows, *each)) for each in shapes)
            if len(blocks) > 1:
                cost += slices_cost(context, resized(sizes, last, self.length), last, len(blocks))

            def emit(build: Builder, x: Node, blocks: list[Blend] = blocks) -> Node:
                return build.in_float.cat([block._product(build, x) for block in blocks], last)

            yield Way(cost, emit)

    @property
    def _window(self) -> range:
        return range(int(self.index.min()), int(self.index.max()) + 1)

    def _product(self, build: Builder, x: Node) -> Node:
        window = self._window
        matrix = torch.zeros(self.length, len(window))
        matrix.scatter_add_(1, self.index.T - window.start, self.weight.T)
        return build.in_float.linear(build.slice(x, -1, window.start, window.stop), matrix)


def along_axes(context: Context, sizes: Sequence[int], blends: dict[int, Blend]) -> Way:
    """Applies a blend to each of some axes, in the order that costs least."""

    def in_order(axes: Sequence[int]) -> Way:
        way, current = UNCHANGED, list(sizes)
        for axis in axes:
            way = way.then(blends[axis].along(context, current, axis))
            current[axis] = blends[axis].length
        return way

    return cheapest(map(in_order, itertools.permutations(blends)))
