"""Runs a written program in a child process, so that a crash of the runtime is only an error."""

import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from deploykit.backends.faults import BackendFaultError
from deploykit.formats.backend import Backend, backend_of
from deploykit.support.errors import SetupError
from deploykit.support.tensors import Array

_HARMLESS = re.compile(r"cpuinfo|program\.cpp")  # These log lines never name a failure's cause.


class RuntimeFailureError(BackendFaultError):
    """The runtime refused the program, or died running it."""


class HostRuntime(AbstractContextManager["HostRuntime"]):
    """A child process that starts at once, so that it loads while the parent still exports."""

    def __init__(self, backend: Backend, python: Path = Path(sys.executable)) -> None:
        self._backend, self._python = backend, python
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._child = self._spawn()

    def load(self, program: Path) -> None:
        """Loads a program. Loading a stateful one again resets its state."""
        host = (backend_of(program, self._backend.name) or self._backend).folder / "host.py"
        self._ask("load", (str(host), str(program.absolute())))

    def run(self, inputs: Sequence[Any], method: str = "forward") -> list[Array]:
        # The runtime reads any input as row-major, whatever its strides say.
        arrays = [np.asarray(tensor).copy("C") for tensor in inputs]
        return list(self._ask("run", (method, arrays)))

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._log.close()

    def _spawn(self) -> subprocess.Popen[bytes]:
        # -P keeps this folder's modules from shadowing any library.
        worker = Path(__file__).with_name("runtime_worker.py")
        command = [str(self._python), "-P", str(worker), str(self._backend.folder / "host.py")]
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )

    def _stop(self) -> None:
        self._child.kill()
        with suppress(OSError):
            self._child.communicate()

    def _ask(self, request: str, payload: object) -> Any:
        assert self._child.stdin
        assert self._child.stdout
        self._log.seek(0)  # The child shares this position.
        self._log.truncate()
        try:
            pickle.dump((request, payload), self._child.stdin)
            self._child.stdin.flush()
            reply = pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            code, logged = self._child.wait(), self._logged()
            self._stop()
            self._child = self._spawn()
            raise _death(code, logged) from error
        if isinstance(reply, Exception):
            raise RuntimeFailureError(f"{reply}{self._logged()}")
        return reply

    def _logged(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        logged = [line for line in lines if ".cpp:" in line and not _HARMLESS.search(line)]
        causes = [line.partition("] ")[2] for line in logged] or lines[-1:]
        return f" ({causes[0][:300]})" if causes else ""


def _death(exit_code: int, logged: str) -> Exception:
    """A program can only crash the runtime. Any other end says nothing about the program."""
    if exit_code == -signal.SIGKILL:
        return SetupError(
            "The process that runs programs on this computer was killed.",
            "It probably ran out of memory. Close other programs, and try again.",
        )
    if exit_code >= 0:
        return SetupError(
            f"The process that runs programs ended with exit code {exit_code}{logged}.",
            "Check the installation with `deploykit doctor`.",
        )
    cause = signal.Signals(-exit_code).name
    return RuntimeFailureError(f"the runtime crashed with {cause}{logged}")
