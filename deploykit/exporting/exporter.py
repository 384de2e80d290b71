"""One model and one target, from which any number of recipes can be exported."""

import hashlib
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from deploykit.backends.interface import Implementation
from deploykit.backends.runtime import HostRuntime
from deploykit.exporting import cache
from deploykit.exporting.app_runtime import AppRuntime, OlderRuntime
from deploykit.exporting.barred_formats import BarredFormats
from deploykit.exporting.built import Built
from deploykit.exporting.layers import measure_layers
from deploykit.exporting.lint import lint
from deploykit.exporting.method_planner import MethodPlanner
from deploykit.exporting.metric import Evaluator
from deploykit.exporting.metric_floor import MetricFloor, has_metric_floor
from deploykit.exporting.on_arm import ArmVerifier
from deploykit.exporting.pipeline import Pipeline
from deploykit.exporting.warnings import (
    ExportWarning,
    export_warnings,
    metric_warnings,
)
from deploykit.formats.artifact import Artifact, write_artifact
from deploykit.formats.backend import backend_named
from deploykit.formats.case import row_name
from deploykit.formats.findings import CheckReport, Finding
from deploykit.formats.layers import AccuracyReport
from deploykit.formats.manifest import (
    DynamicAxis,
    Manifest,
    MethodManifest,
    PlanSummary,
    TaskMetric,
    Verification,
)
from deploykit.formats.number_format import NumberFormat
from deploykit.formats.options import IMAGE_SETTINGS, ExportOptions
from deploykit.formats.recipe import CHOICES, Recipe
from deploykit.formats.target import Target
from deploykit.formats.workload import CallArrays
from deploykit.frontend.calls import typical_sample, verifies_on_noise
from deploykit.frontend.capture import Capture, capture
from deploykit.frontend.judge import Judge
from deploykit.frontend.model import Model
from deploykit.frontend.recordings import Recordings
from deploykit.frontend.samples import Samples
from deploykit.frontend.user_code import DATA_SEED, seeded
from deploykit.graph.quantized import is_quantized
from deploykit.support.documents import read_document
from deploykit.support.errors import BadInputError, VerificationError
from deploykit.support.files import combined_digest, scratch_dir, without_folders, write_atomically
from deploykit.support.host_cpu import host_cpu_class
from deploykit.support.progress import log, noting_warnings, step
from deploykit.support.tensors import TensorSpec
from deploykit.support.versions import own_version, require_version

# These count by what they make of the model and its samples, or change no single program.
_NOT_IN_DIGEST = {"calibration", "model_args", "recipe", "cache", "max_drop", *IMAGE_SETTINGS}


