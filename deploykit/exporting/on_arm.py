"""Verifies a program with fp16 layers on real ARM code, under user-mode QEMU.

ARM's fp16 kernels round every partial sum to fp16, and those of other CPUs do not. So a program
can keep its floor on this computer and still miss it on the phone.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from deploykit.backends.runtime import HostRuntime
from deploykit.devices.emulator.cores import CORES
from deploykit.devices.emulator.jobs import require_linux_runner, run_calls, run_job
from deploykit.devices.emulator.process import Emulator
from deploykit.devices.runner.api import build_runner
from deploykit.devices.runner.bundle import Bundle, UnsupportedError
from deploykit.devices.runner.protocol import Call, Job
from deploykit.formats.target import Target
from deploykit.frontend.judge import Judge
from deploykit.frontend.structure import Tensors
from deploykit.frontend.tally import Judgement
from deploykit.support.accuracy import MAX_SQNR_DB
from deploykit.support.errors import RunnerError, SetupError
from deploykit.support.host_cpu import host_has_arm_fp16
from deploykit.support.progress import Note, log, step
from deploykit.support.tensors import Array

# The other calls are spared if they could lose what ARM has lost so far, as much again up to a
# limit, and a little more.
_MOST_AGAIN_DB, _SPARE_DB = 6.0, 1.0
# After so many calls and so much time, the others need only afford what ARM has lost so far.
_CERTAIN_CALLS, _PATIENCE_S = 2, 120.0


class UnverifiableError(Exception):
    """This computer cannot run the program as ARM code. The text has the cause and the remedy."""


class ArmVerifier:
    def __init__(self, target: Target, backend: str) -> None:
        self._emulator = Emulator(
            CORES.get(target.cpu_class or "", CORES["cortex-a76"]), target.abi
        )
        self._backend = backend

    @cached_property
    def obstacle(self) -> str | None:
        """Why this computer cannot run ARM code under emulation, with the remedy."""
        try:
            self._emulator.qemu()  # Without QEMU, building the runner would be wasted.
            require_linux_runner(build_runner(self._emulator.abi, self._backend))
        except SetupError as error:
            return f"{error.message} {error.remedy}"
        return None

    @property
    def can_verify(self) -> bool:
        return not self.obstacle or host_has_arm_fp16()

    def verify(
        self, program: Path, judge: Judge, runtime: HostRuntime, on_host: Judgement
    ) -> Judgement:
        """Returns the worse of the two judgements. Raises UnverifiableError if ARM gave none."""
        if not judge.schedule.sequence:
            return self._worse(on_host, partial(self._judged, program, judge, runtime, on_host))
        calls = [("forward", call) for call in judge.calls]
        return self.verify_sequence(program, calls, (), judge.of_outputs, on_host)

    def verify_sequence(
        self,
        program: Path,
        calls: Sequence[tuple[str, Tensors]],
        shared_methods: Sequence[str],
        judged: Callable[[Sequence[Sequence[Array]]], Judgement],
        on_host: Judgement,
    ) -> Judgement:
        """As `verify`, for calls that depend on those before them. Each comes with its method."""

        def replayed(_: Note) -> Judgement:
            bundle = self._bundle(program, dict(calls))
            replay = [Call(name, [each.numpy() for each in inputs]) for name, inputs in calls]
            return judged(run_calls(self._emulator, bundle, program, replay, shared_methods))

        return self._worse(on_host, replayed)

    def _bundle(self, program: Path, methods: Iterable[str]) -> Bundle:
        bundle = build_runner(self._emulator.abi, self._backend)
        for method in methods:
            bundle.require_support("It", program, method)
        return bundle

    def _worse(self, on_host: Judgement, judged: Callable[[Note], Judgement]) -> Judgement:
        try:
            if self.obstacle:
                raise UnverifiableError(self.obstacle)
            with step(f"Verifying fp16 on {self._emulator.name}") as note:
                on_arm = judged(note)
        except (UnverifiableError, UnsupportedError) as error:
            if host_has_arm_fp16():  # Then the run on this computer was one on ARM.
                return on_host
            raise UnverifiableError(" ".join(str(error).splitlines())) from error
        except RunnerError as error:
            cause = error.message.partition("\n")[0].rstrip(".")
            return Judgement(-MAX_SQNR_DB, f"it does not run on {cause}")
        if on_arm.problem:
            return replace(on_arm, problem=f"on ARM, {on_arm.problem}")
        return min(on_host, on_arm, key=lambda judgement: judgement.sqnr_db)

    def _judged(
        self, program: Path, judge: Judge, runtime: HostRuntime, on_host: Judgement, note: Note
    ) -> Judgement:
        """Replaces the host's outputs by ARM's one call at a time, beginning with the worst."""
        bundle = self._bundle(program, ["forward"])
        runtime.load(program)
        own_outputs = [runtime.run(call) for call in judge.calls]
        mixed = list(own_outputs)

        numbers = list(dict.fromkeys((on_host.worst_call, *range(len(judge.calls)))))
        deadline = time.monotonic() + _PATIENCE_S
        for done, number in enumerate(numbers, 1):
            note(f"call {done}")
            inputs = [tensor.numpy() for tensor in judge.calls[number]]
            job = Job(program=program, inputs=inputs, first_call_only=True)
            mixed[number] = run_job(self._emulator, bundle, job).arrays()
            judgement = judge.of_outputs(mixed)
            lost_db = max(0.0, on_host.sqnr_db - judgement.sqnr_db)
            is_late = done >= _CERTAIN_CALLS and time.monotonic() > deadline
            feared_db = lost_db + (0.0 if is_late else min(lost_db, _MOST_AGAIN_DB) + _SPARE_DB)
            if judgement.problem or not judge.of_outputs(own_outputs, feared_db).problem:
                break
        log.info(
            "fp16 on %s: %.1f dB at worst with %d of %d calls run there, and %.1f on this computer",
            *(self._emulator.name, judgement.sqnr_db, done, len(judge.calls), on_host.sqnr_db),
        )
        return judgement
