"""The job file that the runner reads and the result file that it writes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import msgpack
import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from deploykit.devices.base import printable
from deploykit.support.documents import Record
from deploykit.support.tensors import Array

# /proc/stat counts in ticks of 10 ms, so faster sampling would show only rounding.
_SAMPLE_PERIOD_S = 0.05
_WARMUP_LIMIT_S = 2.0
_GRACE_S = 30
_SUSPENDED_NS = 50_000_000  # A smaller gap between the two clocks can come from reading them.
JOB_FORMAT = 2
INPUTS_FILE = "inputs"  # The inputs of all calls follow each other in this one file.


@dataclass(frozen=True)
class Call:
    method: str
    inputs: Sequence[Array]
    probe: bool = False  # It is timed, but it counts in no total and its outputs are dropped.


@dataclass(frozen=True, kw_only=True)
class Job:
    """An iteration is one call of `method` on `inputs`, or else all the calls of `replay`."""

    program: Path
    inputs: Sequence[Array] = ()
    method: str = "forward"
    prelude: Sequence[Call] = ()  # These run once, untimed, before `method` does.
    replay: Sequence[Call] = ()  # Each iteration starts from the program's initial state.
    shared_methods: Sequence[str] = ()  # These are all loaded into the same memory arenas.
    threads: int = 1
    cores: Sequence[int] = ()  # The runner pins itself to these cores.
    # Warm-up follows the first inference, which is timed apart. None warms up until steady.
    warmup: int | None = 0
    iterations: int = 1
    time_limit_s: float = 0.0  # Ends the timed loop early; 0 for no limit.
    rate_hz: float | None = None
    bursts: int = 1  # How often the timed loop runs.
    rest_s: float = 0.0  # The runner does nothing for this long before and after each burst.
    spacing_s: float = 0.0  # At most one call is recorded for each such span of a burst.
    android_spin: bool = False  # Whether idle threads spin for as long as in an Android app.
    calibration_core: int | None = None  # The core that times a fixed loop after the calls.
    usual_calibration_ns: int | None = None  # Without it, that loop also runs before the calls.
    sensors: Sequence[str] = ()  # Files on the device that each hold one integer.
    sample_period_s: float = _SAMPLE_PERIOD_S
    profile: bool = False
    etdump: bool = False
    first_call_only: bool = False  # This saves an emulator's time where only outputs are wanted.

    @property
    def calls(self) -> Sequence[Call]:
        return self.replay or (*self.prelude, Call(self.method, self.inputs))

    @property
    def methods(self) -> list[str]:
        """The methods that the runner loads."""
        return list(dict.fromkeys((*self.shared_methods, *(call.method for call in self.calls))))

    def without_probes(self) -> "Job":
        return replace(self, replay=[call for call in self.replay if not call.probe])

    def once(self, warmup: int = 0) -> "Job":
        return replace(self, warmup=warmup, iterations=1, rate_hz=None)

    def only_calls(self) -> "Job":
        """The same calls without the probes. Of the other settings, only first_call_only stays."""
        return Job(
            program=self.program,
            inputs=self.inputs,
            method=self.method,
            prelude=self.prelude,
            replay=self.without_probes().replay,
            shared_methods=self.shared_methods,
            first_call_only=self.first_call_only,
        )

    def write_inputs(self, folder: Path) -> Path:
        """Writes the file that `to_json` refers to, and returns its path."""
        with (folder / INPUTS_FILE).open("wb") as file:
            file.writelines(
                array.tobytes(order="C") for call in self.calls for array in call.inputs
            )
        return folder / INPUTS_FILE

    def to_json(self, remote_program: str, inputs_folder: str, timeout_s: float) -> str:
        calls = [
            {
                "method": call.method,
                "probe": call.probe,
                "inputs": [
                    {"dtype": array.dtype.name, "shape": array.shape, "bytes": array.nbytes}
                    for array in call.inputs
                ],
            }
            for call in self.calls
        ]
        return json.dumps(
            {
                "format": JOB_FORMAT,
                "model": remote_program,
                "calls": calls,
                "inputs_file": f"{inputs_folder}/{INPUTS_FILE}",
                "replay": bool(self.replay),
                "shared_methods": list(self.shared_methods),
                "threads": self.threads,
                "cores": list(self.cores),
                "warmup": self.warmup or 0,
                "warmup_limit_ns": int(_WARMUP_LIMIT_S * 1e9) if self.warmup is None else 0,
                "iterations": self.iterations,
                "time_limit_ns": int(self.time_limit_s * 1e9),
                "period_ns": int(1e9 / self.rate_hz) if self.rate_hz else 0,
                "bursts": self.bursts,
                "rest_ns": int(self.rest_s * 1e9),
                "spacing_ns": int(self.spacing_s * 1e9),
                "android_spin": self.android_spin,
                "calibration_core": -1 if self.calibration_core is None else self.calibration_core,
                "usual_calibration_ns": self.usual_calibration_ns or 0,
                "sample_period_ns": int(self.sample_period_s * 1e9),
                "sensors": list(self.sensors),
                "profile": self.profile,
                "etdump": self.etdump,
                "first_call_only": self.first_call_only,
                "lifetime_s": int(timeout_s) + _GRACE_S,
            }
        )


_Name = Annotated[str, Field(max_length=200), AfterValidator(printable)]


class Engine(Record):
    name: _Name
    version: _Name


class CallCost(Record):
    wall_ns: NonNegativeInt
    instructions: NonNegativeInt | None


class Iteration(Record):
    """In a replay, the times and counts are the sums over all calls but the probes."""

    start_ns: NonNegativeInt
    wall_ns: PositiveInt
    cpu_ns: NonNegativeInt
    idle_cpu_ns: NonNegativeInt  # CPU time spent waiting for this call's turn.
    late: bool
    instructions: NonNegativeInt | None
    cycles: NonNegativeInt | None = None
    cache_misses: NonNegativeInt | None = None
    calls: tuple[CallCost, ...] = ()  # Only a replay has these.


class Burst(Record):
    """One run of the timed loop."""

    start_ns: NonNegativeInt
    end_ns: NonNegativeInt
    calls: PositiveInt  # This and the next include calls that were not recorded.
    late_calls: NonNegativeInt


class CoreTicks(Record):
    busy: NonNegativeInt
    total: NonNegativeInt


class Sample(Record):
    """Running totals on the iterations' clock. A core that is offline or unreadable is None."""

    time_ns: NonNegativeInt
    process_cpu_ns: NonNegativeInt
    resident_bytes: NonNegativeInt | None
    cores: tuple[CoreTicks | None, ...]
    sensors: tuple[int | None, ...]


