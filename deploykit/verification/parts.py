"""Finds the small parts of outputs that mix scales, such as a score beside pixel coordinates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.support.accuracy import signal_and_noise
from deploykit.support.tensors import Array

_LONGEST_AXIS = 128  # A head has few columns. Along a long axis, a gap means outlier channels.
# One value can be small by chance, so with little evidence the gap has to be wider.
_GAP, _GAP_WITH_FEW_VALUES, _ENOUGH_VALUES = 10, 100, 4


@dataclass(frozen=True)
class Part:
    output: int
    axis: int
    positions: tuple[int, ...]

    @property
    def index(self) -> tuple[slice | list[int], ...]:
        return (*(slice(None),) * self.axis, list(self.positions))

    def __str__(self) -> str:
        first, last = self.positions[0], self.positions[-1]
        is_run = 1 < len(self.positions) == last - first + 1
        where = (
            f"{first}:{last + 1}"
            if is_run
            else str(list(self.positions))
            if first < last
            else str(first)
        )
        return f"[{', '.join([*':' * self.axis, where])}]"


def small_parts(output: int, references: Sequence[Array]) -> Iterator[Part]:
    """`references` are one output in several different calls, whose evidence is pooled."""
    if references[0].dtype.kind != "f" or not all(array.size for array in references):
        return
    for axis, length in enumerate(references[0].shape):
        if not 1 < length <= _LONGEST_AXIS or any(
            array.shape[axis] != length for array in references
        ):
            continue
        energies = [np.moveaxis(signal_and_noise(array, array)[0], axis, 0) for array in references]
        pooled = np.concatenate([energy.reshape(length, -1) for energy in energies], 1)
        gap = _GAP if pooled.shape[1] >= _ENOUGH_VALUES else _GAP_WITH_FEW_VALUES
        # A channel that is mostly zero is dead rather than small.
        alive = np.flatnonzero((pooled > 0).mean(1) > 0.5)
        levels = np.sqrt(pooled[alive].mean(1))
        order = np.argsort(levels)
        steps = np.flatnonzero(levels[order][1:] > gap * levels[order][:-1]) + 1
        for group in np.split(alive[order], steps)[:-1]:
            yield Part(output, axis, tuple(sorted(map(int, group))))
