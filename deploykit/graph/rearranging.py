"""Finds the one permute that equals a chain of reshapes and permutes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

Factor = tuple[int, int]  # A run of the source's memory: its size and its stride.
Permute = tuple[Sequence[int], Sequence[int]]  # The shape of a permute's input, and its order.


@dataclass(frozen=True)
class Rearrangement:
    """A reshape to `sizes`, and then a permute to `order`. With one axis, no value moves."""

    sizes: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def moves(self) -> bool:
        return len(self.order) > 1

    @property
    def permuted(self) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in self.order)


def combined(shape: Sequence[int], permutes: Iterable[Permute]) -> Rearrangement | None:
    """Combines permutes with any reshapes between them. Returns None if a reshape cuts a run."""
    factors = [(math.prod(shape), 1)]
    for sizes, order in permutes:
        axes = _by_axis(factors, sizes)
        if axes is None:
            return None
        factors = _merged([factor for axis in order for factor in axes[axis]])
    stored = sorted(factors, key=lambda factor: -factor[1])
    return Rearrangement(tuple(size for size, _ in stored), tuple(map(stored.index, factors)))


def _by_axis(factors: list[Factor], sizes: Sequence[int]) -> list[list[Factor]] | None:
    pending, axes = factors[::-1], list[list[Factor]]()
    for wanted in sizes:
        axes.append([])
        while wanted > 1:
            size, stride = pending.pop()
            taken = min(size, wanted)
            if max(size, wanted) % taken:
                return None
            axes[-1].append((taken, stride * size // taken))
            pending += [(size // taken, stride)] if size > taken else []
            wanted //= taken
    return axes


def _merged(factors: list[Factor]) -> list[Factor]:
    merged = factors[:1]
    for (_, outer_stride), (size, stride) in pairwise(factors):
        if outer_stride == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        else:
            merged.append((size, stride))
    return merged
