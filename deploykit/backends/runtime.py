"""Runs a written program in a child process, so that a crash of the runtime is only an error."""

import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from deploykit.tensors import Array


class RuntimeFailureError(Exception):
    """The runtime refused the program, or died running it."""


class HostRuntime:
    """Starts at once, so that it loads while the parent is still exporting."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._child = self._spawn()

    def load(self, program: Path) -> None:
        """Also puts a stateful program back into its initial state."""
        self._ask("load", str(program.absolute()))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        # The runtime reads any input as row-major, whatever its strides say.
        return list(self._ask("run", [np.array(array, order="C") for array in inputs]))

    def close(self) -> None:
        self._stop()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spawn(self) -> subprocess.Popen[bytes]:
        # -P, since this folder's modules must not shadow anyone's.
        command = [sys.executable, "-P", str(Path(__file__).with_name("runtime_worker.py"))]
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
            code = self._child.wait()
            cause = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            failure = RuntimeFailureError(f"the runtime crashed with {cause}{self._logged()}")
            self._stop()
            self._child = self._spawn()
            raise failure from error
        if isinstance(reply, Exception):
            raise RuntimeFailureError(f"{reply}{self._logged()}")
        return reply

    def _logged(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        causes = [
            it.partition("] ")[2]
            for it in lines
            if ".cpp:" in it and "cpuinfo" not in it and "program.cpp" not in it
        ]
        causes = causes or lines[-1:]
        return f" ({causes[0][:300]})" if causes else ""
