"""The files of a device that the runner samples while it measures."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

from deploykit.support.documents import Record

CPUS, ZONES = "/sys/devices/system/cpu", "/sys/class/thermal"
_CHIP_ZONE = re.compile(r"(?i)cpu|soc|big|mid|little|tsens|pkg|apc")
_SKIN_ZONE = re.compile(r"(?i)skin|quiet")
# Vendors also register battery limits as thermal zones. `soc` and `socd` are the state of charge,
# a Pixel's `ocp_cpu1` is a current, and `gpu-skin-avg` is a computed control value.
# `soc_thermal` and `soc_max` are temperatures.
_NO_TEMPERATURE = re.compile(
    r"(?i)(^|[-_])socd?(-step|-lvl\d)?$|ocp|bcl|[iv]bat|vph|droop|skin-avg"
)
_MAX_ZONES, _MAX_SKIN_ZONES = 6, 2  # Some sensors take a millisecond to read.
_PLAUSIBLE_C = (1, 150)


class Sensor(Record):
    kind: Literal["frequency", "limit", "temperature"]
    name: str
    path: str

    def value(self, raw: int | None) -> float | None:
        """In MHz or °C. Vendors count heat in degrees, in tenths or in thousandths."""
        if raw is None or raw <= 0:
            return None
        if self.kind != "temperature":
            return raw / 1000
        return plausible_c(raw / (1000 if raw >= 1000 else 10 if raw >= 150 else 1))


def plausible_c(degrees: float) -> float | None:
    return degrees if _PLAUSIBLE_C[0] <= degrees <= _PLAUSIBLE_C[1] else None


def find_sensors(cores: Iterable[int], files: str) -> tuple[Sensor, ...]:
    """`cores` are those with frequency scaling. `files` has `grep -H` of each zone's type."""
    listed = re.findall(rf"(?m)^{ZONES}/thermal_zone(\d{{1,4}})/type:(.*)$", files)
    zones = sorted((int(zone), name) for zone, name in listed if not _NO_TEMPERATURE.search(name))
    skin = [zone for zone in zones if _SKIN_ZONE.search(zone[1])][:_MAX_SKIN_ZONES]
    chip = [zone for zone in zones if _CHIP_ZONE.search(zone[1]) and zone not in skin]
    frequencies = [
        Sensor(kind="frequency", name=f"core {core}", path=cpufreq_file(core, "scaling_cur_freq"))
        for core in sorted(cores)
    ]
    temperatures = [
        Sensor(kind="temperature", name=name[:40], path=f"{ZONES}/thermal_zone{zone}/temp")
        for zone, name in sorted([*skin, *_spread(chip, _MAX_ZONES - len(skin))])
    ]
    return (*frequencies, *temperatures)


def frequency_sensors(sensors: Sequence[Sensor], pinned: Sequence[int]) -> dict[int, int]:
    """For each core that may be used, the index of the sensor of its frequency."""
    found = (
        (int(sensor.name.removeprefix("core ")), index)
        for index, sensor in enumerate(sensors)
        if sensor.kind == "frequency"
    )
    return {core: index for core, index in found if core in pinned or not pinned}


def limit_sensor(core: int) -> Sensor:
    """The highest frequency that a core may use at present, which thermal management lowers."""
    path = cpufreq_file(core, "scaling_max_freq")
    return Sensor(kind="limit", name=f"core {core} limit", path=path)


def cpufreq_file(core: int | str, name: str) -> str:
    return f"{CPUS}/cpu{core}/cpufreq/{name}"


def cpufreq_listing(*names: str) -> str:
    """The command that prints these files of every core."""
    return f"grep -H . {' '.join(cpufreq_file('*', name) for name in names)}"


def cpufreq_values(listing: str, name: str) -> dict[int, tuple[int, ...]]:
    """The numbers in each core's file of that name, from the output of `cpufreq_listing`."""
    path = cpufreq_file(r"(\d{1,3})", name)
    found = re.findall(rf"(?m)^{path}:([0-9]{{1,10}}(?: [0-9]{{1,10}})*) *$", listing)
    return {int(core): tuple(map(int, text.split())) for core, text in found}


def _spread(zones: Sequence[tuple[int, str]], count: int) -> list[tuple[int, str]]:
    """Picks from the whole list, because its first zones often all belong to the little cores."""
    if len(zones) <= count:
        return list(zones)
    return [zones[index * (len(zones) - 1) // (count - 1)] for index in range(count)]
