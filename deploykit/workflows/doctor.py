"""`deploykit doctor`: what this computer has, what it lacks, and the command that mends each."""

import os
import platform
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from deploykit.devices.adb.keys import load_keys, own_key_path
from deploykit.devices.runner.api import prebuilt_runner
from deploykit.devices.runner.compile import COMPILERS
from deploykit.formats.backend import DEFAULT_BACKEND
from deploykit.formats.config.target import Abi
from deploykit.support.errors import BadInputError, DeploykitError, SetupError
from deploykit.support.files import cache_dir
from deploykit.support.tools import find_tool, run_tool
from deploykit.support.versions import require_versions
from deploykit.workflows.diagnosis import Check, Diagnosis
from deploykit.workflows.selftest.api import self_test
from deploykit.workflows.selftest.judgement import judge
from deploykit.workflows.selftest.recording import read_recording

_LEAST_FREE_BYTES = 2 << 30
_OLDEST_GCC = 11


def doctor(
    device: str | None = None,
    *,
    output: Path | str | None = None,
    artifact: Path | str | None = None,
    replay: Path | str | None = None,
) -> Diagnosis:
    """Checks this computer, or else tests `device`; an empty name means the one attached phone.

    That test runs `artifact`, or a small model of its own, and is recorded in `output`. `replay`
    judges such a recording again.
    """
    if device is not None and replay:
        raise BadInputError("A replay uses no device.", "Give either --device or --replay.")
    if device is not None:
        paths = (Path(path) if path else None for path in (output, artifact))
        return self_test(device, *paths)
    if output or artifact:
        raise BadInputError("-o and --artifact are for testing a device.", "Add --device.")
    return judge(read_recording(Path(replay))) if replay else _check_computer()


def _check_computer() -> Diagnosis:
    checks = []
    for name, purpose, examine in _examinations():
        try:
            checks.append(Check(name, purpose, examine()))
        except DeploykitError as error:
            checks.append(Check(name, purpose, None, error.message, error.remedy))
    return Diagnosis((*checks, _emulator()))


def _emulator() -> Check:
    """Everything else works without it, so its absence is no failure."""
    name, purpose = "user-mode QEMU", "verifying fp16 on ARM, and estimated times"
    try:
        return Check(name, purpose, _program("qemu-aarch64", "qemu-user"))
    except SetupError as error:
        return Check(
            name, purpose, None, unavailable=f"{error.message} On Linux, install qemu-user."
        )


def _examinations() -> Iterator[tuple[str, str, Callable[[], str]]]:
    yield "cache", "everything", _cache
    yield "exporter", "check, export and tune", _exporter
    linux = platform.system() == "Linux"
    yield "adb", "phones over USB", partial(_program, "adb", "adb")
    yield "adb key", "phones over TCP, and STF", _key
    for abi in COMPILERS:
        if linux or abi != "host":
            yield f"{abi} runner", f"measuring as {abi}", partial(_runner, abi)
    if linux:
        yield (
            "QEMU",
            "the virtual phone",
            partial(_program, "qemu-system-aarch64", "qemu-system-arm"),
        )
        yield "cpio", "the virtual phone", partial(_program, "cpio", "cpio")
        yield "mmdebstrap", "the virtual phone, and arm32", _mmdebstrap


def _exporter() -> str:
    return ", ".join(f"{name} {version}" for name, version in require_versions().items())


def _program(name: str, package: str) -> str:
    mac = platform.system() == "Darwin"
    install = "brew install android-platform-tools" if mac else f"sudo apt install {package}"
    path = find_tool(name, install)
    said = run_tool(path, "--version", failure=f"{path} does not start.", remedy=f"Run: {install}.")
    version = re.search(r"\d+(\.\d+)+(?!\S*\))", said)
    return version[0] if version else path


def _file(path: str, package: str) -> None:
    if not Path(path).exists():
        raise SetupError(f"{path} is missing.", f"Install it with: sudo apt install {package}")


def _mmdebstrap() -> str:
    _file("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring")
    return _program("mmdebstrap", "mmdebstrap")


def _runner(abi: Abi) -> str:
    if bundle := prebuilt_runner(abi, DEFAULT_BACKEND):
        return str(bundle.folder)
    if platform.system() != "Linux":
        raise SetupError(
            "No runner is installed, and only Linux can build one.",
            "Install a released wheel, or run `deploykit runner import FILE`.",
        )
    compiler = COMPILERS[abi]
    version = _program(compiler.command, compiler.package)
    if version[0].isdecimal() and int(version.partition(".")[0]) < _OLDEST_GCC:
        raise SetupError(f"{compiler.command} {version} is too old.", f"Install GCC {_OLDEST_GCC}.")
    for tool in ("cmake", "ninja"):
        find_tool(tool, f"pip install {tool}")
    _file("/usr/include/nlohmann/json.hpp", "nlohmann-json3-dev")
    if abi == "armeabi-v7a":
        _file("/usr/bin/flatc", "flatbuffers-compiler")
        _file("/usr/include/flatbuffers/flatbuffers.h", "libflatbuffers-dev")
    return f"{compiler.command} {version}"


def _key() -> str:
    if not own_key_path().exists():
        return "none yet; one is made on first use"
    return f"{len(load_keys())} key(s), the first in {own_key_path()}"


def _cache() -> str:
    remedy = "Free some space, or: export DEPLOYKIT_CACHE=/another/folder"
    try:
        folder = cache_dir()
    except OSError as error:
        raise SetupError(f"{error.filename} cannot be made: {error.strerror}.", remedy) from error
    free = shutil.disk_usage(folder).free
    if not os.access(folder, os.W_OK) or free < _LEAST_FREE_BYTES:
        raise SetupError(f"{folder} is read-only, or has under 2 GB free.", remedy)
    return f"{folder}, {free / 1e9:.0f} GB free"
