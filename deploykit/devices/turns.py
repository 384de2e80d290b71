"""Lets jobs from any number of hosts take turns on a device, by files on the device itself.

A job writes a claim and then looks for others; if it sees a live one, it withdraws and tries again.
A claim lives for a while after each command of its job, and as long as that command runs. Times are
the device's uptime, so the hosts' clocks do not matter.
"""

import random
import shlex
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from deploykit.devices.adb.reconnect import Reconnector
from deploykit.devices.base import COMMAND_TIMEOUT_S, Completed, Device
from deploykit.formats.config.options import DEFAULT_WAIT_S
from deploykit.support.errors import DeviceError, DeviceLostError
from deploykit.support.progress import step

CLAIM_LIFE_S = 120
_RETRY_S = (0.5, 2.0)
_SLOWEST_BYTES_PER_S, _BRIEF_S = 500_000, 5
_LOST = 197  # An exit code that no command of ours has.
_NOW = "read now _ </proc/uptime; now=${now%.*}"


class _Turn(Device):
    """The device, with each command renewing the claim, and repeated if the connection breaks."""

    def __init__(self, device: Device) -> None:
        super().__init__(device.id)
        self._device, self.root, self.interrupt = device, device.root, device.interrupt
        self.persist = Reconnector(device).persist
        self.claim = shlex.quote(f"{device.root}/claims/{uuid.uuid4().hex}")

    def renewal(self, extra_s: int = 0) -> str:
        return f'{_NOW}; echo "$now $((now + {CLAIM_LIFE_S + extra_s})) $$" 1<>{self.claim}'

    def shell(
        self, command: str, *, timeout: float = COMMAND_TIMEOUT_S, check: bool = True
    ) -> Completed:
        done = self._held(f"({command}\n)", timeout)
        return self._checked(command, done) if check else done

    def push(self, local: Path, remote: str) -> None:
        if (longest_s := local.stat().st_size // _SLOWEST_BYTES_PER_S) > _BRIEF_S:
            self._held("true", COMMAND_TIMEOUT_S, longest_s)
        self.persist(lambda: self._device.push(local, remote))

    def pull(self, remote: str, limit: int) -> bytes:
        return self.persist(lambda: self._device.pull(remote, limit))

    def clean_up(self, command: str) -> None:
        self._device.clean_up(command)

    def _stream(self, command: str, timeout: float) -> Iterator[bytes]:
        return self._device._stream(command, timeout)

    def _held(self, command: str, timeout: float, extra_s: int = 0) -> Completed:
        # A claim from the future is from before a reboot.
        held = f'read since _ <{self.claim} && {{ {_NOW}; [ "$since" -le $now ]; }}'
        renew = f"{held} || exit {_LOST}; {self.renewal(extra_s)}"
        script = f"{renew}; {command}; code=$?; {renew}; exit $code"
        done = self.persist(lambda: self._device.shell(script, timeout=timeout, check=False))
        if done.exit_code == _LOST:
            raise DeviceLostError(
                self.id,
                "this job's turn on the device has ended: the device rebooted, or the claim "
                "expired or was deleted.",
                "Run it again with --resume.",
            )
        return done


@contextmanager
def taking_turn(device: Device, wait_s: float = DEFAULT_WAIT_S) -> Iterator[Device]:
    turn, root = _Turn(device), shlex.quote(device.root)
    # Android lets apps read the shell's files, so the folder is closed to them. Root leaves it
    # open, or the shell could not use it afterwards.
    # A claim that is still empty is being written. One from the future is from before a reboot.
    # A running command is known by its text, which names its claim: a process id may be reused.
    # After a disconnect only that command's children are left, so then all processes are searched.
    attempt = f"""mkdir -p {root}/claims && {{ {turn.renewal()}; }} || exit
        [ "$USER_ID" = 0 ] || chmod 700 {root} 2>/dev/null
        for other in {root}/claims/*; do
          [ "$other" = {turn.claim} ] && continue
          read since until pid _ <"$other" || {{ sleep 1; read since until pid _ <"$other"; }}
          {_NOW}
          case $(cat "/proc/$pid/cmdline") in *"${{other##*/}}"*) until=$now;; esac
          [ "$until" -ge $now ] ||
            case $(cat /proc/[0-9]*/cmdline) in *"${{other##*/}}"*) until=$now;; esac
          if [ "$since" -le $now ] && [ "$until" -ge $now ]; then
            rm -f {turn.claim}; echo busy; exit
          fi
          rm -f "$other"
        done 2>/dev/null
        rm -rf {root}/jobs"""
    deadline, announced = time.monotonic() + wait_s, False
    try:
        with ExitStack() as waiting:
            while "busy" in turn.persist(lambda: device.shell(attempt)).output:
                if time.monotonic() > deadline:
                    raise DeviceError(
                        device.id,
                        f"another job has kept the device for over {wait_s:g} s.",
                        "Raise --wait, or use another device.",
                    )
                if not announced:
                    waiting.enter_context(step(f"Waiting for another job on {device.id}"))
                    announced = True
                device.interrupt.sleep(random.uniform(*_RETRY_S))
        yield turn
    finally:
        if device.is_lent and turn.user_data:
            device.clean_up(f"rm -rf {shlex.join(turn.user_data)}")
        device.clean_up(f"rm -f {turn.claim}")
