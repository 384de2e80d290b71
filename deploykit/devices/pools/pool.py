"""Where a task gets its device from."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Protocol

from deploykit.devices.base import Device
from deploykit.devices.probing.facts import Facts
from deploykit.formats.config.target import Target
from deploykit.support.errors import DeviceError
from deploykit.support.interrupts import Interrupt

Leased = tuple[Device, Facts]


class Pool(Protocol):
    name: str

    def lease(
        self, target: Target, avoid: Collection[str], interrupt: Interrupt
    ) -> AbstractContextManager[Leased]:
        """Waits for a free device that fits, and whose id is not in `avoid`."""


class NoDeviceError(DeviceError):
    """The pool has nothing, or nothing more, for a target."""
