"""Notices throttling between rounds, also where Android's thermal status does not show it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from deploykit.devices.probing.facts import Facts
from deploykit.devices.runner.protocol import Measurement
from deploykit.devices.sensing.conditions import State
from deploykit.devices.sensing.sensors import Sensor, frequency_sensors
from deploykit.formats.results import Sign

LOWERED_LIMIT = 0.97  # A frequency limit under this share of its first value has been lowered.
SLOWER = 1.1  # AndroidX takes the same slowdown of a fixed workload for throttling.
# A governor gives a core all that its limit allows once it has been this busy for about 0.2 s,
# which is this many of the runner's samples.
_BUSY_SHARE, _BUSY_SAMPLES = 0.9, 4


def calibration_core(facts: Facts, pinned: Sequence[int], *, is_host: bool) -> int | None:
    """The fastest core in use, which is the first to be throttled.

    There is none on an emulator, nor on this computer, whose clock moves with its other work.
    """
    if facts.emulated or is_host:
        return None
    slowest_first = [core for cluster in facts.clusters for core in cluster.cores]
    used = [core for core in slowest_first if core in pinned or not pinned]
    return (used or pinned or range(facts.cores))[-1]


class Throttling:
    """Compares a device with how it was at first."""

    def __init__(self, sensors: Sequence[Sensor] = (), pinned: Sequence[int] = ()) -> None:
        self._sensors = frequency_sensors(sensors, pinned)
        self._best_frequencies: dict[int, int] = {}
        self._has_slowed = False  # Whether a core with a hidden limit did so in the last round.
        self._first_limits: dict[int, int] = {}
        self.usual_calibration_ns: int | None = None
        self._signs: dict[Sign, bool] = {}

    @property
    def signs(self) -> tuple[Sign, ...]:
        """What says at present that the device is throttling."""
        return tuple(sign for sign, seen in self._signs.items() if seen)

    def note_state(self, state: State) -> None:
        # A parked core shows no limit until it wakes.
        self._first_limits = {**state.frequency_limits, **self._first_limits}
        self._signs["thermal status"] = state.throttling
        self._signs["frequency limit"] = self._has_slowed or any(
            limit < LOWERED_LIMIT * self._first_limits[core]
            for core, limit in state.frequency_limits.items()
        )
        self._has_slowed = False  # Only another round can show whether that lasts.

    def note_measurement(self, measurement: Measurement) -> None:
        # Some chips lower their clocks in hardware, which only the calibration loop shows.
        usual = self.usual_calibration_ns or measurement.calibration_before_ns
        latest, self.usual_calibration_ns = measurement.calibration_after_ns, usual
        self._signs["calibration loop"] = bool(usual and latest and latest > SLOWER * usual)
        # Where the shell may not read a core's limit, its frequency under full load stands in.
        for core in self._sensors.keys() - self._first_limits.keys():
            seen = list(_busy_frequencies(measurement, core, self._sensors[core]))
            if len(seen) >= _BUSY_SAMPLES:
                best = max(*seen, self._best_frequencies.get(core, 0))
                self._best_frequencies[core] = best
                self._has_slowed |= max(seen[-_BUSY_SAMPLES:]) < LOWERED_LIMIT * best


def _busy_frequencies(measurement: Measurement, core: int, sensor: int) -> Iterator[int]:
    """The core's frequency in each sample before which it was fully busy."""
    for before, after in pairwise(measurement.samples):
        old, new = (
            each.cores[core] if core < len(each.cores) else None for each in (before, after)
        )
        if old and new and new.busy - old.busy > _BUSY_SHARE * (new.total - old.total):
            yield from filter(None, after.sensors[sensor : sensor + 1])
