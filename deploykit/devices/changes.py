"""Changes a device's settings so that they are always restored.

Before a change is made, the command that undoes it is written to a file on the device. A job runs
its own files when it ends. If it crashes or loses the device, the next job finds them.
"""

import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from deploykit.devices.base import Device
from deploykit.support.progress import log


class Changes:
    def __init__(self, device: Device) -> None:
        self._device, self._job = device, uuid.uuid4().hex
        self._files: list[str] = []

    def make(self, command: str, undo: str) -> bool:
        """Returns whether `command` succeeded. If it did not, `undo` has run already."""
        file = f"{_folder(self._device)}/{self._job}-{len(self._files)}.undo"
        self._files.append(file)
        script = (
            f"mkdir -p {_folder(self._device)} && echo {shlex.quote(undo)} >{file} || exit; "
            f"({command}) && exit; sh {file}; rm -f {file}; exit 1"
        )
        return self._device.shell(script, check=False).exit_code == 0

    def undo_last(self) -> None:
        self._device.shell(_run_and_remove(self._files[-1]))

    def undo(self) -> None:
        if self._files:
            self._device.clean_up(_run_and_remove(" ".join(reversed(self._files))))


@contextmanager
def changing(device: Device) -> Iterator[Changes]:
    changes = Changes(device)
    try:
        yield changes
    finally:
        changes.undo()


def restore_settings(device: Device) -> None:
    """Undoes what an earlier job has left changed. Call it only during a turn on the device."""
    said = device.shell(_run_and_remove(f"{_folder(device)}/*.undo"), check=False).output.split()
    if "restored" in said:
        log.info("Restored the settings that an interrupted job had changed on %s", device.id)
    if "failed" in said:
        log.warning(
            "A setting that an earlier job changed on %s could not be restored. The files in %s "
            "hold the commands: run them yourself, or delete them.",
            device.id,
            _folder(device),
        )


def _folder(device: Device) -> str:
    return shlex.quote(f"{device.root}/restore")


def _run_and_remove(files: str) -> str:
    return (
        f'for file in {files}; do [ -e "$file" ] || continue; '
        'sh "$file" >/dev/null 2>&1 && rm -f "$file" && echo restored || echo failed; done'
    )
