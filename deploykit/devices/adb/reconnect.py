"""Waits for a device whose connection broke, and repeats what it was asked to do."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from deploykit.devices.base import Device, DisconnectedError
from deploykit.support.errors import BadInputError, DeviceError, DeviceLostError
from deploykit.support.progress import log, step

_DEFAULT_PATIENCE_S, _VARIABLE = 30, "DEPLOYKIT_RECONNECT_S"
_RETRIES, _POLL_S, _PING_TIMEOUT_S = 4, 0.5, 10.0
Result = TypeVar("Result")


def patience_s() -> int:
    """How long a device may stay away."""
    text = os.environ.get(_VARIABLE) or str(_DEFAULT_PATIENCE_S)
    if not (text.isdecimal() and len(text) <= 6):
        raise BadInputError(
            f"{_VARIABLE} cannot be {text!r}.", "Set it to a whole number of seconds."
        )
    return int(text)


class Reconnector:
    def __init__(self, device: Device) -> None:
        self._device, self._patience_s = device, patience_s()
        self._given_up = False

    def persist(self, action: Callable[[], Result]) -> Result:
        """`action` must be safe to repeat, because the device may have done some or all of it."""
        for _ in range(_RETRIES):
            try:
                return action()
            except DisconnectedError as error:
                self._await_return(error)
        return action()

    def _await_return(self, error: DisconnectedError) -> None:
        device, start = self._device, time.monotonic()
        if self._given_up:
            raise error
        with step(f"Waiting for {device.id} to come back", self._patience_s):
            while not self._answers():
                if time.monotonic() - start >= self._patience_s:
                    self._given_up = True
                    raise error
                device.interrupt.sleep(_POLL_S)
        away_s = time.monotonic() - start
        log.warning("%s It was back after %.0f s, and the work goes on.", error.message, away_s)

    def _answers(self) -> bool:
        try:
            self._device.shell("true", timeout=_PING_TIMEOUT_S)
        except DeviceError as error:
            if type(error) is DeviceLostError:  # A lease that has ended does not come back.
                raise
            return False
        return True
