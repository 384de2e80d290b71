"""A device's heat, battery and screen, as far as the shell user may see them."""

import math
import re
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from deploykit.devices.base import Device, printable
from deploykit.devices.probing.facts import ask, run_by
from deploykit.devices.sensing.sensors import cpufreq_listing, cpufreq_values, plausible_c
from deploykit.formats.results import Conditions

QUESTIONS = {
    "thermal": "dumpsys thermalservice",
    "battery": "dumpsys battery",
    "power": "dumpsys power | grep -e Wakefulness -e mLowPowerModeEnabled -e 'Battery Saver is'",
    "limits": cpufreq_listing("scaling_max_freq", "cpuinfo_max_freq"),
}
_READING = re.compile(r"Temperature\{mValue=([^,]+), mType=(-?\d+),.*mStatus=(\d)\}")
_CPU_AND_SKIN = ("0", "3")
_POWER_PERIOD_S = 5.0
_LOGGED_READINGS = 60
_START_S = 120  # The job may need this long to load its model and warm up.
_LARGEST_LOG_BYTES = 16 << 20


@dataclass(frozen=True)
class Thermal:
    """What Android's thermal service says."""

    status: int | None
    temperature_c: float | None
    # Android's status follows only the skin, so this also covers the status of each CPU sensor.
    throttling: bool


@dataclass(frozen=True)
class State:
    conditions: Conditions
    throttling: bool  # By the thermal service.
    frequency_limits: Mapping[int, int]
    battery_millivolts: float | None


class StateReader:
    """Reads the state between rounds. `dumpsys power` is slow, so it is not asked every time."""

    def __init__(
        self, device: Device, cores: Sequence[int] = (), root_shell: str | None = None
    ) -> None:
        self._device, self._cores = device, cores
        # Up to Android 13, only root may read the limit of the first cluster.
        self._questions = QUESTIONS | {"limits": run_by(root_shell, QUESTIONS["limits"])}
        self._said: dict[str, str] = {}
        self._power_due = 0.0

    def read(self) -> State:
        questions = dict(self._questions)
        if time.monotonic() < self._power_due:
            del questions["power"]
        else:
            self._power_due = time.monotonic() + _POWER_PERIOD_S
        self._said |= ask(self._device, questions)
        return parse_state(self._said, self._cores)


def read_state(device: Device, cores: Sequence[int] = (), only: Sequence[str] = ()) -> State:
    """With `only`, just those of the QUESTIONS are asked, and the rest of the state is unknown."""
    said = ask(device, {name: QUESTIONS[name] for name in only or QUESTIONS})
    return parse_state(dict.fromkeys(QUESTIONS, "") | said, cores)


@contextmanager
def thermal_log(device: Device, duration_s: float) -> Iterator[list[tuple[float, Thermal]]]:
    """Asks the thermal service at intervals, and lists (uptime, reading) when the block ends."""
    folder = device.temporary_path()
    place, period_s = shlex.quote(folder), math.ceil(duration_s / _LOGGED_READINGS)
    # The loop ends when its folder is removed, or by itself if the host is gone.
    loop = (
        f"left={math.ceil((duration_s + _START_S) / period_s)}; "
        f"while [ -d {place} ] && [ $left -gt 0 ]; do left=$((left - 1)); "
        f'read now _ </proc/uptime; echo "@$now"; {QUESTIONS["thermal"]}; sleep {period_s}; done'
    )
    # mksh holds its terminal open, and with it adb's connection, unless it has a session of its
    # own. Every Android with a thermal service has setsid.
    detached = f"trap '' HUP; setsid sh -c {shlex.quote(loop)} >>{place}/log 2>&1 </dev/null &"
    readings: list[tuple[float, Thermal]] = []
    try:
        device.shell(
            f"[ -d {place} ] && exit; mkdir -p {place} && : >{place}/log || exit; {detached}"
        )
        yield readings
        text = printable(device.pull(f"{folder}/log", _LARGEST_LOG_BYTES).decode(errors="replace"))
        _, *parts = re.split(r"(?m)^@([0-9]{1,12}\.[0-9]{1,9})$", text)
        readings += zip(map(float, parts[::2]), map(parse_thermal, parts[1::2]), strict=True)
    finally:
        device.clean_up(f"rm -rf {place}")


def parse_state(said: Mapping[str, str], cores: Sequence[int] = ()) -> State:
    """If `cores` are given, the frequency limits of the others are left out."""
    thermal, battery = parse_thermal(said["thermal"]), _battery_values(said["battery"])
    level = 100 * _float(battery.get("level")) / (_float(battery.get("scale", "100")) or 100)
    sources = [value for key, value in battery.items() if key.endswith(" powered")]
    millivolts = _float(battery.get("voltage"))
    limits = {
        core: values[0]
        for core, values in cpufreq_values(said["limits"], "scaling_max_freq").items()
        if core in cores or not cores
    }
    tops = cpufreq_values(said["limits"], "cpuinfo_max_freq")
    shares = [limit / tops[core][0] for core, limit in limits.items() if tops.get(core, [0])[0]]
    hidden = [core for core in tops if core not in limits and (core in cores or not cores)]
    if hidden and min(shares, default=1) >= 1:
        shares = []  # The core whose limit is hidden may be the limited one.
    # Samsung's Android 11 prints the name of the getter.
    awake = re.search(r"(?m)^\s*(?:mWakefulness|getWakefulnessLocked\(\))=(\w+)", said["power"])
    # The first form is that of Android 8 and earlier.
    saver = re.search(r"(?:mLowPowerModeEnabled=|Battery Saver is currently: )(\w+)", said["power"])
    conditions = Conditions(
        thermal_status=thermal.status,
        temperature_c=thermal.temperature_c,
        battery_percent=level if 0 <= level <= 100 else None,
        battery_c=plausible_c(_float(battery.get("temperature")) / 10),
        charging="true" in sources if sources else None,
        screen_on=awake[1] in ("Awake", "Dreaming") if awake else None,
        battery_saver=saver[1] not in ("false", "OFF") if saver else None,
        frequency_limit_percent=round(100 * min(*shares, 1), 1) if shares else None,
    )
    return State(conditions, thermal.throttling, limits, millivolts if millivolts > 0 else None)


def parse_thermal(dump: str) -> Thermal:
    found = re.search(r"(?m)^\s*Thermal Status: ([0-6])\s*$", dump)
    # Without a HAL the status never changes, and `cmd thermalservice override-status` fakes it.
    is_real = not re.search(r"HAL Ready: false|IsStatusOverride: true", dump)
    status = int(found[1]) if found and is_real else None
    # The cached readings that come first are stale.
    current = re.search(r"(?m)^Current temperatures from HAL:\n((?:[ \t].*\n?)*)", dump)
    sensors = [
        (degrees, int(severity))
        for text, kind, severity in _READING.findall(current[1] if current else "")
        if kind in _CPU_AND_SKIN and (degrees := plausible_c(_float(text)))
    ]
    return Thermal(
        status=status,
        temperature_c=max((degrees for degrees, _ in sensors), default=None),
        throttling=bool(status) or any(severity for _, severity in sensors),
    )


def _battery_values(dump: str) -> dict[str, str]:
    values = dict(re.findall(r"(?m)^\s*(.+?): (.*)$", dump))
    return {} if "UPDATES STOPPED" in dump or values.get("present") == "false" else values


def _float(text: str | None) -> float:
    with suppress(ValueError):
        return float(text or "")
    return float("nan")
