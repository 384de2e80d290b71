"""Runs the peers' aarch64 wheels under user-mode QEMU, in Debian's Python for arm64.

Each setting has a process of its own, so one that crashes loses no other.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
from peers import Setting, unpacked_wheel

from deploykit.devices.emulator.process import Emulator
from deploykit.devices.emulator.trace import Counts
from deploykit.support.debian import unpack_packages
from deploykit.support.files import cached_folder, scratch_dir
from deploykit.support.tensors import Array

SCRIPT = Path(__file__).with_name("peer_runtimes.py")
_PYTHON = "3.13"
_LIBRARIES, _LOADER = "usr/lib/aarch64-linux-gnu", "ld-linux-aarch64.so.1"
_PLATFORMS = ("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")

Outputs = tuple[list[Array], list[Array]]  # Those of the first call and of the second.


class RunError(Exception):
    pass


@dataclass(frozen=True)
class _PeerEmulator(Emulator):
    """ncnn learns about the core in other ways than XNNPACK does."""

    def _describe_machine(self, root: Path) -> None:
        super()._describe_machine(root)
        # ncnn reads the core's features from /proc/self/auxv, which QEMU garbles if the loader is
        # the command. ncnn would then use neither fp16 nor dot products, so QEMU finds it here.
        (root / "lib").mkdir()
        (root / "lib" / _LOADER).symlink_to(_arm_python() / _LIBRARIES / _LOADER)
        # It also sizes its tiles by the caches, which would otherwise be the host's.
        for index, kib in enumerate(self.core.cache_kib):
            (folder := root / f"sys/devices/system/cpu/cpu0/cache/index{index}").mkdir(parents=True)
            kind = "Unified" if index else "Data"
            facts = {"level": index + 1, "type": kind, "size": f"{kib}K", "shared_cpu_map": 1}
            for name, fact in facts.items():
                (folder / name).write_text(f"{fact}\n")


def run_on_arm(
    emulator: Emulator, package: str, setting: Setting, inputs: Sequence[Sequence[Array]]
) -> tuple[Counts, Outputs]:
    """Calls the model on two inputs, and counts the second call."""
    root = _arm_python()
    python = root / f"usr/bin/python{_PYTHON}"
    environment = {
        "LD_LIBRARY_PATH": str(root / _LIBRARIES),
        "PYTHONHOME": str(root / "usr"),
        "PYTHONPATH": f"{_arm_wheel('numpy')}:{_arm_wheel(package)}",
        "PYTHONHASHSEED": "0",
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
    with scratch_dir() as scratch:
        done, trace = _PeerEmulator(emulator.core, emulator.abi).trace(
            [python, *_arguments(scratch, setting, inputs)], environment=environment
        )
        duration_ns, outputs = _results(scratch, done.output)
    return trace.counts(duration_ns), outputs


def run_on_host(setting: Setting, inputs: Sequence[Sequence[Array]]) -> Outputs:
    with scratch_dir() as scratch:
        command = [sys.executable, *_arguments(scratch, setting, inputs)]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        return _results(scratch, done.stdout + done.stderr)[1]


def _arguments(folder: Path, setting: Setting, inputs: Sequence[Sequence[Array]]) -> list[str]:
    for index in range(2):
        np.savez(folder / f"input{index}.npz", *inputs[index])
    return [str(SCRIPT), str(folder), str(setting.file()), json.dumps(setting.options)]


def _results(folder: Path, log: str) -> tuple[int, Outputs]:
    if not (folder / "outputs.npz").exists():
        # The runtimes print their reason before Python's traceback, whose frames are indented.
        lines = [line for line in log.splitlines() if not line.startswith((" ", "Traceback"))]
        raise RunError("; ".join(filter(None, lines))[-200:] or "it crashes")
    duration_ns, *outputs = np.load(folder / "outputs.npz").values()
    half = len(outputs) // 2
    return int(duration_ns), (outputs[:half], outputs[half:])


def _arm_python() -> Path:
    def fetch(folder: Path) -> None:
        with scratch_dir() as root:
            unpack_packages((f"python{_PYTHON}", "libstdc++6"), "arm64", root)
            shutil.copytree(root / "usr", folder / "usr", symlinks=True)

    return cached_folder(f"benchmark/python-{_PYTHON}", fetch)


def _arm_wheel(package: str) -> Path:
    """Fetches a package in the version that is installed on the host."""
    platforms = (f"--platform={platform}" for platform in _PLATFORMS)
    return unpacked_wheel(
        package, metadata.version(package), f"--python-version={_PYTHON}", *platforms
    )
