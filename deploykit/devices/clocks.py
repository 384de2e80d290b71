"""Keeps the cores' clocks steady, through Android's fixed-performance mode or as root."""

import re
from collections.abc import Sequence

from deploykit.devices.base import Device
from deploykit.devices.changes import Changes
from deploykit.devices.probing.facts import ask, run_by
from deploykit.devices.sensing.sensors import cpufreq_file, cpufreq_listing, cpufreq_values
from deploykit.support.errors import DeviceError

_FIXED_MODE = "cmd power set-fixed-performance-mode-enabled"
_FIXED_MODE_DELAY_S = 0.5  # The power HAL applies the mode after the command has returned.
_LIMIT_DELAY_S = 1.0  # Newer kernels apply a limit a moment after it is written.
# A phone can keep up half of its top frequency without throttling. AndroidX locks to the same.
_LOCKED_SHARE = 0.5
# These start a shell after `adb root`, on a userdebug build, and with Magisk.
_ROOT_SHELLS = {"adbd": "sh -c", "userdebug": "su 0 sh -c", "magisk": "su -c"}
_LOW, _HIGH, _NOW = "scaling_min_freq", "scaling_max_freq", "scaling_cur_freq"
_TOP, _STEPS, _DOMAIN = "cpuinfo_max_freq", "scaling_available_frequencies", "related_cpus"


def fix_performance(device: Device, changes: Changes, pinned: Sequence[int]) -> frozenset[int]:
    """Turns on Android's mode, and returns the cores whose clocks it is seen to hold.

    The mode needs Android 11 and the vendor's support, and some vendors accept it and do nothing.
    Unless it holds every core that may be used, it is turned off again and no core is returned.
    """
    (low_before,) = _read(device, _LOW)
    # The command prints nothing if it was accepted. Some releases refuse it with an exit code of 0.
    enable = f'said=$({_FIXED_MODE} true 2>&1) && [ -z "$said" ]'
    if not changes.make(enable, f"{_FIXED_MODE} false"):
        return frozenset()
    device.interrupt.sleep(_FIXED_MODE_DELAY_S)
    low, high, now, top = _read(device, _LOW, _HIGH, _NOW, _TOP)

    def is_held(core: int) -> bool:
        if core not in low:
            return False
        if core in high:
            return low[core] == high[core]
        # Up to Android 13 the shell may not read the first cluster's upper limit. Then the lower
        # one must have risen, and the clock must be at it. The rounds show whether it stays there.
        return low[core] > low_before.get(core, low[core]) and now.get(core) == low[core]

    used = frozenset(core for core in top if core in pinned or not pinned)
    if used and all(map(is_held, used)):
        return used
    changes.undo_last()
    return frozenset()


def lock_clocks(device: Device, changes: Changes, shell: str) -> frozenset[int]:
    """Sets each core's lowest and highest frequency to the same value, and returns those cores.

    `shell` is from `root_shell`. Thermal protection stays.
    """
    low, high, top, steps, domains = _read(device, _LOW, _HIGH, _TOP, _STEPS, _DOMAIN, shell=shell)
    if not top:
        raise _not_locked(device, "it shows no frequency limits")
    if hidden := top.keys() - (low.keys() & high.keys()):
        raise _not_locked(device, f"it does not show the frequency limits of core {min(hidden)}")
    # The cores of one frequency domain share their files, so one of them stands for all.
    first_cores = {domains.get(core, (core,)): core for core in sorted(top, reverse=True)}
    for core in sorted(first_cores.values()):
        least = top[core][0] * _LOCKED_SHARE
        chosen = min((step for step in steps.get(core, ()) if step >= least), default=top[core][0])
        lock, undo = _set(core, chosen, chosen), _set(core, low[core][0], high[core][0])
        changes.make(run_by(shell, lock), run_by(shell, undo))
    device.interrupt.sleep(_LIMIT_DELAY_S)
    low, high = _read(device, _LOW, _HIGH, shell=shell)
    if loose := [core for core in sorted(low) if low[core] != high.get(core)]:
        raise _not_locked(device, f"its kernel or a vendor's service overrides core {loose[0]}")
    return frozenset(low.keys() & top.keys())  # A core may have been parked meanwhile.


def root_shell(device: Device) -> str:
    """The words that run a quoted command as root."""
    for name, shell in _ROOT_SHELLS.items():
        status = ask(device, {name: f"{shell} 'cat /proc/self/status'"})[name]
        if re.search(r"(?m)^Uid:\s+0\s", status):
            return shell
    raise _not_locked(device, "that needs root")


def _set(core: int, low: int, high: int) -> str:
    """Old kernels refuse a lower limit above the upper one, so one order or the other works."""
    steps = ((_HIGH, high), (_LOW, low), (_HIGH, high))
    return "; ".join(f"echo {value} >{cpufreq_file(core, name)}" for name, value in steps)


def _read(
    device: Device, *names: str, shell: str | None = None
) -> list[dict[int, tuple[int, ...]]]:
    listing = ask(device, {"files": run_by(shell, cpufreq_listing(*names))})["files"]
    return [cpufreq_values(listing, name) for name in names]


def _not_locked(device: Device, reason: str) -> DeviceError:
    return DeviceError(
        device.id,
        f"its clocks cannot be locked: {reason}.",
        "Leave --clocks out, and Android's fixed-performance mode is used where it exists.",
    )
