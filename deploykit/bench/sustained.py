"""Sustained speed: one process runs for minutes, and its samples say when the device throttled."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from deploykit.bench.judging.statistics import NS_PER_MS
from deploykit.bench.samples import RawSamples, Round, ThermalReading
from deploykit.bench.throttling import LOWERED_LIMIT, SLOWER
from deploykit.devices.probing.facts import Facts
from deploykit.devices.runner.protocol import Job, Measurement
from deploykit.devices.sensing.conditions import Thermal
from deploykit.devices.sensing.sensors import Sensor, limit_sensor
from deploykit.formats.results import Sign, Sustained
from deploykit.support.tensors import Array

_RECORDED_CALLS, _SAMPLES = 5000, 900
_EDGE = 0.1  # The opening and the final latency each come from this share of the run.
# A sign counts from when it shows in this share of the readings of a twentieth of the run.
_LASTING_SHARE, _LASTING_SPAN = 0.8, 0.05


def sustained_sensors(facts: Facts, limited_cores: Collection[int]) -> tuple[Sensor, ...]:
    """Adds the frequency limit of one core of each cluster to the usual sensors."""
    cluster_of = {core: cluster.name for cluster in facts.clusters for core in cluster.cores}
    chosen = {cluster_of.get(core, core): core for core in sorted(limited_cores, reverse=True)}
    return (*facts.sensors, *map(limit_sensor, sorted(chosen.values())))


def sustained_job(job: Job, duration_s: float, sensors: Sequence[Sensor]) -> Job:
    """If there are too many calls to record, evenly spaced ones are."""
    return replace(
        job,
        time_limit_s=duration_s,
        iterations=2 * _RECORDED_CALLS,  # Only the time limit ends the run.
        spacing_s=duration_s / _RECORDED_CALLS,
        sensors=[sensor.path for sensor in sensors],
        sample_period_s=max(job.sample_period_s, duration_s / _SAMPLES),
    )


def thermal_readings(
    logged: Sequence[tuple[float, Thermal]], measurement: Measurement
) -> tuple[ThermalReading, ...]:
    """Moves the readings from the time since boot to the clock of the calls."""
    return tuple(
        ThermalReading(
            time_ns=int(time_s * 1e9) - measurement.boot_origin_ns,
            temperature_c=thermal.temperature_c,
            throttling=thermal.throttling,
        )
        for time_s, thermal in logged
    )


def summarize(samples: RawSamples, *, paced: bool, throttled_at_start: Sequence[Sign]) -> Sustained:
    (done,) = samples.rounds
    (burst,), calls = done.measurement.bursts, done.measurement.iterations
    duration_s = (burst.end_ns - burst.start_ns) / 1e9
    times = np.array([call.start_ns - burst.start_ns for call in calls]) / 1e9
    latency = np.array([call.wall_ns for call in calls]) / NS_PER_MS
    edge_s = _EDGE * duration_s
    opening = float(np.median(latency[times <= times[0] + edge_s]))
    final = float(np.median(latency[times >= times[-1] - edge_s]))
    onsets: list[tuple[float, Sign]] = [(0.0, sign) for sign in throttled_at_start]
    onsets += _sensor_onsets(samples.sensors, done, duration_s)
    # Latency also changes for other reasons, so it counts only if no sensor says more.
    if not onsets and final > SLOWER * opening:
        slowed = _onset(times, latency > SLOWER * opening, duration_s)
        sign: Sign = "calibration loop" if "calibration loop" in done.signs else "latency"
        onsets += [] if slowed is None else [(slowed, sign)]
    onset = min(onsets, default=None)
    is_after = times >= (onset[0] if onset else np.inf)
    return Sustained(
        duration_s=duration_s,
        calls=burst.calls,
        missed_deadlines=burst.late_calls if paced else None,
        throttled_at_s=onset[0] if onset else None,
        sign=onset[1] if onset else None,
        before_ms=_median(latency[~is_after]),
        after_ms=_median(latency[is_after]),
        final_ms=final,
        start_c=done.before.temperature_c,
        end_c=done.after.temperature_c,
    )


def _sensor_onsets(
    sensors: Sequence[Sensor], done: Round, duration_s: float
) -> Iterator[tuple[float, Sign]]:
    start_ns = done.measurement.bursts[0].start_ns
    hot = [(reading.time_ns, reading.throttling) for reading in done.thermal]
    signs: list[tuple[Sign, list[tuple[int, bool]]]] = [("thermal status", hot)]
    signs += [
        ("frequency limit", _lowered(done.measurement, index))
        for index, sensor in enumerate(sensors)
        if sensor.kind == "limit"
    ]
    for sign, readings in signs:
        times = np.array([time_ns - start_ns for time_ns, _ in readings]) / 1e9
        onset = _onset(times, np.array([seen for _, seen in readings], bool), duration_s)
        if onset is not None:
            yield max(onset, 0.0), sign


def _lowered(measurement: Measurement, sensor: int) -> list[tuple[int, bool]]:
    """Whether a frequency limit is below its first value, in each sample that has it."""
    known = [(each.time_ns, raw) for each in measurement.samples if (raw := each.sensors[sensor])]
    return [(time_ns, limit < LOWERED_LIMIT * known[0][1]) for time_ns, limit in known]


def _onset(times: Array, seen: Array, duration_s: float) -> float | None:
    """The first time from which a sign lasts. A short dip does not count."""
    starts = np.arange(len(times))
    ends = np.searchsorted(times, times + _LASTING_SPAN * duration_s, side="right")
    totals = np.concatenate([[0], np.cumsum(seen)])
    lasts = seen & (totals[ends] - totals[starts] >= _LASTING_SHARE * (ends - starts))
    found = times[lasts & (times < duration_s)]
    return float(found[0]) if len(found) else None


def _median(values: Array) -> float | None:
    return float(np.median(values)) if len(values) else None
