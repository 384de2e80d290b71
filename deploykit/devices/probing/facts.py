"""What a device is, as its own shell tells it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from deploykit.devices.base import Device, printable
from deploykit.devices.host import HOST
from deploykit.devices.probing.clusters import core_files, cores_of, find_clusters, parse_cores
from deploykit.devices.probing.cpuinfo import parse_cpuinfo
from deploykit.devices.sensing.sensors import CPUS, ZONES, Sensor, find_sensors
from deploykit.formats.config.target import (
    HOST_TARGET,
    Cluster,
    Feature,
    Target,
    list_targets,
    load_target,
)
from deploykit.formats.results import DeviceInfo
from deploykit.support.errors import BadInputError

GENERIC_TARGETS = (HOST_TARGET, "arm64-dotprod", "arm64-baseline", "arm32-neon")
_CORE_FILES = (
    "cpufreq/cpuinfo_max_freq",
    "cpufreq/related_cpus",
    "topology/core_siblings_list",
    "cpu_capacity",
)
QUESTIONS = {
    "abis": "getprop ro.product.cpu.abilist",
    "model": "getprop ro.product.model",
    "soc": "getprop ro.soc.model; getprop ro.board.platform",
    "android": "getprop ro.build.version.release",
    "qemu": "getprop ro.kernel.qemu; getprop ro.boot.qemu",
    "hardware": "getprop ro.hardware",
    "machine": "uname -m",
    "board": "cat /proc/device-tree/model",
    "compatible": "cat /proc/device-tree/compatible",
    "present": f"cat {CPUS}/present || cat {CPUS}/possible",
    "online": f"cat {CPUS}/online",
    "allowed": "grep ^Cpus_allowed_list /proc/self/status",
    "cpuinfo": "grep -e ^processor -e '^CPU ' -e ^Features /proc/cpuinfo",
    "files": f"grep -H . {' '.join(f'{CPUS}/cpu*/{name}' for name in _CORE_FILES)} "
    f"{ZONES}/thermal_zone*/type",
}
_LINUX_ABIS = {"aarch64": "arm64-v8a", "armv7l": "armeabi-v7a", "armv8l": "armeabi-v7a"}
_VIRTUAL_HARDWARE = ("goldfish", "ranchu", "cutf_cvm", "vbox86")
_QEMU_BOARD = "linux,dummy-virt"
_LONGEST_NAME = 100
_LOAD_S = 3


@dataclass(frozen=True)
class Facts:
    model: str
    abis: tuple[str, ...]
    features: tuple[Feature, ...]
    cores: int  # Parked ones count too.
    emulated: bool
    socs: tuple[str, ...] = ()
    system: str | None = None
    clusters: tuple[Cluster, ...] = ()
    sensors: tuple[Sensor, ...] = ()
    parked: tuple[int, ...] = ()  # The cores that were offline.
    translated_abis: tuple[str, ...] = ()  # An x86 system runs these in apps, by translation.

    @property
    def native_abis(self) -> str:
        """Says what the device runs, for a message."""
        runs = ", ".join(abi for abi in self.abis if abi != HOST)
        return f"{runs} (and ARM code only by translation)" if self.translated_abis else runs

    def mismatch(self, target: Target) -> str | None:
        """Why this device cannot stand for `target`, if so."""
        if target.abi not in self.abis:
            needs = "is this computer" if target.abi == HOST else f"needs {target.abi}"
            only_64_bit = target.abi == "armeabi-v7a" and "arm64-v8a" in self.abis
            note = " (it is 64-bit only)" if only_64_bit else ""
            return f"target {target.name} {needs}, but the device runs {self.native_abis}{note}"
        if missing := [name for name in target.features if name not in self.features]:
            return f"target {target.name} needs {' and '.join(missing)}, which the CPU lacks"
        return None if self.emulated else self._other_hardware(target)

    def pinned_cores(self, pin: str | None, target: Target, device: str) -> tuple[int, ...]:
        if pin is None or (self.emulated and self.cores == 1):
            return ()
        return cores_of(pin, target.clusters or self.clusters, device)

    def info(self, device: str) -> DeviceInfo:
        described = {name: getattr(self, name) for name in ("emulated", "model", "system", "cores")}
        return DeviceInfo(id=device, soc=next(iter(self.socs), None), **described)

    def _other_hardware(self, target: Target) -> str | None:
        if difference := name_mismatch(target, [self.model], self.socs):
            return difference
        expected, found = (sum(len(it.cores) for it in x) for x in (target.clusters, self.clusters))
        if 0 < expected < found:  # Fewer may only be offline.
            return f"target {target.name} has {expected} cores, but the device has {found}"
        return None


def name_mismatch(target: Target, models: Sequence[str], socs: Sequence[str]) -> str | None:
    """A device that does not say what it is contradicts nothing."""
    for what, globs, said in (
        ("model", target.match.model, models),
        ("SoC", target.match.soc, socs),
    ):
        fits = any(fnmatchcase(it.lower(), glob.lower()) for it in said for glob in globs)
        if globs and said and not fits:
            return (
                f"target {target.name} is the {what} {' or '.join(globs)}, "
                f"but the device's is {said[0]}"
            )
    return None


def ask(device: Device, questions: Mapping[str, str]) -> dict[str, str]:
    """Each command's output, in one round trip; empty where it is missing or refused."""
    script = "; ".join(
        f"echo; echo @{name}; ({command}) 2>/dev/null" for name, command in questions.items()
    )
    return split_answers(device.shell(script, check=False).output, questions)


