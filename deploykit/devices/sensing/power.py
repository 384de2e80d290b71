"""Finds what measures a phone's power, and turns its readings into energy over time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.devices.base import Device
from deploykit.devices.host import HOST
from deploykit.devices.probing.facts import ask
from deploykit.devices.sensing.conditions import State
from deploykit.devices.sensing.power_trace import Points, PowerTrace, power_trace
from deploykit.formats.results import EnergySource
from deploykit.support.tensors import Array

BATTERY_FILES = tuple(
    f"/sys/class/power_supply/battery/{name}" for name in ("current_now", "voltage_now")
)
QUESTIONS = {"gauge": f"cat {' '.join(BATTERY_FILES)}"}
_PROBE_S, _PROBE_LIMIT_S = 0.5, 10.0
# The other rails, such as the display's and the modem's, would add only noise.
_CPU_RAIL, _MEMORY_RAIL = r"(?i)cpu", r"(?i)ddr|_MEM\b|_MIF\b|_INT\b|_DSU\b|_SLC\b"
# Each range spans less than a factor of 1000, so only one unit can fit it.
_PLAUSIBLE_AMPERES, _PLAUSIBLE_VOLTS = (0.01, 8.0), (2.5, 10.0)


class NoEnergyError(Exception):
    """Its text says why energy cannot be measured, and continues "No energy figure, because"."""


@dataclass(frozen=True)
class Meter:
    source: EnergySource
    files: tuple[str, ...] = ()  # The runner samples these. Without any, Perfetto records.


@dataclass(frozen=True)
class Consumption:
    """The energy that has been used up to each of some times, which count from boot."""

    times_s: Array
    joules: Array
    updates: int  # How often the meter gave a new reading.
    rails: tuple[str, ...] = ()

    def between(self, start_s: float, end_s: float) -> float:
        first, last = np.interp((start_s, end_s), self.times_s, self.joules)
        return float(last - first)


def find_meter(device: Device, state: State) -> Meter:
    """Power rails come first: they lie behind the battery, so charging does not affect them."""
    if device.id == HOST:
        raise NoEnergyError("deploykit reads no power meter on this computer")
    with power_trace(device, _PROBE_LIMIT_S) as trace:
        device.interrupt.sleep(_PROBE_S)
    if _chosen_rails(trace):
        return Meter("power rails")
    has_files = re.fullmatch(r"-?[0-9]+\s+[0-9]+", ask(device, QUESTIONS)["gauge"])
    if not (has_files or (trace.current and state.battery_millivolts)):
        raise NoEnergyError("the device shows neither power rails nor its battery's current")
    require_discharging(state)
    return Meter("battery", BATTERY_FILES if has_files else ())


def require_discharging(state: State) -> None:
    if state.conditions.charging is None:
        raise NoEnergyError("the device does not say whether it is charging")
    if state.conditions.charging:
        raise NoEnergyError(
            "the phone is charging and has no power rails. Unplug it, and use adb over Wi-Fi"
        )


def rail_consumption(trace: PowerTrace) -> Consumption:
    if not (rails := _chosen_rails(trace)):
        raise NoEnergyError("Perfetto recorded no power rails")
    columns = [np.array(points, float).T for points in rails.values()]
    if any((np.diff(totals) < 0).any() for _, totals in columns):
        raise NoEnergyError("the counter of a power rail was reset while it measured")
    times = np.unique(np.concatenate([own for own, _ in columns]))
    first, last = max(own[0] for own, _ in columns), min(own[-1] for own, _ in columns)
    times = times[(first <= times) & (times <= last)]
    microjoules = np.sum([np.interp(times, own, totals) for own, totals in columns], axis=0)
    updates = max(np.count_nonzero(np.diff(totals)) for _, totals in columns)
    return Consumption(times, microjoules / 1e6, int(updates), tuple(rails))


def battery_consumption(current: Points, voltages: Sequence[float]) -> Consumption:
    """`voltages` has one value for each current, or one for all of them."""
    if not current:
        raise NoEnergyError("the battery's current could not be read")
    times, raw = np.array(current, float).T
    # Vendors disagree on the sign of a discharge, but none changes it.
    if raw.min() < 0 < raw.max():
        raise NoEnergyError("the battery was being charged for part of the time")
    amperes = _in_units(np.abs(raw), _PLAUSIBLE_AMPERES, "current")
    watts = amperes * _in_units(np.array(voltages, float), _PLAUSIBLE_VOLTS, "voltage")
    joules = np.concatenate([[0], np.cumsum(watts[1:] * np.diff(times))])
    return Consumption(times, joules, int(np.count_nonzero(np.diff(raw))))


def _chosen_rails(trace: PowerTrace) -> dict[str, Points]:
    """The rails of the CPUs and of memory, or none if the CPUs have none."""
    if not any(re.search(_CPU_RAIL, " ".join(names)) for names in trace.rails):
        return {}
    return {
        names[0]: points
        for names, points in trace.rails.items()
        if any(re.search(pattern, " ".join(names)) for pattern in (_CPU_RAIL, _MEMORY_RAIL))
    }


def _in_units(raw: Array, plausible: tuple[float, float], what: str) -> Array:
    """Linux counts in millionths, but some vendors, Samsung among them, count in thousandths."""
    for scale in (1e-6, 1e-3):
        if plausible[0] <= raw.mean() * scale <= plausible[1]:
            return raw * scale
    raise NoEnergyError(f"the battery reports a {what} of {raw.mean():.0f}, which fits no unit")
