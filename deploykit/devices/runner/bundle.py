"""A runner with its loader and every library, so that it needs nothing from the device."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from deploykit.devices.runner.protocol import JOB_FORMAT, Job
from deploykit.formats.backend import DEFAULT_BACKEND, backend_named
from deploykit.formats.manifest import BackendName
from deploykit.support.documents import Record, read_document
from deploykit.support.errors import BadInputError, SetupError
from deploykit.support.files import sha256_of

BUNDLE, LICENCES, EXECUTABLE = "bundle.json", "licenses", "runner"
FileName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]


class BundleManifest(Record):
    format: Literal[1] = 1
    job_format: int = 1  # What its runner reads. Release 0.1 did not write this key.
    abi: FileName
    backend: BackendName
    engine: str
    loader: FileName | None  # None where the device's own linker starts it, as after an NDK build.
    files: dict[FileName, str]  # The SHA-256 of each file that goes to the device.
    operators: tuple[str, ...] | None = None  # It is None if the engine runs every program.


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: BundleManifest

    @property
    def abi(self) -> str:
        return self.manifest.abi

    def files(self) -> dict[str, Path]:
        return {name: self.folder / name for name in self.manifest.files}

    def command(self, remote_folder: str, *arguments: str) -> str:
        """The shell command that starts the copy in `remote_folder`."""
        loader = self.manifest.loader
        start = [f"./{loader}", "--library-path", "."] if loader else ["env", "LD_LIBRARY_PATH=."]
        words = [*start, f"./{EXECUTABLE}", *arguments]
        return f"cd {shlex.quote(remote_folder)} && exec {shlex.join(words)}"

    def require_job(self, name: str, job: Job) -> None:
        """Refuses a job that this runner cannot run, in any of its methods."""
        for method in job.methods:
            self.require_support(name, job.program, method)

    def require_support(self, name: str, program: Path, method_name: str = "forward") -> None:
        if self.manifest.operators is None:
            return
        method = backend_named(self.manifest.backend).read_method(program, method_name)
        if missing := sorted(method.needs - {*self.manifest.operators}):
            own_build = (
                "build the runner on your app's ExecuTorch: "
                f"deploykit runner build --abi {self.abi} --toolchain FILE --executorch PREFIX"
                if self.manifest.backend == DEFAULT_BACKEND
                else "add to the operators of the build, as docs/runner.md describes."
            )
            raise UnsupportedError(
                f"{name} cannot be measured as {self.abi}: the {self.manifest.engine} engine "
                f"lacks {', '.join(missing)}. The program itself is sound.",
                f"Measure it on an arm64 target, or {own_build}",
            )


class UnsupportedError(BadInputError):
    """The engine cannot run a program that the backend's own runtime can."""


def read_bundle(folder: Path) -> Bundle:
    return Bundle(folder, read_document(folder / BUNDLE, BundleManifest, "Export it again."))


def require_current(bundle: Bundle) -> Bundle:
    """Returns the bundle if its runner can read this release's jobs."""
    if bundle.manifest.job_format != JOB_FORMAT:
        raise SetupError(
            f"This {bundle.abi} runner is from another release of deploykit.",
            "Build it again with this release, and import it if it is from another computer. "
            f"`deploykit runner forget --abi {bundle.abi} --backend {bundle.manifest.backend}` "
            "goes back to the standard one.",
        )
    return bundle


def verify(bundle: Bundle, origin: Path) -> None:
    for name, path in bundle.files().items():
        if not path.is_file() or sha256_of(path) != bundle.manifest.files[name]:
            raise BadInputError(
                f"{origin} is damaged: {name} is missing, or its SHA-256 differs.",
                "Copy it again, or make another with `deploykit runner export`.",
            )
