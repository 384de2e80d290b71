"""Runs the runner's jobs under user-mode QEMU, which needs no phone and no boot."""

from collections.abc import Callable, Sequence
from pathlib import Path

from deploykit.devices.base import Completed
from deploykit.devices.emulator.process import Emulator
from deploykit.devices.emulator.trace import Trace
from deploykit.devices.runner.bundle import EXECUTABLE, Bundle
from deploykit.devices.runner.crashes import diagnose
from deploykit.devices.runner.protocol import Call, Job, Measurement, read_measurement
from deploykit.support.errors import RunnerError, SetupError
from deploykit.support.files import scratch_dir
from deploykit.support.tensors import Array


def run_job(emulator: Emulator, bundle: Bundle, job: Job) -> Measurement:
    """The outputs are those of real ARM code. The times mean nothing."""
    return _run(emulator, bundle, job, lambda command: emulator.run(command, folder=bundle.folder))


def run_calls(
    emulator: Emulator,
    bundle: Bundle,
    program: Path,
    calls: Sequence[Call],
    shared_methods: Sequence[str] = (),
) -> list[list[Array]]:
    """Makes each call once, in order from the initial state, and returns the outputs of each."""
    job = Job(program=program, replay=calls, shared_methods=shared_methods, first_call_only=True)
    return run_job(emulator, bundle, job).call_arrays()


def trace_job(emulator: Emulator, bundle: Bundle, job: Job) -> tuple[Measurement, Trace]:
    """The trace turns each duration of the measurement into counts."""
    traces = []

    def execute(command: list[str]) -> Completed:
        done, trace = emulator.trace(command, folder=bundle.folder)
        traces.append(trace)
        return done

    return _run(emulator, bundle, job, execute), traces[0]


def require_linux_runner(bundle: Bundle) -> None:
    if bundle.manifest.loader is None:
        raise SetupError(
            f"Your {bundle.abi} runner needs Android's own linker, so QEMU cannot start it.",
            "Measure on a phone, or go back to the usual runner with `deploykit runner forget`.",
        )


def _run(
    emulator: Emulator, bundle: Bundle, job: Job, execute: Callable[[list[str]], Completed]
) -> Measurement:
    require_linux_runner(bundle)
    with scratch_dir() as scratch:
        job.write_inputs(scratch)
        program = str(job.program.absolute())
        (scratch / "job").write_text(job.to_json(program, str(scratch), emulator.timeout_s))
        start = [f"./{bundle.manifest.loader}", "--library-path", ".", f"./{EXECUTABLE}"]
        done = execute([*start, str(scratch / "job"), str(scratch / "result")])
        if done.exit_code:
            raise RunnerError(emulator.name, *diagnose(done, ()), output=done.output)
        return read_measurement((scratch / "result").read_bytes(), job)
