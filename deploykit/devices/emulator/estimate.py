"""Estimates the time of one inference on a target's core, without a phone."""

from functools import reduce
from operator import add

from deploykit.devices.emulator.cores import CORES, Core
from deploykit.devices.emulator.jobs import trace_job
from deploykit.devices.emulator.process import Emulator
from deploykit.devices.emulator.trace import Counts
from deploykit.devices.runner.bundle import Bundle
from deploykit.devices.runner.protocol import Job
from deploykit.formats.config.target import Target
from deploykit.formats.results import Estimate
from deploykit.support.errors import SetupError

# The range reaches from the estimate divided by this to the estimate multiplied by it.
# benchmarks/published/validate.py chooses it, and measures how often it holds.
SPREAD = 1.46


def core_of(target: Target, pin: str | None = None) -> Core:
    """The core that runs a single thread, with no more features than the target has."""
    name = target.main_cpu(pin)
    if name not in CORES or (CORES[name].is_32_bit and target.abi != "armeabi-v7a"):
        raise SetupError(
            f"deploykit has no timing model of the {name or 'unnamed'} core of {target.name}.",
            "For the time on a similar core, use a generic target such as arm64-dotprod.",
        )
    return CORES[name].limited_to(target.features)


def count_call(emulator: Emulator, bundle: Bundle, job: Job) -> Counts:
    """Counts the iteration after the first, which finds the caches as a loop in an app would.

    With `first_call_only` in the job, it counts the first, in half the time.
    """
    measurement, trace = trace_job(emulator, bundle, job.only_calls())
    (iteration,) = measurement.iterations
    durations = [call.wall_ns for call in iteration.calls] or [iteration.wall_ns]
    return reduce(add, map(trace.counts, durations))


def estimate_time(counts: Counts, target: Target, pin: str | None = None) -> Estimate:
    core, cluster = core_of(target, pin), target.main_cluster(pin)
    stated_mhz = cluster.max_mhz if cluster else None
    mhz = stated_mhz or core.usual_mhz
    likely_ms = counts.cycles / mhz / 1000
    return Estimate(
        core=core.name,
        mhz=mhz,
        mhz_assumed=stated_mhz is None,
        cycles=counts.cycles,
        memory_share=counts.memory_share,
        low_ms=likely_ms / SPREAD,
        high_ms=likely_ms * SPREAD,
    )
