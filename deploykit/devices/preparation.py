"""Puts a phone into a steady state for measuring, and back afterwards."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from deploykit.devices.base import Device
from deploykit.devices.changes import Changes, changing, restore_settings
from deploykit.devices.clocks import fix_performance, lock_clocks, root_shell
from deploykit.devices.host import HOST
from deploykit.devices.probing.facts import Facts, ask
from deploykit.devices.sensing.conditions import read_state
from deploykit.formats.config.options import BenchOptions
from deploykit.formats.results import Clocks
from deploykit.support.errors import DeviceError

_PERF_HARDEN = "security.perf_harden"
_AWAKE_SETTINGS = {
    "global stay_on_while_plugged_in": 15,  # There is one bit for each kind of charger.
    "system screen_off_timeout": 86_400_000,  # This one, in milliseconds, covers running unplugged.
}


@dataclass(frozen=True)
class Preparation:
    clocks: Clocks | None = None  # None on this computer and on an emulator.
    lacks_fixed_mode: bool = False  # Whether --clocks fixed was asked for in vain.
    # Holding the clocks lowers the frequency limit on purpose. This is what it was before.
    free_limit_percent: float | None = None
    held_cores: frozenset[int] = frozenset()  # Those whose clocks were seen to be held.
    root_shell: str | None = None  # It is set if the clocks are locked.


@contextmanager
def prepared(
    device: Device, facts: Facts, options: BenchOptions, cores: Sequence[int] = ()
) -> Iterator[Preparation]:
    """Call it during a turn on the device. `cores` are the pinned ones, if any."""
    if device.id == HOST:
        if options.clocks == "locked":
            raise DeviceError(
                HOST, "deploykit does not change this computer's clocks.", "Leave --clocks out."
            )
        yield Preparation(lacks_fixed_mode=options.clocks == "fixed")
        return
    restore_settings(device)
    with changing(device) as changes:
        _unlock_counters(device, changes)
        if facts.emulated:
            yield Preparation()
            return
        limit = read_state(device, cores, only=["limits"]).conditions.frequency_limit_percent
        # Waking a phone boosts its clocks, so the limits to restore are read first.
        held = _hold_clocks(device, changes, facts, options, cores)
        if facts.system and options.keep_awake:
            _keep_awake(device, changes)
        yield replace(held, free_limit_percent=limit)


def _unlock_counters(device: Device, changes: Changes) -> None:
    """Android keeps the hardware counters from the shell until this property is cleared."""
    if ask(device, {"value": f"getprop {_PERF_HARDEN}"})["value"] == "1":
        changes.make(f"setprop {_PERF_HARDEN} 0", f"setprop {_PERF_HARDEN} 1")


def _hold_clocks(
    device: Device, changes: Changes, facts: Facts, options: BenchOptions, cores: Sequence[int]
) -> Preparation:
    if options.clocks == "locked":
        shell = root_shell(device)
        held = lock_clocks(device, changes, shell)
        return Preparation("locked", held_cores=held, root_shell=shell)
    # Paced calls, energy and sustained speed are about what the governor does in an app.
    as_in_an_app = options.rate_hz or options.energy_s or options.sustain_s
    wanted = options.clocks or ("free" if as_in_an_app else "fixed")
    if wanted == "fixed" and facts.system and (held := fix_performance(device, changes, cores)):
        return Preparation("fixed", held_cores=held)
    return Preparation("free", lacks_fixed_mode=options.clocks == "fixed")


def _keep_awake(device: Device, changes: Changes) -> None:
    """With its screen off a phone may suspend, and many lower their clocks or park their cores."""
    questions = {name.split()[1]: f"settings get {name}" for name in _AWAKE_SETTINGS}
    answers = ask(device, questions).values()
    for (name, value), before in zip(_AWAKE_SETTINGS.items(), answers, strict=True):
        # A setting that cannot be read could not be restored.
        if re.fullmatch(r"-?[0-9]{1,18}|null", before) and before != str(value):
            undo = f"delete {name}" if before == "null" else f"put {name} {before}"
            changes.make(f"settings put {name} {value}", f"settings {undo}")
    if read_state(device, only=["power"]).conditions.screen_on is False:
        changes.make("input keyevent KEYCODE_WAKEUP", "input keyevent KEYCODE_SLEEP")