def run_by(shell: str | None, command: str) -> str:
    """The command as another shell, such as root's, would be given it."""
    return f"{shell} {shlex.quote(command)}" if shell else command


def split_answers(output: str, names: Mapping[str, str] = QUESTIONS) -> dict[str, str]:
    _, *parts = re.split(rf"(?m)^@({'|'.join(names)})$", printable(output))
    return dict.fromkeys(names, "") | {
        name: text.strip() for name, text in zip(parts[::2], parts[1::2], strict=True)
    }


def probe(device: Device) -> Facts:
    return parse_facts(ask(device, QUESTIONS), is_host=device.id == HOST)


def ask_awake(device: Device) -> dict[str, str]:
    """Asks QUESTIONS, under load if cores are parked, so that they wake and show their files.

    That disturbs any measurement, so the caller needs the device's turn.
    """
    said = ask(device, QUESTIONS)
    facts = parse_facts(said, is_host=device.id == HOST)
    if not facts.parked or device.id == HOST:
        return said
    spin = f"timeout {_LOAD_S} sh -c 'while :; do :; done' >/dev/null &"
    numbers = " ".join(map(str, range(facts.cores)))
    loaded = ask(
        device, {"load": f"for core in {numbers}; do {spin} done; sleep {_LOAD_S - 1}"} | QUESTIONS
    )
    device.interrupt.sleep(1)  # The load ends by itself.
    woken = len(parse_facts(loaded, is_host=False).parked) < len(facts.parked)
    return {name: loaded[name] for name in QUESTIONS} if woken else said


def parse_facts(said: Mapping[str, str], *, is_host: bool) -> Facts:
    def name(key: str) -> str:
        return " ".join(said[key][:_LONGEST_NAME].split())

    # Android's list wins over uname: a 64-bit kernel may carry a 32-bit system.
    abis = (name("abis") or _LINUX_ABIS.get(name("machine"), name("machine"))).split(",")
    is_x86 = abis[0].startswith("x86")
    translated = tuple(abi for abi in abis if is_x86 and abi.startswith("arm"))
    native = tuple(abi for abi in abis if abi not in translated)
    cpuinfo = parse_cpuinfo(said["cpuinfo"])
    cores = parse_cores(said["present"]) or cpuinfo.listed
    online = parse_cores(said["online"]) or cores
    # A container on this computer may be confined to a few of its cores.
    allowed = parse_cores(said["allowed"].partition(":")[2]) if is_host else ()
    # A parked core has no frequency now, but gets one when it wakes.
    scaled = cores if core_files(said["files"], "cpufreq/cpuinfo_max_freq") else ()
    return Facts(
        model=name("model") or name("board") or f"Linux {name('machine')}",
        abis=(HOST, *native) if is_host else native,
        features=() if is_x86 else cpuinfo.features(cores),
        cores=len(set(allowed) & set(online)) or len(cores) or 1,
        emulated="1" in said["qemu"].split()
        or said["hardware"] in _VIRTUAL_HARDWARE
        or (not is_host and _QEMU_BOARD in said["compatible"]),
        socs=tuple(filter(None, said["soc"][:_LONGEST_NAME].splitlines())),
        system=f"Android {name('android')}" if said["android"] else None,
        clusters=find_clusters(cores, cpuinfo, said["files"]),
        sensors=find_sensors(scaled, said["files"]),
        parked=tuple(core for core in cores if core not in online),
        translated_abis=translated,
    )


def generic_target(device: str, facts: Facts) -> Target:
    for target in map(load_target, GENERIC_TARGETS):
        if facts.mismatch(target) is None:
            return target
    raise BadInputError(
        f"{device} runs {facts.native_abis}, for which deploykit has no runner.",
        "Use an ARM device, an emulator with an arm64 system image, or `--device virtual`.",
    )


def target_for(device: str, facts: Facts) -> Target:
    """The shipped target that best describes a device for which the user named none."""
    phones = [] if facts.emulated else [it for it in list_targets() if it.match.model]
    return next((it for it in phones if not facts.mismatch(it)), None) or generic_target(
        device, facts
    )
