"""Pure functions from raw samples to the figures that are reported.

Calls within one process are alike in ways that processes are not, so the unit of every interval is
the round.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from deploykit.devices.runner.protocol import Measurement
from deploykit.formats.results import Distribution, Verdict
from deploykit.support.tensors import Array

NS_PER_MS = 1e6
TIGHT = 0.02  # Measuring stops once an interval's half width is this share of the median.
_RESAMPLES, _CONFIDENCE = 2000, 0.95
# With fewer rounds, even the whole range misses the median more often than an interval should.
ROUNDS_FOR_INTERVAL = 5
_STUDENT_T = {2: 12.706, 3: 4.303, 4: 3.182}  # For a 95% interval, by the number of rounds.
_LEAST_SPREAD = 0.05  # A few rounds can agree closely by chance.
_ROUGH_FACTOR = 10.0  # A little core can be several times slower than a big one.

Interval = tuple[float, float]


def round_medians_ms(rounds: Sequence[Measurement], field: str = "wall_ns") -> list[float]:
    return [float(np.median(_values_ms([done], field))) for done in rounds]


def distribution_ms(rounds: Sequence[Measurement], field: str) -> Distribution:
    medians = round_medians_ms(rounds, field)
    low, p90, p99, high = np.percentile(_values_ms(rounds, field), (0, 90, 99, 100))
    middle = float(np.median(medians))
    return Distribution(
        median=middle, p90=p90, p99=p99, min=low, max=high, interval=median_interval(medians)
    )


def median_interval(values: Sequence[float], confidence: float = _CONFIDENCE) -> Interval | None:
    if len(values) < ROUNDS_FOR_INTERVAL:
        return None
    return _tails(_resampled_medians(values, 0), confidence)


def relative_half_width(values: Sequence[float]) -> float:
    low, high = median_interval(values) or (0, np.inf)
    return float((high - low) / 2 / np.median(values))


def paired_ratio(
    new: Sequence[float], old: Sequence[float], confidence: float = _CONFIDENCE
) -> tuple[float, Interval]:
    """For interleaved rounds, where what slows one slows its neighbour too."""
    ratios = [a / b for a, b in zip(new, old, strict=False)]
    ratio = float(np.median(ratios))
    return ratio, median_interval(ratios, confidence) or _interval_of_few(ratio, ratios)


def unpaired_ratio(new: Sequence[float], old: Sequence[float]) -> tuple[float, Interval]:
    ratio = float(np.median(new) / np.median(old))
    if min(len(new), len(old)) < ROUNDS_FOR_INTERVAL:
        return ratio, _interval_of_few(ratio, new, old)
    return ratio, _tails(_resampled_medians(new, 0) / _resampled_medians(old, 1))


def rough_interval(ratio: float) -> Interval:
    """What one measurement proves: no accident of scheduling explains more than this factor."""
    return ratio / _ROUGH_FACTOR, ratio * _ROUGH_FACTOR


def _interval_of_few(ratio: float, *samples: Sequence[float]) -> Interval:
    """Student's interval on the logarithms, for rounds that are too few to resample."""
    fewest = min(map(len, samples))
    if fewest == 1:
        return rough_interval(ratio)
    spreads = [
        max(np.log(values).std(ddof=1), _LEAST_SPREAD) ** 2 / len(values) for values in samples
    ]
    factor = min(float(np.exp(_STUDENT_T[fewest] * np.sqrt(sum(spreads)))), _ROUGH_FACTOR)
    return ratio / factor, ratio * factor


def verdict(interval: Interval | None, threshold: float) -> Verdict:
    """The whole interval must lie on one side of the threshold."""
    if interval is None:
        return Verdict.INCONCLUSIVE
    low, high = interval
    if low > 1 + threshold:
        return Verdict.SLOWER
    if high < 1 - threshold:
        return Verdict.FASTER
    return Verdict.SAME if 1 - threshold <= low <= high <= 1 + threshold else Verdict.INCONCLUSIVE


def drift(values: Sequence[float]) -> float:
    """By how much the whole last third lies beyond the whole first third, as a signed share."""
    third = len(values) // 3
    if third < 2:
        return 0.0
    first, last = values[:third], values[-third:]
    apart = min(last) > max(first) or max(last) < min(first)
    return float(np.median(last) / np.median(first) - 1) if apart else 0.0


def cpu_percent(rounds: Sequence[Measurement], *, paced: bool) -> float | None:
    """100 is one core: while inferring, or if paced, from the start of one call to the next."""
    if paced:
        pairs = [pair for done in rounds for pair in pairwise(done.iterations)]
        spent = sum(a.cpu_ns + b.idle_cpu_ns for a, b in pairs)
        elapsed = sum(b.start_ns - a.start_ns for a, b in pairs)
    else:
        spent, elapsed = (sum(_values_ms(rounds, field)) for field in ("cpu_ns", "wall_ns"))
    return 100 * spent / elapsed if elapsed > 0 else None


def idle_cpu_ms(rounds: Sequence[Measurement]) -> float:
    return float(np.median(_values_ms(rounds, "idle_cpu_ns")))


def background_cores(rounds: Sequence[Measurement]) -> float | None:
    """How many cores' worth of time other processes took."""
    foreign = elapsed = 0.0
    for first, last in ((done.samples[0], done.samples[-1]) for done in rounds if done.samples):
        span = last.time_ns - first.time_ns
        pairs = zip(first.cores, last.cores, strict=False)
        shares = [
            (b.busy - a.busy) / (b.total - a.total)
            for a, b in pairs
            if a and b and b.total > a.total
        ]
        if shares:
            foreign += sum(shares) * span - (last.process_cpu_ns - first.process_cpu_ns)
            elapsed += span
    return foreign / elapsed if elapsed > 0 else None


def _values_ms(rounds: Sequence[Measurement], field: str) -> Array:
    return np.array(
        [getattr(call, field) / NS_PER_MS for done in rounds for call in done.iterations]
    )


def _resampled_medians(values: Sequence[float], seed: int) -> Array:
    resamples = np.random.default_rng(seed).choice(values, (_RESAMPLES, len(values)))
    return np.asarray(np.median(resamples, axis=1))


def _tails(estimates: Array, confidence: float = _CONFIDENCE) -> Interval:
    low, high = np.quantile(estimates, ((1 - confidence) / 2, (1 + confidence) / 2))
    return float(low), float(high)
