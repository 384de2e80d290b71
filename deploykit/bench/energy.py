"""Energy per inference: bursts of calls alternate with rests, whose draw is subtracted."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise

import numpy as np

from deploykit.devices.base import Device
from deploykit.devices.runner.protocol import Job, Measurement
from deploykit.devices.sensing.conditions import read_state
from deploykit.devices.sensing.power import (
    Consumption,
    Meter,
    NoEnergyError,
    battery_consumption,
    rail_consumption,
    require_discharging,
)
from deploykit.devices.sensing.power_trace import POLL_S, PowerTrace, power_trace
from deploykit.formats.results import Energy, EnergySource

BURSTS, _STUDENT_T = 5, 2.776  # For a 95% interval from five values.
_PHASES = 2 * BURSTS + 1
# The idle draw is taken from this part of each rest. What comes before it still belongs to the
# last burst, because clocks and a battery's gauge take a while to come down.
_IDLE_FROM, _IDLE_TO = 0.5, 0.9
_UPDATES_PER_PHASE, _SETTLED_SHARE, _RECORDED_CALLS = 3, 0.02, 20
_START_S = 120  # The runner may need this long to load the model and warm up.


def measure_energy(
    device: Device, meter: Meter, job: Job, duration_s: float, run: Callable[[Job], Measurement]
) -> Energy:
    """Raises NoEnergyError where the figure could not be trusted."""
    phase_s = duration_s / _PHASES
    job = replace(
        job,
        bursts=BURSTS,
        time_limit_s=phase_s,
        rest_s=phase_s,
        spacing_s=phase_s / _RECORDED_CALLS,
        iterations=2 * _RECORDED_CALLS,
        sensors=meter.files,
        sample_period_s=POLL_S,
        calibration_core=None,
    )
    before = read_state(device)
    recording = power_trace(device, 2 * duration_s + _START_S)
    with nullcontext(PowerTrace()) if meter.files else recording as trace:
        measurement = run(job)
    after = read_state(device)
    if measurement.was_suspended:
        raise NoEnergyError("the phone suspended while it measured. Unlock its screen")
    if meter.source == "power rails":
        return estimate(rail_consumption(trace), measurement, phase_s, meter.source)
    for state in (before, after):
        require_discharging(state)
    if before.conditions.screen_on != after.conditions.screen_on:
        raise NoEnergyError("the screen went on or off while it measured. Unlock it")
    if meter.files:
        used = _sampled_consumption(measurement)
    else:
        used = battery_consumption(trace.current, [after.battery_millivolts or 0])
    return estimate(used, measurement, phase_s, meter.source)


def estimate(
    used: Consumption, measurement: Measurement, rest_s: float, source: EnergySource
) -> Energy:
    """Each burst gives one value: the energy around it, less the idle draw of the rest before."""
    origin_s, bursts = measurement.boot_origin_ns / 1e9, measurement.bursts
    rests = [origin_s + bursts[0].start_ns / 1e9 - rest_s]
    rests += [origin_s + burst.end_ns / 1e9 for burst in bursts]
    idle = [(start + _IDLE_FROM * rest_s, start + _IDLE_TO * rest_s) for start in rests]
    if not (len(used.times_s) and used.times_s[0] <= idle[0][0] < idle[-1][0] <= used.times_s[-1]):
        raise NoEnergyError(f"the readings of the {source} do not cover the whole measurement")
    if used.updates < _UPDATES_PER_PHASE * _PHASES:
        raise NoEnergyError(f"the readings of the {source} change too rarely. Raise --energy")

    def watts(start_s: float, end_s: float) -> float:
        return used.between(start_s, end_s) / (end_s - start_s)

    idle_watts = [watts(*span) for span in idle[:-1]]
    busy = [(earlier[1], later[0]) for earlier, later in pairwise(idle)]
    extra = [
        used.between(start, end) - base * (end - start)
        for (start, end), base in zip(busy, idle_watts, strict=True)
    ]
    per_call_mj = [1e3 * joules / burst.calls for joules, burst in zip(extra, bursts, strict=True)]
    middle, half_width = _mean(per_call_mj)
    if middle <= half_width:
        raise NoEnergyError(
            "the model's draw is lost in the noise of the idle draw. Raise --energy or --rate"
        )
    # A gauge that averages over seconds is still falling when the idle draw is taken.
    halves = [(start, (start + end) / 2, end) for start, end in idle[:-1]]
    fall, doubt = _mean([watts(start, half) - watts(half, end) for start, half, end in halves])
    if fall - doubt > _SETTLED_SHARE * np.mean(extra) / rest_s:
        raise NoEnergyError(f"the readings of the {source} lag behind the load. Raise --energy")
    return Energy(
        mj=middle,
        interval=(middle - half_width, middle + half_width),
        idle_mw=1e3 * float(np.mean(idle_watts)),
        source=source,
        rails=used.rails,
    )


def _sampled_consumption(measurement: Measurement) -> Consumption:
    readings = [
        ((measurement.boot_origin_ns + sample.time_ns) / 1e9, current, voltage)
        for sample in measurement.samples
        for current, voltage in [sample.sensors]
        if current is not None and voltage is not None
    ]
    return battery_consumption([each[:2] for each in readings], [each[2] for each in readings])


def _mean(values: Sequence[float]) -> tuple[float, float]:
    """Returns the mean of one value for each burst, and half the width of its 95% interval."""
    return float(np.mean(values)), float(_STUDENT_T * np.std(values, ddof=1) / np.sqrt(BURSTS))
