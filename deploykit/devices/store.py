"""Content-addressed files on a device: pushed once, checked by hash, placed atomically."""

import os
import re
import shlex
import uuid
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from deploykit.devices.base import COMMAND_TIMEOUT_S, Device
from deploykit.errors import BadInputError, DeviceError
from deploykit.files import combined_digest, sha256_of
from deploykit.progress import step

_DEFAULT_CAP_MB, _CAP_VARIABLE = 2000, "DEPLOYKIT_STORE_MB"
_SLOWEST_HASH_BYTES_PER_S = 200_000
_ANNOUNCED_BYTES = 1_000_000
_SPARE_BYTES = 4 << 20  # For the job and result files.
_ENTRY = "[0-9a-f]{24}"  # Nothing by any other name is ever deleted.


class Store:
    def __init__(self, device: Device) -> None:
        self._device, self._root = device, f"{device.root}/store"
        self._in_use: set[str] = set()

    def put(self, files: Mapping[str, Path], description: str) -> str:
        """Return a folder on the device that holds exactly these files under these names."""
        digests = {name: _digest(path) for name, path in files.items()}
        entry = combined_digest(digests)
        folder = f"{self._root}/{entry}"
        if entry in self._in_use:
            return folder
        present = self._digests(folder, files)
        stale = [name for name in files if present.get(name) != digests[name]]
        if stale:
            size = sum(files[name].stat().st_size for name in stale)
            self._make_room(size, entry, description)
            amount = f" ({size / 1e6:.1f} MB)" if size >= _ANNOUNCED_BYTES else ""
            with step(f"Pushing {description}{amount} to {self._device.id}"):
                self._push({name: files[name] for name in stale}, digests, folder)
        self._in_use.add(entry)
        return folder

    def clean(self) -> int:
        """Deletes every entry, and returns the bytes that they took."""
        entries, _ = self._survey()
        for entry in entries:
            self._delete(entry)
        return sum(entries.values())

    def _survey(self) -> tuple[dict[str, int], int | None]:
        """The entries' sizes, from the one that was used longest ago, and the free bytes."""
        root = shlex.quote(self._root)
        command = f"mkdir -p {root} && cd {root} && df -kP . && ls -tr | xargs du -sk"
        listing = self._device.shell(command, check=False).output
        found = re.findall(rf"(?m)^([0-9]{{1,12}})\s+({_ENTRY})$", listing)
        free = re.search(r"\s([0-9]{1,15})\s+[0-9]+%", listing)
        sizes = {entry: int(kibibytes) * 1024 for kibibytes, entry in found}
        return sizes, int(free[1]) * 1024 if free else None

    def _delete(self, entry: str) -> None:
        self._device.shell(f"rm -rf {shlex.quote(f'{self._root}/{entry}')}")

    def _make_room(self, size: int, incoming: str, description: str) -> None:
        entries, free = self._survey()
        shortfall = 0 if free is None else size + _SPARE_BYTES - free
        excess = sum(entries.values()) + size - _cap_bytes()
        for entry, taken in entries.items():
            if max(shortfall, excess) > 0 and entry != incoming and entry not in self._in_use:
                self._delete(entry)
                shortfall, excess = shortfall - taken, excess - taken
        if shortfall > 0:
            raise DeviceError(
                self._device.id,
                f"there is no space for {description}: {shortfall / 1e6:.1f} MB more is needed.",
                "Free some of the device's storage.",
            )

    def _push(self, files: Mapping[str, Path], digests: Mapping[str, str], folder: str) -> None:
        partials = {name: f".{uuid.uuid4().hex[:8]}.partial" for name in files}
        inside = f"cd {shlex.quote(folder)}"
        try:
            for name, local in files.items():
                self._device.push(local, f"{folder}/{partials[name]}")
            arrived = self._digests(folder, {partials[name]: it for name, it in files.items()})
            if damaged := [it for it in files if arrived.get(partials[it]) != digests[it]]:
                raise DeviceError(
                    self._device.id,
                    f"{damaged[0]} arrived damaged, or the device has no sha256sum.",
                    "Check the cable and the device's free space, then try again.",
                )
        except BaseException:
            self._device.clean_up(f"{inside} && rm -f {' '.join(partials.values())}")
            raise
        moves = (shlex.join(["mv", "-f", partial, name]) for name, partial in partials.items())
        self._device.shell(" && ".join([inside, *moves]))

    def _digests(self, folder: str, files: Mapping[str, Path]) -> dict[str, str]:
        """Also marks the entry as just used."""
        size = sum(path.stat().st_size for path in files.values())
        listing = self._device.shell(
            f"cd {shlex.quote(folder)} && touch . && sha256sum {shlex.join(files)} 2>/dev/null",
            timeout=COMMAND_TIMEOUT_S + size / _SLOWEST_HASH_BYTES_PER_S,
            check=False,
        )
        lines = (line.partition("  ") for line in listing.output.splitlines())
        return {name: digest for digest, _, name in lines}


def _digest(path: Path) -> str:
    """Remembered for large files, since many devices get the same bundle."""
    status = path.stat()
    if status.st_size < _ANNOUNCED_BYTES:
        return sha256_of(path)
    return _remembered_digest(path, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=256)
def _remembered_digest(path: Path, *_version: int) -> str:
    return sha256_of(path)


def _cap_bytes() -> int:
    text = os.environ.get(_CAP_VARIABLE) or str(_DEFAULT_CAP_MB)
    if not text.isdecimal():
        raise BadInputError(f"{_CAP_VARIABLE} is {text!r}.", "Set it to a whole number of MB.")
    return int(text) * 1_000_000
