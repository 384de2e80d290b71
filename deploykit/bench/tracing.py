"""Chooses the job that a profile and an estimate trace.

An emulated call of a real model can take minutes, so the job leaves out what changes no figure.
"""

from collections.abc import Callable
from dataclasses import replace
from math import isclose

from deploykit.bench.series import Series
from deploykit.devices.runner.protocol import Job, Measurement
from deploykit.support.errors import RunnerError

# In a call with this many instructions, cold caches and one-time setup no longer show.
_LONG_CALL = 200_000_000
_SAME_COUNT = 0.05  # A step at a new shape costs a little more than one that is repeated.


def traced_job(series: Series) -> Job:
    """It is the series' own job, or the last step of a workload that has only one method."""
    part, job = series.subject.part, series.job
    if not (part and part.is_workload and part.method):
        return job.without_probes()
    step = part.last_step_job()
    return replace(
        job,
        replay=(),
        method=step.method,
        inputs=step.inputs,
        prelude=step.prelude,
        first_call_only=bool(step.prelude),  # The steps before it are its warm-up.
    )


def shortened(job: Job, series: Series, run: Callable[[Job], Measurement]) -> Job:
    """For an emulator, where `job` is the traced job of a series with rounds.

    The prelude is left out if the call executes as many instructions without it.
    """
    part = series.subject.part
    if not (part and series.samples.kept):
        return job
    iteration = series.samples.kept[0].iterations[0]
    is_step = part.is_workload and not job.replay
    count = (iteration.calls[part.numbers[-1]] if is_step else iteration).instructions
    if not count:
        return job
    alone = replace(job, prelude=(), first_call_only=False)
    if job.prelude and isclose(_count(alone, run), count, rel_tol=_SAME_COUNT):
        job = alone
    return replace(job, first_call_only=job.first_call_only or count >= _LONG_CALL)


def _count(job: Job, run: Callable[[Job], Measurement]) -> int:
    try:
        return run(job.once()).iterations[0].instructions or 0
    except RunnerError:  # The call cannot run in the initial state.
        return 0