class Exporter(ExitStack):
    def __init__(self, model: Model, target: Target, options: ExportOptions) -> None:
        super().__init__()
        self.model, self.options = model, options
        self.backend = backend_named(options.backend)
        self._app = AppRuntime.of(self.backend, target, options)
        shipped = self._app.version if self._app else None
        self.target = target.model_copy(update={"runtime_version": shipped})
        if options.max_drop is not None:
            self.require_metric()
        with step(f"Tracing {model.name}"):
            self._captures = self._capture()
        self._implementations: dict[str, Implementation] = {}
        self._wanted: set[str] = set()  # The cache must keep these, as searches return to them.
        self._warned: set[str] = set()
        self._data_warnings: list[str] = []  # These are logged as the data is read.
        self._on_arm = ArmVerifier(target, options.backend) if target.abi != "host" else None

    @property
    def method_names(self) -> list[str]:
        return list(self._captures)

    @property
    def named_methods(self) -> list[str]:
        """The methods that the model file names. A model with a plain forward() has none."""
        return []

    def require_metric(self) -> None:
        if self.model.evaluate is None:
            raise BadInputError(
                f"--max-drop needs a metric, and {self.model.name} has no evaluate().",
                "Define evaluate(run) in the model file, as docs/accuracy.md shows.",
            )

    @cached_property
    def digest(self) -> str:
        """A digest of everything that decides what an export gives, except the recipe."""
        hardware = (
            self.target.abi,
            self.target.features,
            self.target.cpu_class,
            self.target.runtime_version,
            self._barred.lacks_arm,
            self.target.abi == "host" and host_cpu_class(),
        )
        names = self.options.declared().keys() - CHOICES - _NOT_IN_DIGEST
        chosen = sorted((name, getattr(self.options, name)) for name in names)
        axes = [_dynamic_axes(each) for each in self._captures.values()]
        on_noise = verifies_on_noise(self.options)
        data = (self._data.provided, self._data.count, self._data.held_out or on_noise)
        settings = (chosen, data, hardware, axes, self.model.attribute_state)
        return combined_digest({"model": self._model_digest, "settings": repr(settings)})

    def candidate(self, recipe: Recipe) -> Artifact:
        """The recipe's artifact in the cache. A stock one may be below the floor."""
        choices = recipe.model_dump_json(include=CHOICES)
        key = combined_digest({"export": self.digest, "recipe": choices})
        again = key in self._wanted
        self._wanted.add(key)
        with cache.exclusively(key):
            if (self.options.cache or again) and (found := cache.find_cached(key)):
                if not again:
                    log.info(
                        "Reusing an earlier export of %s: nothing has changed", self.model.name
                    )
                return found
            return self._build_into_cache(recipe, key)

    def rules_used(self, recipe: Recipe) -> list[str]:
        """Applies only the rules, which is far quicker than exporting."""
        return [rewrite.rule for rewrite in self._pipeline.rewrites(recipe)]

    def check(self, precision: NumberFormat, method: str | None = None) -> CheckReport:
        """Checks one method, by default the first."""
        implementation = self._implementation(method or self.method_names[0])
        with step(f"Checking {implementation.captured.model.name} for {self.target.name}"):
            self.model.reset()
            return lint(implementation, self.backend, precision)

    def findings(self, precision: NumberFormat, method: str | None = None) -> tuple[Finding, ...]:
        """What `check` says, from the cache; or nothing if it cannot judge the model."""
        key = combined_digest({"check": self.digest, "in": precision, "of": method or ""})
        path = cache.cached_place(key) / "check.json"
        with suppress(BadInputError):
            if not (self.options.cache and path.exists()):
                write_atomically(path, self.check(precision, method).model_dump_json())
            return read_document(path, CheckReport, "").findings
        return ()

    def _build_into_cache(self, recipe: Recipe, key: str) -> Artifact:
        self.model.attribute_state.require_none_that_matters(self.model.name)
        built = self._pipeline.build(recipe)
        manifest, calls = self._contents(recipe, built)
        shutil.rmtree(cache.cached_place(key), ignore_errors=True)  # It may be damaged.
        artifact = write_artifact(
            cache.cached_place(key),
            manifest,
            built.program.content,
            calls[0].inputs,
            calls[0].outputs,
            workload=calls if manifest.workload else (),
        )
        cache.evict(spare=self._wanted)
        return artifact

    def objection(self, artifact: Artifact) -> str | None:
        """Why the options rule out a candidate that keeps --min-sqnr, if they do."""
        if not self._is_already_quantized and (said := self._barred.objection(artifact.manifest)):
            return said
        return self._metric_floor.problem(artifact) if self._metric_floor else None

    def within_drop(self, recipe: Recipe) -> Recipe:
        """The recipe, planned for as much more accuracy as the floor on its metrics needs."""
        return self._metric_floor.recipe_that_keeps_it(recipe) if self._metric_floor else recipe

    @cached_property
    def _metric_floor(self) -> MetricFloor | None:
        if not has_metric_floor(self.model, self.options):
            return None
        return MetricFloor(self.options.max_drop, self._evaluator, self.candidate)

    @cached_property
    def _barred(self) -> BarredFormats:
        return BarredFormats(self.target, self.options, self._on_arm, self._data.held_out)

    def layer_accuracy(self, recipe: Recipe) -> AccuracyReport:
        self.model.attribute_state.require_none_that_matters(self.model.name)
        built = self._pipeline.build(self.within_drop(recipe))
        if not built.plans:
            raise BadInputError("The stock flow has no layers to compare.", "Leave --recipe out.")
        for warning in (*self._data.range_warnings(), *(each.text for each in built.warnings)):
            log.warning("%s", warning)
        layers = tuple(measure_layers(self._pipeline, built.plans["forward"]))
        outputs = dict(built.judgement.outputs_db)
        return AccuracyReport(self.model.name, self.target.name, layers, outputs)

    def export(self, recipe: Recipe, folder: Path, *, as_stock: bool = False) -> Artifact:
        """Writes the artifact. `as_stock` marks one that is only for comparison, even if wrong."""
        found = self.candidate(recipe if as_stock else self.within_drop(recipe))
        return self.publish(found, recipe, folder, as_stock=as_stock)

    def publish(
        self,
        found: Artifact,
        recipe: Recipe,
        folder: Path,
        *,
        as_stock: bool = False,
        among_others: bool = False,
        accepted: float | None = None,
    ) -> Artifact:
        """`among_others` is for a plan whose metrics are shown beside those of other plans.

        No floor has steered such a plan, but its drop counts as allowed up to `accepted`.
        """
        verification, name = found.manifest.verification, self.model.name
        problem, (metrics, failures) = verification.problem, self._metrics(found)
        size_mb, limit = found.program.stat().st_size / 1e6, self.options.max_size_mb
        if not (as_stock or problem or limit is None or size_mb <= limit):
            problem = f"the file takes {size_mb:.2f} MB, and --max-size-mb is {limit:g}"
        changes: dict[str, Any] = {"metrics": metrics, "metric": next(iter(metrics.values()), None)}
        largest = max((metric.drop for metric in metrics.values()), default=math.inf)
        is_accepted = accepted is not None and largest <= accepted
        max_drop = accepted if is_accepted else self.options.max_drop
        notable = list(metric_warnings(metrics))
        drops = notable if max_drop is None else []
        if as_stock:
            changes["min_sqnr_db"] = None
            texts = [f"The stock export of {name} is not right: {problem}."] if problem else []
        elif problem:
            raise VerificationError(
                f"No artifact was written: with this recipe, {problem}.",
                "Run `deploykit tune` again, or export without the recipe.",
            )
        else:
            warnings = [*self._export_warnings(found.manifest, recipe), *failures, *drops]
            texts = [*found.manifest.warnings, *(each.text for each in warnings)]
            unjudged = filter(None, (each.unjudged for each in warnings))
            changes["unjudged"] = (*verification.unjudged, *unjudged)
            changes["max_drop"] = max_drop
        if notable and among_others:  # Whoever picks this plan accepts its drop, so it must replay.
            recipe = recipe.but(max_drop=math.ceil(largest * 1e6) / 1e6)
        manifest = found.manifest.model_copy(
            update={
                "name": row_name(name, "stock" if as_stock else "subject"),
                "target": self.target.name,
                "verification": verification.model_copy(update=changes),
                "warnings": tuple(map(without_folders, texts)),
            }
        )
        needless = {*self._warned, *(each.text for each in drops)} if among_others else set()
        for warning in texts:
            if warning not in (*needless, *self._data_warnings):
                log.warning("%s", warning)
        self._warned.update(texts)
        return write_artifact(
            folder,
            manifest,
            found.program.read_bytes(),
            found.sample_inputs(),
            found.reference_outputs(),
            recipe if recipe.target or (self.options.recipe and not as_stock) else None,
            found.workload_arrays(),
        )

    def _export_warnings(self, manifest: Manifest, recipe: Recipe) -> Iterator[ExportWarning]:
        yield from map(ExportWarning, (*self.model.warnings, *self._data_warnings))
        for text in self.model.widening_warnings:
            yield ExportWarning(text, "it follows the model in float32, which gives other results")
        yield from export_warnings(manifest, recipe, self.target, self._data)
        yield from self._app.warnings() if self._app else ()
        yield from self._barred.warnings()

    def _capture(self) -> dict[str, Capture]:
        return {"forward": capture(self.model)}

    @cached_property
    def _model_digest(self) -> str:
        return cache.model_digest(self._captures["forward"], self._samples.everything())

    @cached_property
    def _samples(self) -> Samples:
        path = Path(self.options.calibration) if self.options.calibration else None
        with seeded(DATA_SEED), noting_warnings(self._data_warnings):
            return Samples(self.model, self._captures["forward"].shapes, path, self.options)

    @cached_property
    def _data(self) -> Samples | Recordings:
        return self._samples

    def _implementation(self, method: str) -> Implementation:
        if method not in self._implementations:
            with step("Loading the backend"):  # This takes seconds, which a cached export saves.
                kind: type[Implementation] = self.backend.module("implementation").IMPLEMENTATION
            captured = self._captures[method]
            self._implementations[method] = kind(captured, self.target, self.options.effort)
        return self._implementations[method]

    @cached_property
    def _runtime(self) -> HostRuntime:
        runtime = OlderRuntime(self.backend, self._app) if self._app else HostRuntime(self.backend)
        return self.enter_context(runtime)

    @cached_property
    def _pipeline(self) -> Pipeline:
        runtime, scratch = self._runtime, self.enter_context(scratch_dir())
        captured, implementation = self._captures["forward"], self._implementation("forward")
        # Rules and plans are costed at the sizes that they are traced with.
        if captured.shapes.bounds and (typical := typical_sample(self._samples)):
            implementation = replace(implementation, captured=capture(self.model, typical))
        judge = Judge(captured, self._samples, self.options)
        planners = {"forward": MethodPlanner(self.backend.name, implementation, judge)}
        return Pipeline(
            self.backend,
            planners,
            runtime,
            scratch,
            self._on_arm,
            self.options,
            self._barred.reasons,
        )

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.model, {"forward": self._samples}, self._runtime)

    def _metrics(self, artifact: Artifact) -> tuple[dict[str, TaskMetric], list[ExportWarning]]:
        """An evaluate() that fails stops no export, as it may be a training script's own."""
        try:
            return self._evaluator.metrics(artifact) if self.model.evaluate else {}, []
        except BadInputError as error:
            said = f"{error.message.rstrip('.')}; the artifact has no metric."
            return {}, [ExportWarning(said, "evaluate() failed")]

    def _contents(self, recipe: Recipe, built: Built) -> tuple[Manifest, list[CallArrays]]:
        """The manifest, and the calls whose arrays the artifact stores."""
        judge = self._pipeline.judge
        first = CallArrays([tensor.numpy() for tensor in judge.calls[0]], judge.references[0])
        return self._manifest(recipe, built, self._method_manifest("forward", built)), [first]

    def _method_manifest(self, name: str, built: Built) -> MethodManifest:
        declared = self.backend.read_method(self._pipeline.write(built.program), name)
        captured, judge = self._captures[name], self._pipeline.methods[name].judge
        model, program = captured.model, built.program
        return MethodManifest(
            name=name,
            inputs=_named(declared.inputs or judge.samples.specs, model.signature.names),
            outputs=_named(declared.outputs or judge.output_specs(), model.output_names),
            dynamic_axes=_dynamic_axes(captured),
            operators=declared.operators or program.operators,
            partitions=declared.partitions,
            sqnr_db=built.judgement.outputs_db.get(name) if model.output_names else None,
            selections=judge.selections,
            origins=program.origins_by_method.get(name, program.origins),
            **dict(built.plans[name].summary if built.plans else PlanSummary()),
        )

    def _manifest(self, recipe: Recipe, built: Built, first: MethodManifest) -> Manifest:
        is_int8 = NumberFormat.INT8 in (built.formats if built.plans else [recipe.precision])
        return Manifest(
            name=self.model.name,
            flow=recipe.flow,
            backend=self.backend.name,
            precision=built.precision(recipe.precision),
            target=self.target.name,
            abi=self.target.abi,
            deploykit_version=own_version(),
            runtime_version=require_version(self.backend.runtime),
            app_runtime_version=self.target.runtime_version,
            torch_version=require_version("torch"),
            sha256=hashlib.sha256(built.program.content).hexdigest(),
            operators=first.operators,
            partitions=first.partitions,
            inputs=first.inputs,
            outputs=first.outputs,
            dynamic_axes=first.dynamic_axes,
            verification=Verification(
                sqnr_db=built.judgement.sqnr_db,
                min_sqnr_db=self.options.min_sqnr,
                slices_checked=self.options.check_slices,
                samples=self._pipeline.judge.distinct_calls,
                held_out=self._data.held_out,
                samples_given=self._data.count if self._data.provided else 0,
                samples_run=built.samples_run,
                unjudged=tuple(filter(None, (each.unjudged for each in built.warnings))),
                timing_only=is_int8 and not (self._data.provided or self._is_already_quantized),
                selections=first.selections,
                problem=built.judgement.problem and without_folders(built.judgement.problem),
            ),
            **dict(built.summary),
            rewrites=tuple(built.rewrites),
            warnings=tuple(each.text for each in built.warnings),
            origins=first.origins,
            stateful=self._has_state(built),
        )

    @property
    def _is_already_quantized(self) -> bool:
        """Such a model brings its own scales, which were learnt from data elsewhere."""
        graphs = (each.program.graph_module for each in self._captures.values())
        return bool(self.model.quantized_weights) or any(map(is_quantized, graphs))

    def _has_state(self, built: Built) -> bool:
        if self.model.state or self._pipeline.judge.schedule.sequence:
            return True
        program = self._pipeline.write(built.program)
        return any(self.backend.read_method(program, name).has_state for name in self._captures)


def _dynamic_axes(captured: Capture) -> tuple[DynamicAxis, ...]:
    model = captured.model
    return captured.shapes.axes(model.signature.names, model.dynamic_shapes or ())


def _named(specs: Sequence[TensorSpec], names: list[str]) -> tuple[TensorSpec, ...]:
    return tuple(
        spec.model_copy(update={"name": name}) for spec, name in zip(specs, names, strict=True)
    )
