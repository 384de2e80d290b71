"""Compares logits by their probabilities, and embeddings by their direction."""

from typing import NamedTuple

import numpy as np

from deploykit.support.accuracy import MAX_SQNR_DB, signal_and_noise, to_db
from deploykit.support.tensors import Array

_BROKEN_KL = 1e3  # It stands for infinity, and keeps means and spreads finite.


class Divergence(NamedTuple):
    """Each row of logits is one decision. The divergences are means over the rows."""

    kl: float
    # A confident row hides its error. This is the KL if each row's two best classes had tied.
    kl_if_undecided: float
    decisions: int
    changed: int
    largest_lost_lead: float  # Of the classes that no longer win, in probability.


def divergence(reference: Array, actual: Array) -> Divergence:
    expected, seen = (_rows(side) for side in (reference, actual))
    usable = np.isfinite(expected.max(1, initial=-np.inf))  # A row may be masked altogether.
    expected, seen = _log_softmax(expected[usable]), _log_softmax(seen[usable])
    if not len(expected):
        return Divergence(0.0, 0.0, 0, 0, 0.0)
    probabilities, rows = np.exp(expected), np.arange(len(expected))
    second, best = np.argpartition(expected, -2, 1)[:, -2:].T
    with np.errstate(all="ignore"):
        errors = np.where(probabilities > 0, expected - seen, 0.0)
        kl = np.nan_to_num((probabilities * errors).sum(1), nan=_BROKEN_KL).clip(0, _BROKEN_KL)
        tied = np.nan_to_num((errors[rows, best] - errors[rows, second]) ** 2 / 8)
    leads = probabilities[rows, best] - probabilities[rows, seen.argmax(1)]
    undecided = tied.clip(kl, _BROKEN_KL).mean()
    return Divergence(float(kl.mean()), undecided, len(rows), int((leads > 0).sum()), leads.max())


def direction_db(reference: Array, actual: Array) -> float:
    """The SQNR of the worst row, once all rows have unit length. 25 dB is a cosine of 0.9984."""
    with np.errstate(all="ignore"):
        expected, seen = (
            rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
            for rows in map(_rows, (reference, actual))
        )
    signal, noise = signal_and_noise(expected, seen)
    return float(to_db(signal.sum(1), noise.sum(1)).min(initial=MAX_SQNR_DB))


def _rows(values: Array) -> Array:
    return values.astype(np.float64).reshape(-1, values.shape[-1])


def _log_softmax(rows: Array) -> Array:
    with np.errstate(all="ignore"):
        shifted = rows - rows.max(1, keepdims=True, initial=-np.inf)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
