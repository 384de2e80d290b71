"""The artifact folder, where the half that imports torch meets the half that does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from deploykit.documents import Record, read_document
from deploykit.errors import BadInputError
from deploykit.files import replacing_folder, require_output_folder, sha256_of
from deploykit.options import Backend
from deploykit.program import StepOrigin
from deploykit.tensors import Array, TensorSpec, read_arrays

MANIFEST = "manifest.json"
STOCK_SUFFIX = " (stock)"
RECIPE = "recipe.json"
PROGRAMS = {"xnnpack": "model.pte", "qnnpack": "model.ptl"}
_REMEDY = "Export the model again."


class Rewrite(Record):
    code: str
    rule: str
    modules: tuple[str, ...]


class FloatRegion(Record):
    """A part of the model that was kept in a safer format than the cheapest, and why."""

    module: str
    precision: str
    reason: str


class TaskMetric(Record):
    """What the model file's evaluate() returned."""

    eager: float
    exported: float


class Verification(Record):
    """The written file against the eager model, on the host."""

    sqnr_db: float
    min_sqnr_db: float | None  # None for an export that is kept only for comparison.
    slices_checked: bool = True
    samples: int
    held_out: bool  # Whether calibration never saw those samples.
    metric: TaskMetric | None = None
    problem: str | None = None  # Only a stock export that is kept for comparison can have one.


class Manifest(Record):
    format: Literal[1] = 1
    name: str
    flow: Literal["deploykit", "stock"]
    backend: Backend
    precision: str
    target: str
    deploykit_version: str
    runtime_version: str
    torch_version: str
    sha256: str
    operators: tuple[str, ...]
    partitions: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    verification: Verification
    layer_precisions: dict[str, float]  # Shares of the weighted layers' multiply-adds.
    embedding_precisions: dict[str, str] = Field(default_factory=dict)  # Of tables not in fp32.
    rewrites: tuple[Rewrite, ...] = ()
    float_regions: tuple[FloatRegion, ...] = ()
    cheaper_plan_problem: str | None = None  # Why the next cheaper mix of precisions was not taken.
    equalized: tuple[str, ...] = ()  # Layers whose input channels were rescaled for int8.
    warnings: tuple[str, ...] = ()
    origins: tuple[StepOrigin, ...] = ()  # By which a profile's kernels are traced to modules.


@dataclass(frozen=True)
class Artifact:
    folder: Path
    manifest: Manifest

    @property
    def program(self) -> Path:
        return self.folder / PROGRAMS[self.manifest.backend]

    def sample_inputs(self) -> list[Array]:
        return self._arrays("input", len(self.manifest.inputs))

    def reference_outputs(self) -> list[Array]:
        """What a fresh eager model returns for the sample inputs."""
        return self._arrays("output", len(self.manifest.outputs))

    def _arrays(self, role: str, count: int) -> list[Array]:
        names = [f"{role}{index}" for index in range(count)]
        return [read_arrays(self.folder / f"{name}.npy")[name] for name in names]


def load_artifact(folder: Path | str) -> Artifact:
    folder = Path(folder)
    if not (folder / MANIFEST).is_file():
        raise BadInputError(
            f"{folder} is no artifact: it has no {MANIFEST}.",
            "Pass a folder that `deploykit export` wrote, a .pte or a model file.",
        )
    artifact = Artifact(folder, read_document(folder / MANIFEST, Manifest, _REMEDY))
    if not artifact.program.is_file() or sha256_of(artifact.program) != artifact.manifest.sha256:
        raise BadInputError(f"{artifact.program} is missing or was changed after export.", _REMEDY)
    return artifact


def require_artifact_folder(folder: Path) -> None:
    """An artifact replaces its folder, so that may hold an earlier artifact and nothing else."""
    others = (*PROGRAMS.values(), RECIPE, "input[0-9]*.npy", "output[0-9]*.npy")
    require_output_folder(folder, MANIFEST, "verification", others)


def write_artifact(
    folder: Path,
    manifest: Manifest,
    program: bytes,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    recipe: Record | None = None,
) -> Artifact:
    require_artifact_folder(folder)
    with replacing_folder(folder) as staging:
        (staging / PROGRAMS[manifest.backend]).write_bytes(program)
        (staging / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
        if recipe:
            (staging / RECIPE).write_text(recipe.model_dump_json(indent=2), encoding="utf-8")
        for role, arrays in (("input", inputs), ("output", outputs)):
            for index, array in enumerate(arrays):
                np.save(staging / f"{role}{index}.npy", np.asarray(array, order="C"))
    return Artifact(folder, manifest)
