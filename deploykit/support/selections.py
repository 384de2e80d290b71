"""Compares outputs that a model selects, with topk, argmax or a threshold.

Any rounding lets near ties change places, so such an output is compared as a set, and may differ
in a few places. What it was selected from is judged apart, and in full.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deploykit.support.accuracy import MAX_SQNR_DB, worst_sqnr_db
from deploykit.support.detections import CountedOutput, paired
from deploykit.support.documents import Record
from deploykit.support.tensors import Array

_TOLERATED_SHARE = 0.2
_MOST_ROWS = 2000  # Matching takes the square of this.


class Selection(Record):
    output: int
    axis: int | None = None  # The axis along which rows were ranked, if they were.


class Tolerance(NamedTuple):
    """An output is groups of `rows` rows of `width` values, of which `forgiven` may differ."""

    rows: int
    width: int
    forgiven: int


def tolerance(reference: Array, axis: int | None) -> Tolerance:
    if axis is None or reference.shape[axis] > _MOST_ROWS or not reference.size:
        # The share counts without the background, or a sparse mask could be lost altogether.
        background = np.unique(reference, return_counts=True)[1].max(initial=0)
        counted = min(reference.size - background, reference.size / 2)
        return Tolerance(1, 1, int(_TOLERATED_SHARE * counted))
    rows, width = reference.shape[axis], reference[(0,) * (axis + 1)].size
    return Tolerance(
        rows, width, round(_TOLERATED_SHARE * rows) * (reference.size // rows // width)
    )


def compared_db(
    references: Sequence[Array],
    outputs: Sequence[Array],
    selections: Sequence[Selection],
    counted: Sequence[CountedOutput],
) -> float:
    """The SQNR of one call's worst output, with selected outputs compared as sets."""
    pairs = paired(references, outputs, counted)
    if len(outputs) != len(references) or not pairs.is_within_tolerance:
        return -MAX_SQNR_DB
    for each in selections:
        at = each.output
        pairs.outputs[at] = aligned(references[at], outputs[at], each.axis)
    return worst_sqnr_db(pairs.references, pairs.outputs)


def aligned(reference: Array, actual: Array, axis: int | None) -> Array:
    """`actual` in the reference's order, with the few places that may differ put right."""
    if reference.shape != actual.shape or not reference.size:
        return actual
    if axis is None or reference.shape[axis] > _MOST_ROWS:
        return _with_few_forgiven(reference, actual)
    rows = (-1, reference.shape[axis], reference[(0,) * (axis + 1)].size)
    batches = zip(reference.reshape(rows), actual.reshape(rows), strict=True)
    return np.stack([_matched_rows(*batch) for batch in batches]).reshape(reference.shape)


def _with_few_forgiven(reference: Array, actual: Array) -> Array:
    tolerated = tolerance(reference, None).forgiven
    errors = np.abs(reference.astype(np.float64) - actual).ravel()
    worst = np.argsort(-np.nan_to_num(errors, nan=-1))[:tolerated]  # A NaN is never forgiven.
    result = actual.flatten()
    result[worst] = reference.ravel()[worst]
    return result.reshape(reference.shape)


def _matched_rows(reference: Array, actual: Array) -> Array:
    """Pairs the nearest rows first. The last to be paired are those from the edge of the cut."""
    expected, seen = (np.nan_to_num(side.astype(np.float64)) for side in (reference, actual))
    scales = expected.std(0) + 1e-30
    expected, seen = expected / scales, seen / scales
    distances = (expected**2).sum(1)[:, None] + (seen**2).sum(1) - 2 * expected @ seen.T
    result, paired, taken = reference.copy(), set[int](), set[int]()
    required = len(reference) - round(_TOLERATED_SHARE * len(reference))
    for flat in np.argsort(distances, axis=None, kind="stable"):
        row, other = divmod(int(flat), len(reference))
        if len(paired) == required:
            break
        if row not in paired and other not in taken:
            result[row] = actual[other]
            paired.add(row)
            taken.add(other)
    return actual if np.isnan(actual).any() else result