class KernelCall(Record):
    name: _Name
    step: int
    delegated: bool
    duration_ns: NonNegativeInt


class RawTensor(Record):
    dtype: Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64))$")]
    shape: tuple[NonNegativeInt, ...]
    data: bytes

    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Measurement(Record):
    format: Literal[1] = 1
    engine: Engine
    load_ns: NonNegativeInt
    first_inference_ns: NonNegativeInt
    cores: tuple[NonNegativeInt, ...]  # The affinity mask, as read back.
    warmup: NonNegativeInt
    settled: bool
    peak_memory_bytes: NonNegativeInt | None
    iterations: Annotated[tuple[Iteration, ...], Field(min_length=1)]
    samples: tuple[Sample, ...]
    kernels: tuple[KernelCall, ...]
    # The samples that release 0.1 stored have none of the next six.
    bursts: tuple[Burst, ...] = ()
    boot_origin_ns: NonNegativeInt = 0  # The time since boot at which the iterations' clock is 0.
    suspended_ns: NonNegativeInt = 0  # For this long the whole device slept.
    android_spin: bool = False
    calibration_before_ns: PositiveInt | None = None
    calibration_after_ns: PositiveInt | None = None
    outputs: tuple[RawTensor, ...] = Field(default=(), exclude=True)
    call_outputs: tuple[tuple[RawTensor, ...], ...] = Field(default=(), exclude=True)
    etdump: bytes = Field(default=b"", exclude=True)

    @property
    def was_suspended(self) -> bool:
        return self.suspended_ns > _SUSPENDED_NS

    def arrays(self) -> list[Array]:
        """The outputs of the first inference."""
        return [raw.array() for raw in self.outputs]

    def call_arrays(self) -> list[list[Array]]:
        """The outputs of each call of the first replay. A probe has none."""
        return [[raw.array() for raw in outputs] for outputs in self.call_outputs]


def read_measurement(content: bytes, job: Job) -> Measurement:
    """Raises ValueError for a file that the runner cannot have written."""
    measurement = Measurement.model_validate(msgpack.unpackb(content))
    measurement.arrays()
    lists = (measurement.call_arrays(), *(each.calls for each in measurement.iterations))
    if any(len(calls) != len(job.replay) for calls in lists):
        raise ValueError("it has other calls than the job")
    if any(len(sample.sensors) != len(job.sensors) for sample in measurement.samples):
        raise ValueError("it has other sensors than the job")
    return measurement
