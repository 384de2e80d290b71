"""One model and one target, from which any number of recipes can be exported."""

import hashlib
import platform
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Self

from deploykit.artifact import (
    PROGRAMS,
    STOCK_SUFFIX,
    Artifact,
    Manifest,
    Verification,
    write_artifact,
)
from deploykit.backends.runtime import HostRuntime
from deploykit.documents import read_document
from deploykit.errors import BadInputError, VerificationError
from deploykit.exporting import cache
from deploykit.exporting.build import Built, ProgramBuilder
from deploykit.exporting.judge import Judge
from deploykit.exporting.metric import task_metric
from deploykit.files import combined_digest, scratch_dir, write_atomically
from deploykit.findings import CheckReport, Finding
from deploykit.graph.capture import capture
from deploykit.model.loading import Model
from deploykit.model.samples import Samples
from deploykit.options import Backend, ExportOptions
from deploykit.progress import log, step
from deploykit.recipe import TUNED_FOR, Recipe
from deploykit.target import Target
from deploykit.tensors import TensorSpec
from deploykit.versions import RUNTIMES, own_version, require_version


class Exporter:
    def __init__(self, model: Model, target: Target, options: ExportOptions) -> None:
        self.model, self.target, self.options = model, target, options
        with step(f"Tracing {model.name}"):
            self._captured = capture(model)
        path = Path(options.calibration) if options.calibration else None
        self._samples = Samples(model, self._captured.shapes, path)
        self._stack = ExitStack()
        self._wanted: list[str] = []  # tune goes back to earlier candidates.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @cached_property
    def digest(self) -> str:
        """Of everything but the recipe that decides what an export gives."""
        hardware = (
            self.target.abi,
            self.target.features,
            self.target.abi == "host" and platform.machine(),
        )
        floors = (self.options.min_sqnr, self.options.check_slices)
        settings = (self.options.backend, floors, self._samples.provided, hardware)
        return combined_digest(
            {"model": cache.model_digest(self._captured, self._samples), "settings": repr(settings)}
        )

    def candidate(self, recipe: Recipe) -> Artifact:
        """The recipe's artifact in the cache. A stock one may be below the floor."""
        choices = recipe.model_dump_json(exclude=set(TUNED_FOR))
        key = combined_digest({"export": self.digest, "recipe": choices})
        self._wanted.append(key)
        with cache.exclusively(key):
            if self.options.cache and (found := cache.find_cached(key)):
                log.info("Reusing an earlier export of %s: nothing has changed", self.model.name)
                return found
            return self._build_into_cache(recipe, key)

    def rules_used(self, recipe: Recipe) -> list[str]:
        """Far quicker than exporting to find out."""
        return [it.rule for it in self._builder.rewritten(recipe)[1]]

    def findings(self, precision: str) -> tuple[Finding, ...]:
        """What `check` says, or nothing if it cannot judge the model."""
        path = (
            cache.cached_place(combined_digest({"check": self.digest, "in": precision}))
            / "check.json"
        )
        with suppress(BadInputError):
            if not (self.options.cache and path.exists()):
                with step(f"Checking {self.model.name}, to explain its profile"):
                    from deploykit.checking.lint import lint  # Loads ExecuTorch.

                    self.model.reset()
                    report = lint(self._captured, self.target, self.options.backend, precision)
                write_atomically(path, report.model_dump_json())
            return read_document(path, CheckReport, "").findings
        return ()

    def _build_into_cache(self, recipe: Recipe, key: str) -> Artifact:
        built = self._builder.build(recipe)
        inputs = [tensor.numpy() for tensor in self._judge.calls[0]]
        manifest = self._manifest(recipe, built)
        artifact = write_artifact(
            cache.cached_place(key),
            manifest,
            built.program.content,
            inputs,
            self._judge.references[0],
        )
        cache.evict(spare=self._wanted)
        return artifact

    def export(self, recipe: Recipe, folder: Path, *, as_baseline: bool = False) -> Artifact:
        """Writes the artifact, unless it is wrong and not merely wanted for comparison."""
        return self.publish(self.candidate(recipe), recipe, folder, as_baseline=as_baseline)

    def publish(
        self, found: Artifact, recipe: Recipe, folder: Path, *, as_baseline: bool = False
    ) -> Artifact:
        verification = found.manifest.verification
        if verification.problem and not as_baseline:
            raise VerificationError(
                f"No artifact was written: with this recipe, {verification.problem}.",
                "Run `deploykit tune` again, or export without the recipe.",
            )
        changes = (
            {"min_sqnr_db": None}
            if as_baseline
            else {"metric": task_metric(self.model, self._samples, found)}
        )
        manifest = found.manifest.model_copy(
            update={
                "name": self.model.name + STOCK_SUFFIX * as_baseline,
                "target": self.target.name,
                "verification": verification.model_copy(update=changes),
                "warnings": self._baseline_warnings(found)
                if as_baseline
                else self._warnings(recipe, found),
            }
        )
        for warning in manifest.warnings:
            log.warning("%s", warning)
        return write_artifact(
            folder,
            manifest,
            found.program.read_bytes(),
            found.sample_inputs(),
            found.reference_outputs(),
            recipe if recipe.target or (self.options.recipe and not as_baseline) else None,
        )

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self._captured, self._samples, self.options)

    @cached_property
    def _builder(self) -> ProgramBuilder:
        runtime = self._stack.enter_context(HostRuntime())
        with step("Loading the backend"):  # Seconds that a cached export does without.
            builder = _builder_class(self.options.backend)
        file = self._stack.enter_context(scratch_dir()) / PROGRAMS[self.options.backend]
        return builder(self._captured, self._samples, self._judge, self.target, runtime, file)

    def _manifest(self, recipe: Recipe, built: Built) -> Manifest:
        method = self._builder.method(built.program)
        unquantized = set(built.layer_precisions) == {"fp32"}
        return Manifest(
            name=self.model.name,
            flow=recipe.flow,
            backend=self.options.backend,
            precision="fp32" if unquantized and recipe.precision != "auto" else recipe.precision,
            target=self.target.name,
            deploykit_version=own_version(),
            runtime_version=require_version(RUNTIMES[self.options.backend]),
            torch_version=require_version("torch"),
            sha256=hashlib.sha256(built.program.content).hexdigest(),
            operators=method.operators,
            partitions=len(method.delegates),
            inputs=_named(method.inputs, self.model.signature.names),
            outputs=_named(method.outputs, self.model.output_names),
            verification=Verification(
                sqnr_db=built.judgement.sqnr_db,
                min_sqnr_db=self.options.min_sqnr,
                slices_checked=self.options.check_slices,
                samples=self._judge.distinct_calls,
                held_out=self._samples.held_out,
                problem=built.judgement.problem,
            ),
            layer_precisions=built.layer_precisions,
            embedding_precisions=built.embedding_precisions,
            rewrites=tuple(built.rewrites),
            float_regions=tuple(built.float_regions),
            cheaper_plan_problem=built.cheaper_plan_problem,
            equalized=tuple(built.equalized),
            warnings=tuple(built.warnings),
            origins=built.program.origins,
        )

    def _warnings(self, recipe: Recipe, found: Artifact) -> tuple[str, ...]:
        manifest, target = found.manifest, self.target
        warnings = [*self.model.warnings, *manifest.warnings]
        if not self._samples.held_out:
            source = "one calibration sample" if self._samples.provided else "the example input"
            calibrated = "int8" in (manifest.layer_precisions or [manifest.precision])
            risk = (
                " The int8 ranges come from it too, so other inputs may fare far worse."
                * calibrated
            )
            warnings.append(
                f"Verified on only {source}.{risk} "
                "Give real samples with --calibration or calibration()."
            )
        if manifest.precision != recipe.precision and not manifest.warnings:
            warnings.append(
                f"The artifact is fp32: no layer both has a kernel in {recipe.precision} "
                "and stays within --min-sqnr in it."
            )
        shipped = target.runtime_version if manifest.backend == "xnnpack" else None
        if shipped and _numbers(shipped) < _numbers(manifest.runtime_version):
            warnings.append(
                f"Target {target.name} ships ExecuTorch {target.runtime_version}, older than the "
                f"exporter's {manifest.runtime_version}; the program may not load there. "
                "Upgrade the app's runtime."
            )
        if recipe.target not in (None, target.name):
            warnings.append(f"The recipe was tuned for {recipe.target}, not for {target.name}.")
        return tuple(warnings)

    def _baseline_warnings(self, found: Artifact) -> tuple[str, ...]:
        problem = found.manifest.verification.problem
        return (
            (f"The stock export of {self.model.name} is not right: {problem}.",) if problem else ()
        )


def _builder_class(backend: Backend) -> type[ProgramBuilder]:
    if backend == "qnnpack":
        from deploykit.exporting.build_qnnpack import QnnpackBuilder

        return QnnpackBuilder
    from deploykit.exporting.build_xnnpack import XnnpackBuilder

    return XnnpackBuilder


def _named(specs: tuple[TensorSpec, ...], names: list[str]) -> tuple[TensorSpec, ...]:
    return tuple(
        spec.model_copy(update={"name": name}) for spec, name in zip(specs, names, strict=True)
    )


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]
