"""Finds parts of an output that are lost although the whole looks fine."""

from dataclasses import dataclass

import numpy as np

from deploykit.support.accuracy import signal_and_noise, to_db
from deploykit.support.tensors import Array

MIN_SLICE_VALUES = 64
MIN_SLICE_SQNR_DB = 10.0


@dataclass(frozen=True)
class Collapse:
    axis: int
    start: int
    stop: int
    sqnr_db: float

    @property
    def index(self) -> tuple[slice, ...]:
        return (*(slice(None),) * self.axis, slice(self.start, self.stop))

    def __str__(self) -> str:
        where = str(self.start) if self.stop == self.start + 1 else f"{self.start}:{self.stop}"
        return f"[{', '.join([*':' * self.axis, where])}]"


def weakest_slices(
    reference: Array, actual: Array, floor_db: float = MIN_SLICE_SQNR_DB
) -> list[Collapse]:
    """Returns the slices below the floor, or else the worst one. The worst comes first.

    Slices lie along each axis, and thin ones are joined until they are large enough.
    """
    if reference.shape != actual.shape or reference.dtype.kind != "f" or not reference.size:
        return []
    signal, noise = signal_and_noise(reference, actual)
    found = []
    for axis, length in enumerate(reference.shape):
        width = -(-MIN_SLICE_VALUES * length // reference.size)
        if width >= length:
            continue
        starts = np.unique([*range(0, length - width, width), length - width])
        others = tuple(it for it in range(reference.ndim) if it != axis)
        rows = np.stack([part.sum(others) for part in (signal, noise, signal > 0)])
        energy, error, nonzero = rows[:, starts[:, None] + np.arange(width)].sum(2)
        # A nearly dead channel has too few values that matter to say anything.
        alive = nonzero >= MIN_SLICE_VALUES
        decibels = to_db(energy, error)[alive]
        low = (decibels < floor_db) | (decibels == decibels.min(initial=np.inf))
        for start, reached in zip(starts[alive][low].tolist(), decibels[low].tolist(), strict=True):
            found.append(Collapse(axis, start, start + width, reached))
    found.sort(key=lambda it: it.sqnr_db)
    return [it for it in found if it.sqnr_db < floor_db] or found[:1]
