"""Exports a model with named methods as one artifact, with the workload that devices replay."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from deploykit.backends.interface import Plan
from deploykit.exporting import cache
from deploykit.exporting.built import Built
from deploykit.exporting.exporter import Exporter
from deploykit.exporting.method_planner import MethodPlanner
from deploykit.exporting.metric import Evaluator
from deploykit.exporting.whole_pipeline import WholePipeline
from deploykit.formats.backend import DEFAULT_BACKEND, backend_named
from deploykit.formats.layers import AccuracyReport
from deploykit.formats.manifest import Manifest
from deploykit.formats.options import ExportOptions
from deploykit.formats.recipe import Recipe
from deploykit.formats.target import Target
from deploykit.formats.workload import CallArrays, Workload, WorkloadCall
from deploykit.frontend.calls import typical_sample
from deploykit.frontend.capture import Capture, capture
from deploykit.frontend.judge import Judge
from deploykit.frontend.method_set import MethodSet
from deploykit.frontend.recording import Recording
from deploykit.frontend.recordings import Recordings
from deploykit.frontend.user_code import DATA_SEED, blamed_on, seeded
from deploykit.support.accuracy import worst_sqnr_db
from deploykit.support.errors import BadInputError
from deploykit.support.files import combined_digest, scratch_dir
from deploykit.support.progress import noting_warnings

_SPARE_DB = 1.0  # Another CPU rounds a little differently, and must keep the floor too.


class WholeExporter(Exporter):
    def __init__(self, methods: MethodSet, target: Target, options: ExportOptions) -> None:
        self._methods, whole = methods, methods.whole
        options = options.over(whole.defaults)
        if not (backend := backend_named(options.backend)).has_methods:
            raise BadInputError(
                f"{methods.name} names its methods, and {backend.title} has only forward().",
                f"Use --backend {DEFAULT_BACKEND}.",
            )
        scoring: dict[str, Any] = {
            "evaluate": whole.evaluate,
            "lower_is_better": whole.lower_is_better,
        }
        super().__init__(replace(methods.first, name=methods.name, **scoring), target, options)

    @property
    def named_methods(self) -> list[str]:
        return self.method_names

    def layer_accuracy(self, recipe: Recipe) -> AccuracyReport:
        raise BadInputError(
            f"{self.model.name} names its methods, and layers are compared only in a forward().",
            "See the layers that `deploykit export` kept in safer formats, in manifest.json.",
        )

    def _capture(self) -> dict[str, Capture]:
        return {name: capture(model) for name, model in self._methods.models.items()}

    @cached_property
    def _model_digest(self) -> str:
        whole, recordings = self._methods.whole, self._data
        calls = [(call.method, call.token) for each in recordings.verification for call in each]
        parts = {name: cache.model_digest(each, ()) for name, each in self._captures.items()}
        notes = (self.model.name, calls, whole.constants, whole.avoid, self._sizes_of_sample)
        probes = [(call, arrays.inputs) for call, arrays in self._probes()]
        samples = cache.tensor_digest(each for call in recordings.everything() for each in call)
        return combined_digest(parts | {"": repr((notes, probes)) + samples})

    @cached_property
    def _data(self) -> Recordings:
        with seeded(DATA_SEED), noting_warnings(self._data_warnings):
            return Recordings(self._methods, self._captures, self.options)

    @cached_property
    def _pipeline(self) -> WholePipeline:
        runtime, scratch = self._runtime, self.enter_context(scratch_dir())
        planners = {}
        for name, captured in self._captures.items():
            samples, schedule = self._data.recorder.samples[name], self._data.schedule(name)
            implementation = self._implementation(name)
            # Rules and plans are costed at the sizes of the method's usual call in the workload.
            calls = [each.inputs for each in self._data.verification[0] if each.method == name]
            typical = typical_sample(samples, calls) or ()
            if [each.shape for each in typical] != captured.example_shapes:
                retraced = capture(captured.model, typical)
                implementation = replace(implementation, captured=retraced)
            judge = Judge(captured, samples, self.options, schedule)
            planners[name] = MethodPlanner(self.backend.name, implementation, judge)
        return WholePipeline(
            self.backend,
            planners,
            runtime,
            scratch,
            self._on_arm,
            self.options,
            self._barred.reasons,
            self._data,
        )

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.model, self._data.recorder.samples, self._runtime)

    def _contents(self, recipe: Recipe, built: Built) -> tuple[Manifest, list[CallArrays]]:
        calls = self._workload_calls(built)
        stored = [
            (
                WorkloadCall(method=call.method, token=call.token, token_id=call.token_id),
                CallArrays([tensor.numpy() for tensor in call.inputs], call.outputs),
            )
            for call in calls
        ]
        stored += self._probes()
        workload = Workload(
            calls=tuple(call for call, _ in stored),
            driven=bool(self._methods.whole.drive),
            **self._sizes_of_sample,
        )
        methods = {name: self._method_manifest(name, built) for name in built.plans}
        manifest = self._manifest(recipe, built, methods[calls[0].method])
        changes = {
            "methods": tuple(methods.values()),
            "shares_state": self._methods.shares_state,
            "workload": workload,
            "operators": tuple(sorted({op for each in methods.values() for op in each.operators})),
            "partitions": sum(each.partitions for each in methods.values()),
            "warnings": (*manifest.warnings, *self._warnings(built.plans)),
            "verification": manifest.verification.model_copy(
                update={"samples": self._data.samples_judged}
            ),
        }
        return manifest.model_copy(update=changes), [arrays for _, arrays in stored]

    def _workload_calls(self, built: Built) -> Recording:
        """With the program's own tokens, a device shows what the artifact really generates.

        Those are taken only if they make the same work, so that exports stay comparable.
        """
        eager = self._data.verification[0]
        if not self._methods.whole.drive:
            return eager[: len(self._captures)]
        if not self._data.generates:
            return eager
        own, replayed = self._pipeline.generated(built.program)
        if _work(own) != _work(eager):
            return eager
        reached = min(
            worst_sqnr_db(a.outputs, b.outputs) for a, b in zip(replayed, own, strict=True)
        )
        return replayed if reached >= self.options.min_sqnr + _SPARE_DB else eager

    def _probes(self) -> Iterator[tuple[WorkloadCall, CallArrays]]:
        for probe in self._methods.whole.probes:
            with blamed_on("A probe"):
                samples = self._data.recorder.samples[probe.method]
                inputs = samples.conform(
                    samples.model.signature.flatten(probe.arguments), "A probe"
                )
            arrays = CallArrays([tensor.numpy() for tensor in inputs], ())
            yield WorkloadCall(method=probe.method, context=probe.context), arrays

    @cached_property
    def _sizes_of_sample(self) -> dict[str, Any]:
        whole, sample, sizes = self._methods.whole, self._data.sample, dict[str, Any]()
        with blamed_on("prompt_tokens() or audio_seconds()"):
            sizes["prompt_tokens"] = whole.prompt_tokens and int(whole.prompt_tokens(sample))
            sizes["audio_s"] = whole.audio_seconds and float(whole.audio_seconds(sample))
            if any(size is not None and not size > 0 for size in sizes.values()):
                raise ValueError("it must return a positive number")
        return sizes

    def _warnings(self, plans: Mapping[str, Plan]) -> Iterator[str]:
        stored = {pair for plan in plans.values() for pair in plan.weight_bits.items()}
        if twice := sum(count > 1 for count in Counter(digest for digest, _ in stored).values()):
            yield (
                f"{twice} weight tensor(s) that methods share are stored in two formats, as one "
                "method needs more bits. Name that method first in build() to store them once."
            )
        users = Counter(name for used in self._data.recorder.uses.values() for name in used)
        if any(count > 1 for count in users.values()):
            yield (
                "The methods share state, so the app must give them the same memory: in C++, "
                "construct the Module with share_memory_arenas. Android's Java Module cannot."
            )


def _work(calls: Recording) -> list[object]:
    return [(call.method, [each.shape for each in call.inputs], bool(call.token)) for call in calls]
