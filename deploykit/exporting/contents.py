"""What an artifact holds beside its program: the manifest, and the calls that devices replay."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deploykit.exporting.built import Built
from deploykit.exporting.slow_ops import slow_ops
from deploykit.exporting.trial import Trials
from deploykit.formats.config.target import Target
from deploykit.formats.manifest import (
    DynamicAxis,
    Manifest,
    MethodManifest,
    PlanSummary,
    SlowOp,
    Verification,
)
from deploykit.formats.number_format import NumberFormat
from deploykit.formats.recipe import Recipe
from deploykit.formats.workload import CallArrays, Workload, WorkloadCall
from deploykit.frontend.capture import Capture
from deploykit.frontend.user_code import blamed_on
from deploykit.graph.quantized import is_quantized
from deploykit.support.accuracy import worst_sqnr_db
from deploykit.support.files import without_folders
from deploykit.support.tensors import TensorSpec
from deploykit.support.versions import own_version, require_version
from deploykit.verification.recording import RecordedCall, Recording
from deploykit.verification.recordings import Recordings

_SPARE_DB = 1.0  # Another CPU rounds a little differently, and must keep the floor too.


@dataclass
class Contents:
    built: Built
    recipe: Recipe
    trials: Trials
    captures: Mapping[str, Capture]
    target: Target

    def __post_init__(self) -> None:
        self._data, self._judges = self.trials.verifier.data, self.trials.verifier.judges
        self._recordings = self._data if isinstance(self._data, Recordings) else None
        self._file = self.trials.write(self.built.program)
        self._declared = {
            name: self.trials.backend.read_method(self._file, name) for name in self._judges
        }

    def manifest_and_calls(self) -> tuple[Manifest, list[CallArrays]]:
        """The calls are those whose arrays the artifact stores."""
        calls = self._eager_calls()
        floor_db = self._device_floor_db(calls)
        calls = self._own_calls(calls, floor_db) or calls
        methods = {name: self._method(name) for name in self._judges}
        manifest = self._manifest(methods[calls[0].method], floor_db)
        arrays = [CallArrays([each.numpy() for each in it.inputs], it.outputs) for it in calls]
        if self._recordings is None:
            return manifest, arrays
        probes = list(probe_calls(self._recordings))
        real = (
            WorkloadCall(method=it.method, token=it.token, token_id=it.token_id) for it in calls
        )
        changes = {
            "methods": tuple(methods.values()),
            "shares_state": self._data.methods.shares_state,
            "workload": Workload(
                calls=(*real, *(call for call, _ in probes)),
                driven=bool(self._data.methods.whole.drive),
                **sizes_of_sample(self._recordings),
            ),
            "operators": tuple(sorted({op for each in methods.values() for op in each.operators})),
            "partitions": sum(each.partitions for each in methods.values()),
            "warnings": (*manifest.warnings, *self._sharing_warnings(self._recordings)),
        }
        return manifest.model_copy(update=changes), [*arrays, *(each for _, each in probes)]

    def _eager_calls(self) -> Recording:
        """The first sample's calls. Without drive(), that is one call of each method."""
        if self._recordings is None:
            judge, number = self._judges["forward"], self._first_call()
            return [RecordedCall("forward", judge.calls[number], judge.references[number])]
        calls = self._recordings.steering[0]
        return calls if self._data.methods.whole.drive else calls[: len(self._judges)]

    def _first_call(self) -> int:
        """Devices get the sample with the most detections, as one without any shows little."""
        judge = next(iter(self._judges.values()))
        if self._recordings or self._data.has_state or judge.selections or not judge.counted:
            return 0
        samples = judge.references[: judge.schedule.first_extra]
        return max(range(len(samples)), key=lambda at: samples[at][judge.counted[0].output].size)

    def _own_calls(self, eager: Recording, floor_db: float) -> Recording | None:
        """With the program's own tokens, a device shows what the artifact really generates.

        Those are taken only if they make the same work, so that exports stay comparable.
        """
        if self.built.generation is None or _work(self.built.generation.own) != _work(eager):
            return None
        own, replayed = self.built.generation
        pairs = zip(replayed, own, strict=True)
        reached_db = min(worst_sqnr_db(expected.outputs, seen.outputs) for expected, seen in pairs)
        return replayed if reached_db >= floor_db + _SPARE_DB else None

    def _device_floor_db(self, calls: Recording) -> float:
        return min(
            judge.device_floor_db(
                judge.references[number], found.calls_db.get(number, found.sqnr_db)
            )
            for name, count in Counter(call.method for call in calls).items()
            for judge, found in [(self._judges[name], self.built.judgements[name])]
            for number in range(self._first_call(), self._first_call() + count)
        )

    def _method(self, name: str) -> MethodManifest:
        declared, judge, built = self._declared[name], self._judges[name], self.built
        model, program = self.captures[name].model, built.program
        return MethodManifest(
            name=name,
            inputs=_named(declared.inputs or self._data.samples[name].specs, model.signature.names),
            outputs=_named(declared.outputs or judge.output_specs(), model.output_names),
            dynamic_axes=dynamic_axes(self.captures[name]),
            operators=declared.operators or program.operators,
            partitions=declared.partitions,
            sqnr_db=built.judgements[name].sqnr_db if model.output_names else None,
            selections=judge.selections,
            counted=judge.counted,
            origins=program.origins_by_method.get(name, program.origins),
            **dict(built.summaries.get(name, PlanSummary())),
        )

    def _manifest(self, first: MethodManifest, floor_db: float) -> Manifest:
        built, recipe, data, backend = self.built, self.recipe, self._data, self.trials.backend
        is_int8 = NumberFormat.INT8 in (built.formats if built.plans else [recipe.precision])
        judge = self._judges[first.name]
        limits = (planner.max_candidates for planner in self.trials.planners.values())
        return Manifest(
            name=data.methods.name,
            flow=recipe.flow,
            backend=backend.name,
            precision=built.precision(recipe.precision),
            target=self.target.name,
            abi=self.target.abi,
            deploykit_version=own_version(),
            runtime_version=require_version(backend.runtime),
            app_runtime_version=self.target.runtime_version,
            torch_version=require_version("torch"),
            sha256=hashlib.sha256(built.program.content).hexdigest(),
            operators=first.operators,
            partitions=first.partitions,
            inputs=first.inputs,
            outputs=first.outputs,
            dynamic_axes=first.dynamic_axes,
            verification=Verification(
                sqnr_db=built.sqnr_db,
                min_sqnr_db=floor_db,
                slices_checked=judge.floors.checks_slices,
                evidence=tuple(built.evidence),
                samples=self._recordings.samples_judged
                if self._recordings
                else judge.schedule.unseen,
                held_out=data.held_out,
                samples_given=data.count if data.provided else 0,
                samples_run=built.samples_run,
                unjudged=tuple(filter(None, (each.unjudged for each in built.warnings))),
                timing_only=is_int8 and not (data.provided or is_already_quantized(self.captures)),
                selections=first.selections,
                counted=first.counted,
                max_candidates=min(filter(None, limits), default=None),
                problem=built.problem and without_folders(built.problem),
            ),
            **dict(built.summary),
            rewrites=tuple(built.rewrites),
            warnings=tuple(each.text for each in built.warnings),
            slow_ops=tuple(self._slow_ops()),
            origins=first.origins,
            stateful=data.has_state or any(each.has_state for each in self._declared.values()),
        )

    def _slow_ops(self) -> Iterator[SlowOp]:
        if places := self.built.program.places:
            surveys = self.trials.backend.read_kernels(self._file, self.target, {})
            for name in self._judges:
                yield from slow_ops(name, surveys[name], places[name])

    def _sharing_warnings(self, recordings: Recordings) -> Iterator[str]:
        stored = {pair for plan in self.built.plans.values() for pair in plan.weight_bits.items()}
        if twice := sum(count > 1 for count in Counter(digest for digest, _ in stored).values()):
            yield (
                f"{twice} weight tensor(s) that methods share are stored in two formats, as one "
                "method needs more bits. Name that method first in build() to store them once."
            )
        users = Counter(name for used in recordings.recorder.uses.values() for name in used)
        if any(count > 1 for count in users.values()):
            yield (
                "The methods share state, so the app must give them the same memory: in C++, "
                "construct the Module with share_memory_arenas. Android's Java Module cannot."
            )


