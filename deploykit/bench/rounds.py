"""How long paired rounds are, and when there have been enough of them.

A device's speed wanders from one second to the next. The closer together two rounds are, the more
of that they share, so many brief pairs give a verdict sooner than a few long ones.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from deploykit.bench.judging import statistics
from deploykit.bench.series import Series
from deploykit.devices.runner.protocol import Job, Measurement
from deploykit.formats.results import Verdict

_NS_PER_S = 1e9
_BRIEFEST_S, _WARMUP_SHARE = 0.03, 0.25
# After a longer pause a phone has lowered its clocks, so the next round needs its whole warm-up.
_LONGEST_PAUSE_S = 0.2
_ROUNDS_FOR_VERDICT = 7
# Each look is a chance to stop on a fluke, so stopping asks for more than the verdict's 95%.
_CONFIDENCE_TO_STOP = 0.99


class RoundLengths:
    """Makes paired rounds about as long as the pause between them, where that pause is short."""

    def __init__(self, all_series: Sequence[Series]) -> None:
        self._paired = any(series.baseline for series in all_series)
        self._pause_s = math.inf

    def note_pass(self, alive: Sequence[Series], elapsed_s: float) -> None:
        """Takes the time in which each of these series ran its latest round."""
        if alive:
            running_s = sum(_running_s(series.samples.kept[-1]) for series in alive)
            self._pause_s = min(self._pause_s, (elapsed_s - running_s) / len(alive))

    def job(self, series: Series) -> Job:
        job = series.job
        set_by_user = job.rate_hz or job.warmup is not None or not job.time_limit_s
        if set_by_user or not self._paired or self._pause_s > _LONGEST_PAUSE_S:
            return job
        length_s = max(self._pause_s, _BRIEFEST_S)
        call_s = median(call.wall_ns for call in series.samples.kept[0].iterations) / _NS_PER_S
        warmup = 1 + int(_WARMUP_SHARE * length_s / call_s)
        return replace(job, warmup=warmup, time_limit_s=length_s)


def _running_s(done: Measurement) -> float:
    last = done.iterations[-1]
    return (last.start_ns + last.wall_ns - done.load_ns) / _NS_PER_S


def is_settled(alive: Sequence[Series], threshold: float) -> bool:
    """Whether each pair has a clear verdict, and each series without a baseline a tight median."""

    def is_clear(series: Series) -> bool:
        medians = series.medians()
        if series.baseline not in alive or series.baseline is None:
            return statistics.relative_half_width(medians) <= statistics.TIGHT
        _, interval = statistics.paired_ratio(
            medians, series.baseline.medians(), _CONFIDENCE_TO_STOP
        )
        verdict = statistics.verdict(interval, threshold)
        return len(medians) >= _ROUNDS_FOR_VERDICT and verdict is not Verdict.INCONCLUSIVE

    return all(is_clear(series) for series in alive if series.subject.role != "baseline")
