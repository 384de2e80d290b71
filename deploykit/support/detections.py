"""Pairs the rows of outputs whose number of rows depends on the input, such as a detector's.

Any rounding lets a box at the edge of a threshold come or go, so a few rows may lack a partner.
A box, its score and its label are one row, even if they are three outputs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deploykit.support.documents import Record
from deploykit.support.tensors import Array

# These shares of the rows may lack a partner, over all calls and in any one of them.
TOLERATED_SHARE, SHARE_OF_ONE_CALL = 0.1, 0.2
# The floor is for the average error, so a single value may be off by twice as much.
_PEAK_ERROR = 2
_BOX_ERROR = 0.15  # An edge may move by this share of its box's side, whatever the image's size.
_MOST_COLUMNS = 64  # A wider row, such as a mask, is compared as a whole.
_MOST_PAIRS = 1 << 24  # Beyond this, rows are paired in order, which saves gigabytes.


class CountedOutput(Record):
    output: int
    axis: int
    rows_of: int  # The first output that has the same rows.
    tolerances: tuple[float, ...] = ()  # How far each column may be off. A wide row has only one.
    has_boxes: bool = False  # Whether each row begins with a box's left, top, right and bottom.

    def rows(self, array: Array) -> Array:
        moved = np.moveaxis(array, self.axis, 0).astype(np.float64)
        return moved.reshape(len(moved), math.prod(moved.shape[1:]))

    def with_tolerances(self, references: Sequence[Array], floor_db: float) -> "CountedOutput":
        """Takes them from what the eager model returns. Whole numbers are labels, and get none."""
        found = [self.rows(each) for each in references if each.size]
        if not found:
            return self
        is_narrow = {rows.shape[1] for rows in found} == {min(found[0].shape[1], _MOST_COLUMNS)}
        rows = np.concatenate([each if is_narrow else each.reshape(-1, 1) for each in found])
        rows = np.nan_to_num(rows, posinf=0, neginf=0)
        allowed = np.sqrt(np.mean(rows**2, 0)) * _PEAK_ERROR * 10 ** (-floor_db / 20)
        allowed[(rows == rows.round()).all(0)] = 0
        has_boxes = rows.shape[1] >= 4 and allowed[:4].all() and (rows[:, 2:4] >= rows[:, :2]).all()
        changes = {"tolerances": tuple(allowed.tolist()), "has_boxes": bool(has_boxes)}
        return self.model_copy(update=changes)

    def distances(self, reference: Array, actual: Array) -> Array:
        """For each pair of rows, the largest error as a share of its tolerance."""
        expected, seen = (np.nan_to_num(self.rows(it), nan=-1e30) for it in (reference, actual))
        if len(self.tolerances) != expected.shape[1]:
            errors = np.stack([np.sqrt(np.mean((seen - row) ** 2, 1)) for row in expected])
            return np.asarray(errors / max((*self.tolerances, 1e-30)))
        found = np.zeros((len(expected), len(seen)))
        for column, tolerance in enumerate(self.tolerances):
            allowed = np.full(len(expected), tolerance)
            if self.has_boxes and column < 4:
                sides = expected[:, column % 2 + 2] - expected[:, column % 2]
                allowed = np.clip(_BOX_ERROR * sides, tolerance / 10, tolerance)
            errors = np.abs(expected[:, column, None] - seen[:, column])
            found = np.maximum(found, errors / np.maximum(allowed, 1e-30)[:, None])
        return found


class Paired(NamedTuple):
    """One call's outputs, of which the counted ones have only the rows with a partner."""

    references: list[Array]
    outputs: list[Array]
    # By the first output of each group: how many rows it has, and how many of them differ.
    counts: dict[int, tuple[int, int]]

    @property
    def is_within_tolerance(self) -> bool:
        return all(differing <= forgiven(rows) for rows, differing in self.counts.values())


def forgiven(rows: int) -> int:
    """How many rows may differ in one call. Few rows can have a large share by chance."""
    return int(SHARE_OF_ONE_CALL * rows + math.sqrt(rows))


def paired(
    references: Sequence[Array], outputs: Sequence[Array], counted: Sequence[CountedOutput]
) -> Paired:
    """Outputs that cannot be paired, as their other sizes or types differ, stay as they are."""
    result = Paired(list(references), list(outputs), {})
    for first in {each.rows_of for each in counted} if len(references) == len(outputs) else ():
        group = [each for each in counted if each.rows_of == first]
        wanted, found = ([side[it.output] for it in group] for side in (references, outputs))
        if not (lengths := _lengths(group, wanted, found)):
            continue
        rows, partners = _partners(group, wanted, found, lengths)
        result.counts[first] = max(lengths), max(lengths) - len(rows)
        for each, expected, seen in zip(group, wanted, found, strict=True):
            seen = seen.take(partners, each.axis)
            result.references[each.output] = expected.take(rows, each.axis) if rows else seen
            result.outputs[each.output] = seen
    return result


def _lengths(
    group: Sequence[CountedOutput], references: Sequence[Array], outputs: Sequence[Array]
) -> tuple[int, int] | None:
    """A model's shortcut for no rows may return an empty tensor of any shape and type."""
    found = set[tuple[int, int]]()
    for each, expected, seen in zip(group, references, outputs, strict=True):
        forms = {
            (it.dtype, it.shape[: each.axis], it.shape[each.axis + 1 :]) for it in (expected, seen)
        }
        if seen.ndim <= each.axis or (expected.size and len(forms) > 1):
            return None
        found.add((expected.shape[each.axis] if expected.size else 0, seen.shape[each.axis]))
    return found.pop() if len(found) == 1 else None


def _partners(
    group: Sequence[CountedOutput],
    references: Sequence[Array],
    outputs: Sequence[Array],
    lengths: tuple[int, int],
) -> tuple[list[int], list[int]]:
    """Pairs the nearest rows first."""
    if not 0 < math.prod(lengths) <= _MOST_PAIRS:
        return [*range(min(lengths))], [*range(min(lengths))]
    with np.errstate(all="ignore"):
        each = map(CountedOutput.distances, group, references, outputs)
        distances = np.maximum.reduce(list(each))
    near, pairs, taken = np.argwhere(distances <= 1), dict[int, int](), set[int]()
    for row, other in near[np.argsort(distances[tuple(near.T)], kind="stable")].tolist():
        if row not in pairs and other not in taken:
            pairs[row] = other
            taken.add(other)
    return list(pairs), list(pairs.values())
