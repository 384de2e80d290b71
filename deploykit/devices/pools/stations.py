"""Devices that are known by name, each lent to one task at a time."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from deploykit.devices.base import Device
from deploykit.devices.discovery import default_device, open_device
from deploykit.devices.pools.pool import Leased, NoDeviceError
from deploykit.devices.probing.facts import Facts, probe, target_for
from deploykit.devices.virtual.machine import VIRTUAL, virtual_phone
from deploykit.formats.config.target import Target, load_target
from deploykit.support.errors import BadInputError, DeviceError
from deploykit.support.interrupts import POLL_S, Interrupt

_REMEDY = "Choose a --target that fits, or leave it out so that the device is probed."


@dataclass(frozen=True, eq=False)
class Station:
    id: str
    connect: Callable[[], Device]
    facts: Facts | None = None  # A virtual phone is still booting, so it has only `cpu`.
    cpu: str | None = None
    failure: DeviceError | None = None

    def mismatch(self, target: Target) -> str | None:
        if self.cpu and target.emulated_cpu != self.cpu:
            which = "another" if target.emulated_cpu else "no"
            return f"target {target.name} has {which} emulated_cpu"
        return self.facts.mismatch(target) if self.facts else None


class Fleet:
    """A pool of stations. A fleet of a single station never substitutes another device."""

    def __init__(self, name: str, stations: Sequence[Station]) -> None:
        self.name, self.stations = name, stations
        self._busy: set[Station] = set()
        self._changed = threading.Condition()

    @contextmanager
    def lease(
        self, target: Target, avoid: Collection[str], interrupt: Interrupt
    ) -> Iterator[Leased]:
        fitting = [
            station
            for station in self.stations
            if not (station.failure or station.id in avoid or station.mismatch(target))
        ]
        if not fitting:
            raise self._nothing_for(target)
        with self._changed:
            while not (free := [station for station in fitting if station not in self._busy]):
                self._changed.wait(POLL_S)
                interrupt.check()
            self._busy.add(station := free[0])
        try:
            with station.connect() as device:
                device.interrupt = interrupt
                facts = station.facts or probe(device)
                # A virtual phone can only be checked now that it has booted.
                if difference := facts.mismatch(target):
                    raise DeviceError(
                        station.id,
                        f"{difference}.",
                        "Set a newer emulated_cpu in the target's file.",
                    )
                yield device, facts
        finally:
            with self._changed:
                self._busy.remove(station)
                self._changed.notify_all()

    def _nothing_for(self, target: Target) -> NoDeviceError:
        reasons = [
            station.failure.message.rstrip(".")
            if station.failure
            else f"{station.id}: {station.mismatch(target)}"
            for station in self.stations[:5]
        ]
        return NoDeviceError(
            self.name,
            f"no device fits target {target.name} ({'; '.join(reasons) or 'it is empty'}).",
            "Add one to the pool; `deploykit devices` lists what is reachable.",
        )


def probed_stations(routes: Mapping[str, Callable[[], Device]]) -> list[Station]:
    def visit(name: str) -> Station:
        try:
            with routes[name]() as device:
                return Station(name, routes[name], probe(device))
        except DeviceError as error:
            return Station(name, routes[name], failure=error)

    with ThreadPoolExecutor(max(1, len(routes))) as threads:
        return list(threads.map(visit, routes))


def named_stations(
    names: Sequence[str], targets: Sequence[Target], stack: ExitStack
) -> list[Station]:
    """Opens the named devices.

    For `virtual`, one phone for each emulated CPU boots in the background. `stack` stops them.
    """
    stations = []
    by_cpu = {target.emulated_cpu: target for target in targets}
    for cpu, target in by_cpu.items():
        if cpu and VIRTUAL in names:
            phone = stack.enter_context(virtual_phone(target))
            stations.append(Station(phone.id, phone.connect, cpu=cpu))
    return stations + probed_stations(
        {name: partial(open_device, name) for name in names if name != VIRTUAL}
    )


def assign(
    devices: Sequence[str],
    targets: Sequence[Target],
    stack: ExitStack,
    *,
    spare_devices: bool = False,
) -> list[tuple[Station, Target]]:
    """Pairs each device with every target that fits it.

    Without targets, each device gets the target that probing it finds. A device that fits none is
    refused, unless `spare_devices` is set, as it is for a shard.
    """
    names, presumed = devices or [default_device()], targets or [load_target()]
    emulated = any(target.emulated_cpu for target in presumed)
    if VIRTUAL in names and not (spare_devices or emulated):
        raise BadInputError(
            f"{VIRTUAL} does not fit: target {presumed[0].name} has no emulated_cpu.", _REMEDY
        )
    stations, pairs = named_stations(names, presumed, stack), []
    for station in stations:
        wanted = (
            [target_for(station.id, station.facts)] if station.facts and not targets else presumed
        )
        reasons = [station.mismatch(target) for target in wanted]
        if all(reasons) and not spare_devices:
            raise BadInputError(
                f"{station.id} does not fit: {'; '.join(map(str, reasons))}.", _REMEDY
            )
        pairs += [
            (station, target) for target, reason in zip(wanted, reasons, strict=True) if not reason
        ]
    for target in targets:
        if all(served != target for _, served in pairs):
            said = "; ".join(dict.fromkeys(str(station.mismatch(target)) for station in stations))
            raise BadInputError(
                f"No device fits: {said}.",
                "Add a --device for that target, or leave the target out.",
            )
    return pairs