def probe_calls(recordings: Recordings) -> Iterator[tuple[WorkloadCall, CallArrays]]:
    for probe in recordings.methods.whole.probes:
        with blamed_on("A probe"):
            samples = recordings.samples[probe.method]
            inputs = samples.conform(samples.model.signature.flatten(probe.arguments), "A probe")
        arrays = CallArrays([tensor.numpy() for tensor in inputs], ())
        yield WorkloadCall(method=probe.method, context=probe.context), arrays


def sizes_of_sample(recordings: Recordings) -> dict[str, Any]:
    whole, sample, sizes = recordings.methods.whole, recordings.sample, dict[str, Any]()
    with blamed_on("prompt_tokens() or audio_seconds()"):
        sizes["prompt_tokens"] = whole.prompt_tokens and int(whole.prompt_tokens(sample))
        sizes["audio_s"] = whole.audio_seconds and float(whole.audio_seconds(sample))
        if any(size is not None and not size > 0 for size in sizes.values()):
            raise ValueError("it must return a positive number")
    return sizes


def dynamic_axes(captured: Capture) -> tuple[DynamicAxis, ...]:
    model = captured.model
    return captured.shapes.axes(model.signature.names, model.dynamic_shapes or ())


def is_already_quantized(captures: Mapping[str, Capture]) -> bool:
    """Such a model brings its own scales, which were learnt from data elsewhere."""
    return any(
        each.model.quantized_weights or is_quantized(each.program.graph_module)
        for each in captures.values()
    )


def _named(specs: Sequence[TensorSpec], names: list[str]) -> tuple[TensorSpec, ...]:
    pairs = zip(specs, names, strict=True)
    return tuple(spec.model_copy(update={"name": name}) for spec, name in pairs)


def _work(calls: Recording) -> list[object]:
    return [(call.method, [each.shape for each in call.inputs], bool(call.token)) for call in calls]
