"""What gets measured: a program, its inputs and, where known, the outputs that are right."""

import hashlib
import re
import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from deploykit.artifact import MANIFEST, PROGRAMS, STOCK_SUFFIX, Rewrite, load_artifact
from deploykit.errors import BadInputError
from deploykit.files import combined_digest, sha256_of
from deploykit.findings import Finding
from deploykit.options import Backend
from deploykit.program import StepOrigin, read_method
from deploykit.results import Role
from deploykit.tensors import Array, TensorSpec, read_arrays

BASELINE_SUFFIX = " (baseline)"
_XNNPACK = "XnnpackBackend"
_GIVEN = "given"  # In a kept subject: inputs that are not the artifact's own.


@dataclass(frozen=True, kw_only=True)
class Subject:
    name: str
    role: Role = "subject"
    program: Path
    artifact: Path | None = None  # The folder, unless the program is bare.
    sha256: str
    method: str = "forward"
    backend: str
    precision: str | None = None
    target: str | None = None  # That it was exported for.
    inputs: Sequence[Array]
    input_origin: Literal["artifact", "user", "synthetic"]
    references: Sequence[Array] | None = None
    min_sqnr_db: float | None = None
    origins: Sequence[StepOrigin] = ()
    rewrites: Sequence[Rewrite] = ()
    findings: Sequence[Finding] = ()

    @property
    def runtime(self) -> Backend:
        return "qnnpack" if self.backend == "qnnpack" else "xnnpack"

    @property
    def stem(self) -> str:
        return self.name.removesuffix(BASELINE_SUFFIX)

    @property
    def digest(self) -> str:
        """Of all that keep_subject writes."""
        parts = {
            str(at): hashlib.sha256(it.tobytes()).hexdigest() for at, it in enumerate(self.inputs)
        }
        manifest = sha256_of(self.artifact / MANIFEST) if self.artifact else ""
        return combined_digest(parts | {self.sha256: manifest + self.input_origin})


def keep_subject(subject: Subject, folder: Path) -> None:
    """Writes what it takes to run it again, as a baseline."""
    if subject.artifact:
        shutil.copytree(subject.artifact, folder, ignore=lambda *_: [_GIVEN], dirs_exist_ok=True)
    else:
        shutil.copyfile(subject.program, folder / PROGRAMS[subject.runtime])
    if subject.input_origin != "artifact":
        (folder / _GIVEN).mkdir()
        for index, array in enumerate(subject.inputs):
            np.save(folder / _GIVEN / f"input{index}.npy", array)


def load_kept(folder: Path, method: str) -> Subject:
    bare = [folder / it for it in PROGRAMS.values() if (folder / it).exists()]
    source = bare[0] if bare and not (folder / MANIFEST).exists() else folder
    return load_subject(source, method, folder / _GIVEN if (folder / _GIVEN).is_dir() else None)


def is_exported(source: str | Path) -> bool:
    """Whether this names an artifact or a bare program, and not a model still to be exported."""
    return Path(source).is_dir() or Path(source).suffix.lower() in (".pte", ".ptl")


def load_subject(source: Path, method: str = "forward", inputs: Path | None = None) -> Subject:
    if source.is_dir():
        return _from_artifact(source, inputs)
    return (_bare_lite if source.suffix.lower() == ".ptl" else _bare)(source, method, inputs)


def _from_artifact(folder: Path, inputs: Path | None) -> Subject:
    artifact = load_artifact(folder)
    manifest = artifact.manifest
    return Subject(
        name=manifest.name,
        program=artifact.program,
        sha256=manifest.sha256,
        role="stock" if manifest.name.endswith(STOCK_SUFFIX) else "subject",
        artifact=folder,
        backend=manifest.backend,
        precision=manifest.precision,
        target=manifest.target,
        inputs=_user_inputs(inputs, manifest.inputs) if inputs else artifact.sample_inputs(),
        input_origin="user" if inputs else "artifact",
        references=None if inputs else artifact.reference_outputs(),
        min_sqnr_db=manifest.verification.min_sqnr_db,
        origins=manifest.origins,
        rewrites=manifest.rewrites,
    )


def _bare(path: Path, method_name: str, inputs: Path | None) -> Subject:
    method = read_method(path, method_name)
    if others := sorted(set(method.delegates) - {_XNNPACK}):
        raise BadInputError(
            f"{path} needs {', '.join(others)}, and the runner has only XNNPACK.",
            "Lower the model with XnnpackPartitioner, or pass the model file itself.",
        )
    return Subject(
        name=path.stem,
        program=path,
        sha256=sha256_of(path),
        method=method.name,
        backend="xnnpack" if method.delegates else "portable",
        inputs=_user_inputs(inputs, method.inputs) if inputs else _synthetic(method.inputs),
        input_origin="user" if inputs else "synthetic",
    )


def _bare_lite(path: Path, method: str, inputs: Path | None) -> Subject:
    remedy = "Save it with _save_for_lite_interpreter(), or pass the model file itself."
    try:
        with path.open("rb") as file:
            is_flatbuffer = file.read(8)[4:] == b"PTMF"
            names = [] if is_flatbuffer else zipfile.ZipFile(file).namelist()
    except (OSError, zipfile.BadZipFile) as error:
        raise BadInputError(f"{path} cannot be read as a .ptl: {error}.", remedy) from error
    if not (is_flatbuffer or any(name.endswith("/bytecode.pkl") for name in names)):
        raise BadInputError(f"{path} has no bytecode for the lite interpreter.", remedy)
    if inputs is None:
        raise BadInputError(
            f"{path} does not declare its inputs, as no .ptl does.",
            "Pass them with --inputs: a .npy, a .npz or a folder of .npy files, in order.",
        )
    # NumPy's default float is one that no phone model takes.
    arrays = [
        it.astype("float32" if it.dtype == "float64" else it.dtype.name, order="C")
        for it in _read_inputs(inputs).values()
    ]
    return Subject(
        name=path.stem,
        program=path,
        sha256=sha256_of(path),
        method=method,
        backend="qnnpack",
        inputs=arrays,
        input_origin="user",
    )


def _read_inputs(path: Path) -> dict[str, Array]:
    files = [path]
    if path.is_dir():
        files = sorted(list(path.glob("input[0-9]*.npy")) or path.glob("*.npy"), key=_natural_order)
    return {name: array for file in files for name, array in read_arrays(file).items()}


def _synthetic(specs: Sequence[TensorSpec]) -> list[Array]:
    """Integers are zero because they are usually indices."""
    generator = np.random.default_rng(0)
    return [
        generator.standard_normal(spec.shape).astype(spec.dtype)
        if spec.dtype.startswith("float")
        else np.zeros(spec.shape, spec.dtype)
        for spec in specs
    ]


def _user_inputs(path: Path, specs: Sequence[TensorSpec]) -> list[Array]:
    """Arrays match inputs by name where all names are there, and otherwise by order."""
    arrays = _read_inputs(path)
    if all(spec.name in arrays for spec in specs):
        arrays = {spec.name: arrays[spec.name] for spec in specs}
    if len(arrays) != len(specs):
        wanted = ", ".join(f"{spec.name} {spec}" for spec in specs)
        raise BadInputError(
            f"{path} holds {len(arrays)} arrays, but the program takes {len(specs)}: {wanted}.",
            "Pass a .npy, a .npz or a folder of .npy files with one array for each input.",
        )
    return [
        spec.conform(array, f"{name} in {path}")
        for spec, (name, array) in zip(specs, arrays.items(), strict=True)
    ]


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]
