"""The sampler's running totals as values over time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from deploykit.bench.samples import RawSamples, Round
from deploykit.devices.runner.protocol import Sample
from deploykit.devices.sensing.sensors import Sensor
from deploykit.formats.results import Sustained

NS_PER_S = 1e9
Unit = Literal["%", "MB", "MHz", "°C"]


@dataclass(frozen=True)
class Reading:
    series: str
    unit: Unit
    time_s: float  # Since the epoch.
    value: float


def readings(samples: RawSamples, done: Round) -> Iterator[Reading]:
    """What the device does not expose has no readings."""
    spans = list(pairwise(done.measurement.samples))
    # The last ends with the process, and may be too short for the clocks' ticks.
    for before, after in spans[:-1] or spans:
        time_s = done.start_s + before.time_ns / NS_PER_S
        for series, unit, value in _between(before, after, samples.sensors):
            yield Reading(series, unit, time_s, value)
    if done.before.temperature_c is not None:
        yield Reading("thermal service", "°C", done.start_s, done.before.temperature_c)
    for logged in done.thermal:
        if logged.temperature_c is not None and logged.time_ns > 0:
            time_s = done.start_s + logged.time_ns / NS_PER_S
            yield Reading("thermal service", "°C", time_s, logged.temperature_c)


def onset_s(sustained: Sustained, done: Round) -> float | None:
    """When a sustained round began to throttle, counted from the start of its process."""
    if sustained.throttled_at_s is None:
        return None
    return done.measurement.bursts[0].start_ns / NS_PER_S + sustained.throttled_at_s


def _between(
    before: Sample, after: Sample, sensors: Sequence[Sensor]
) -> Iterator[tuple[str, Unit, float]]:
    if (elapsed := after.time_ns - before.time_ns) > 0:
        yield "process CPU", "%", 100 * (after.process_cpu_ns - before.process_cpu_ns) / elapsed
    if before.resident_bytes is not None:
        yield "resident", "MB", before.resident_bytes / 1e6
    for core, (old, new) in enumerate(zip(before.cores, after.cores, strict=False)):
        if old and new and new.total > old.total:
            yield f"core {core} busy", "%", 100 * (new.busy - old.busy) / (new.total - old.total)
    for sensor, raw in zip(sensors, before.sensors, strict=False):
        if (value := sensor.value(raw)) is not None:
            yield sensor.name, "°C" if sensor.kind == "temperature" else "MHz", value
