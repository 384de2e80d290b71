"""How far a plan must pass on a few samples, so that it also passes on new ones."""

import math
from collections.abc import Sequence

import numpy as np

# The least covers what differs between a simulation, the file and a device. The most keeps data of
# two very different sorts, whose spread says nothing about either, from ruling out every plan.
LEAST_MARGIN_DB, _MOST_MARGIN_DB = 1.0, 6.0
# A few samples can agree by chance, so two more with the spread of a steady model are assumed.
_ASSUMED_SAMPLES, _ASSUMED_SPREAD_DB = 2, 0.5


def margin_below_worst_db(decibels: Sequence[float]) -> float:
    """How far below the worst of these values one in twenty new ones is expected to lie.

    Errors have a long tail, so the spread is taken from the values below the median alone.
    """
    count, median = len(decibels), float(np.median(decibels))
    squares = 2 * sum(min(value - median, 0) ** 2 for value in decibels)
    freedom = count - 1 + _ASSUMED_SAMPLES
    variance = (squares + _ASSUMED_SAMPLES * _ASSUMED_SPREAD_DB**2) / freedom
    expected = median - _students_t(freedom) * math.sqrt(variance * (1 + 1 / count))
    return _bounded(min(decibels) - expected)


def margin_above_mean_db(values: Sequence[float]) -> float:
    """How far above the mean of these values the mean of new ones may lie."""
    mean, bound = float(np.mean(values)), _upper_bound_of_mean(values)
    return _bounded(10 * math.log10(bound / mean) if bound and mean else math.inf)


def _upper_bound_of_mean(values: Sequence[float]) -> float | None:
    """The one-sided 95% confidence bound. A lone value gives none."""
    if (count := len(values)) < 2:
        return None
    error = np.std(values, ddof=1) / math.sqrt(count)
    return float(np.mean(values) + _students_t(count - 1) * error)


def upper_bound_of_kl(seen: Sequence[float], if_undecided: Sequence[float]) -> float | None:
    """Bounds the mean KL divergence of new inputs, from that of each sample.

    Nearly all of it comes from undecided inputs. With 95% confidence, n samples miss no sort of
    input that has a share of more than 3 / n, so that share is added as undecided.
    """
    bound = _upper_bound_of_mean(seen)
    return None if bound is None else bound + min(1, 3 / len(seen)) * float(np.mean(if_undecided))


def _students_t(freedom: int) -> float:
    """Approximates the 95% quantile of Student's distribution within 2%."""
    return 1.645 + 1.52 / freedom + 1.42 / freedom**2 + 1.7 / freedom**3


def _bounded(margin_db: float) -> float:
    return min(max(margin_db, LEAST_MARGIN_DB), _MOST_MARGIN_DB)
