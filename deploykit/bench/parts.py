"""What one row measures of an artifact with named methods: one method, or the whole workload."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from deploykit.devices.runner.protocol import Call, Job, Measurement
from deploykit.formats.artifact import Artifact
from deploykit.formats.case import WORKLOAD, require_method
from deploykit.formats.manifest import MethodManifest
from deploykit.formats.workload import CallArrays, Workload
from deploykit.support.errors import BadInputError
from deploykit.support.files import combined_digest
from deploykit.support.selections import compared_db
from deploykit.support.tensors import Array


@dataclass(frozen=True, eq=False)
class Part:
    artifact: Artifact
    workload: Workload
    arrays: Sequence[CallArrays]
    name: str  # That of a method, or WORKLOAD.

    @property
    def is_workload(self) -> bool:
        return self.name == WORKLOAD

    @cached_property
    def calls(self) -> list[Call]:
        return [
            Call(call.method, arrays.inputs, probe=call.context is not None)
            for call, arrays in zip(self.workload.calls, self.arrays, strict=True)
        ]

    @cached_property
    def numbers(self) -> list[int]:
        """The calls whose cost and outputs count: a method's first one, or all but the probes."""
        real = [number for number, call in enumerate(self.calls) if not call.probe]
        own = [number for number in real if self.calls[number].method == self.name]
        return real if self.is_workload else own[:1]

    @property
    def method(self) -> MethodManifest | None:
        """The method that is measured. A workload has one only if it calls no other."""
        methods = self.artifact.manifest.methods
        if self.is_workload:
            return methods[0] if len(methods) == 1 else None
        return self.artifact.manifest.method(self.name)

    @property
    def has_outputs(self) -> bool:
        return any(self.arrays[number].outputs for number in self.numbers)

    @property
    def workload_digest(self) -> str | None:
        """Two workloads can be compared if they make the same calls on the same shapes."""
        calls = [self.calls[number] for number in self.numbers]
        shapes = [(call.method, [array.shape for array in call.inputs]) for call in calls]
        return combined_digest({"calls": repr(shapes)})[:12] if self.is_workload else None

    def job(self) -> Job:
        if self.is_workload:
            return replace(self._bare_job(), replay=self.calls)
        # Without shared state, no other method's call can matter to this method's first.
        number = self.numbers[0]
        return self._job_at(number, number if self.artifact.manifest.shares_state else 0)

    def limited(self, job: Job) -> Job | None:
        """A method's job with no more calls than the workload makes of it, if it has more now.

        Only state can fill up, so nothing excuses a program without it that fails when repeated.
        """
        if not self.artifact.manifest.stateful:
            return None
        repeats = sum(call.method == self.name and not call.probe for call in self.calls) - 1
        if repeats < 1 or (job.warmup == 0 and job.iterations <= repeats):
            return None
        return replace(job, warmup=0, iterations=repeats)

    def last_step_job(self) -> Job:
        """The workload's last call, in the state that the calls before it leave."""
        return self._job_at(self.numbers[-1], self.numbers[-1])

    def sqnr_db(self, measurement: Measurement) -> float | None:
        """The worst over its calls, for a measurement of `job()`."""
        outputs = measurement.call_arrays() or {self.numbers[0]: measurement.arrays()}
        found = (self._sqnr_db(number, outputs[number]) for number in self.numbers)
        return min(found) if self.has_outputs else None

    def _sqnr_db(self, number: int, outputs: Sequence[Array]) -> float:
        method = self.artifact.manifest.method(self.calls[number].method)
        return compared_db(self.arrays[number].outputs, outputs, method.selections, method.counted)

    def _bare_job(self) -> Job:
        manifest = self.artifact.manifest
        shared = [method.name for method in manifest.methods] if manifest.shares_state else []
        return Job(program=self.artifact.program, shared_methods=shared)

    def _job_at(self, number: int, prelude_length: int) -> Job:
        call, prelude = self.calls[number], self.calls[:prelude_length]
        return replace(self._bare_job(), method=call.method, inputs=call.inputs, prelude=prelude)


def open_part(artifact: Artifact, name: str | None) -> Part | None:
    """Without a name it is the workload. A model with only a plain forward() has no parts."""
    manifest, methods = artifact.manifest, [method.name for method in artifact.manifest.methods]
    require_method(manifest.name, name, methods if manifest.workload else ())
    if manifest.workload is None:
        return None
    if WORKLOAD in methods:
        raise BadInputError(
            f"{manifest.name} has a method called {WORKLOAD}, which is the name of the row that "
            "replays all calls.",
            "Give the method another name, and export the model again.",
        )
    return Part(artifact, manifest.workload, artifact.workload_arrays(), name or WORKLOAD)


def usual_parts(part: Part) -> list[str]:
    """The parts of this part's artifact that get a row unless the user chooses."""
    methods = [method.name for method in part.artifact.manifest.methods]
    if not part.workload.driven:
        return methods
    return [*methods, WORKLOAD] if len(methods) > 1 else [WORKLOAD]
