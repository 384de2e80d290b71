"""Holds an export to the release of ExecuTorch that the app ships, which may be an older one."""

import sys
from dataclasses import dataclass
from pathlib import Path

from deploykit.backends.runtime import HostRuntime, RuntimeFailureError
from deploykit.exporting.warnings import ExportWarning
from deploykit.formats.backend import Backend
from deploykit.formats.config.options import ExportOptions
from deploykit.formats.config.target import Target
from deploykit.support.errors import BadInputError, SetupError
from deploykit.support.tools import run_tool
from deploykit.support.versions import OLDEST_APP_RUNTIME, release, require_version

_PRINT_VERSION = "from importlib import metadata; print(metadata.version('executorch'))"


@dataclass(frozen=True)
class AppRuntime:
    version: str
    python: Path | None  # An interpreter that has this release installed.

    @classmethod
    def of(cls, backend: Backend, target: Target, options: ExportOptions) -> "AppRuntime | None":
        """Returns None if the app's runtime loads all that the installed ExecuTorch writes."""
        if backend.runtime != "executorch":
            return None
        version = options.runtime_version or target.runtime_version
        if options.runtime_python is None:
            is_older = version and release(version) < release(require_version(backend.runtime))
            return cls(version, None) if version and is_older else None
        python = Path(options.runtime_python).absolute()
        installed = _installed_version(python)
        if version and release(version) != release(installed):
            raise BadInputError(
                f"{python} has ExecuTorch {installed}, but the app ships {version}.",
                f"Install executorch=={version} there, or correct the app's version.",
            )
        return cls(installed, python)

    def warnings(self) -> list[ExportWarning]:
        if self.python:
            return []
        if release(self.version) < release(OLDEST_APP_RUNTIME):
            said = (
                f"The app ships ExecuTorch {self.version}, and deploykit knows releases only from "
                f"{OLDEST_APP_RUNTIME} on, so the program may not load there. Upgrade the app's "
                "runtime, or verify on it with --runtime-python."
            )
            return [ExportWarning(said, "it was not verified on the app's release of ExecuTorch")]
        said = (
            f"The program uses only ops that ExecuTorch {self.version} has, but was verified on a "
            "later release. To verify on the app's own, install it in another virtual environment "
            "and pass that one's python as --runtime-python."
        )
        return [ExportWarning(said)]


class OlderReleaseError(RuntimeFailureError):
    """The program needs a kernel that the app's release does not have yet."""


class OlderRuntime(HostRuntime):
    """Refuses what the app's release would refuse, and runs on that release if it is at hand."""

    def __init__(self, backend: Backend, app: AppRuntime) -> None:
        super().__init__(backend, app.python or Path(sys.executable))
        self._version = app.version

    def load(self, program: Path) -> None:
        if lacking := self._backend.module("releases").lacking(program, self._version):
            listed = ", ".join(f"{name} (added in {since})" for name, since in lacking.items())
            raise OlderReleaseError(f"the app's ExecuTorch {self._version} lacks {listed}")
        super().load(program)


def _installed_version(python: Path) -> str:
    failure = f"{python} is no Python that has ExecuTorch."
    remedy = "Give --runtime-python the bin/python of a virtual environment that has it."
    try:
        printed = run_tool(python, "-c", _PRINT_VERSION, failure=failure, remedy=remedy)
        release(printed)
    except (OSError, ValueError, SetupError) as error:
        raise BadInputError(failure, remedy) from error
    return printed.partition("+")[0]
