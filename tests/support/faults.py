"""Watching and disturbing a benchmark that is under way."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from deploykit.devices.adb.direct import DirectDevice

RUNNER = "pgrep -f '^[.]/ld-linux.*runner /'"
ENDLESS = ("--iterations", "1000000", "--no-profile", "--threads", "1")
ONCE = ("--threads", "1", "--rounds", "1", "--warmup", "0", "--no-profile")
# A round that lasts six seconds, in which the emulated CPU mostly sleeps.
LEISURELY = ("--rate", "25", "--iterations", "150", "--no-profile")


def padded(artifact, path, size):
    """A program that runs as before, in a file that no device has yet."""
    path.write_bytes((artifact / "model.pte").read_bytes() + os.urandom(size))
    return path


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


def runner_pid(device):
    return device.shell(RUNNER, check=False).output.strip()


def leftovers(device):
    """Runners, claims, job folders and partial files."""
    files = f"cd {device.root} && find claims jobs -mindepth 1; find store -name '*.partial'"
    return device.shell(f"{RUNNER}; ({files}) 2>/dev/null", check=False).output.split()


@contextmanager
def background(*arguments, **options):
    command = [sys.executable, "-m", "deploykit", "push-and-bench", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class NarrowDevice(DirectDevice):
    """Its socket has so small a buffer that a large write is cut short."""

    def connect(self, *given):
        super().connect(*given)
        self._transport._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * 1024)
