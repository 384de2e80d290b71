"""The speech model's CPU usage on 32-bit QNNPACK, at 100 calls a second, on a virtual phone.

    python benchmarks/speech_cpu.py

It needs `deploykit runner build --abi armeabi-v7a --backend qnnpack`. The phone has two cores that
take turns, and its clock advances a nanosecond for each instruction. Its times are no real phone's,
and a second thread cannot shorten them.
"""

import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from competitors import Subject

from deploykit import ExportOptions, Recipe, build_runner, load_target
from deploykit.bench.judging.statistics import cpu_percent, idle_cpu_ms
from deploykit.devices.runner.protocol import Job
from deploykit.devices.runner.remote import RemoteRunner
from deploykit.devices.virtual.machine import launch
from deploykit.exporting.exporter import Exporter
from deploykit.support.accuracy import worst_sqnr_db

RECIPES = {
    "fp32": Recipe(flow="stock", precision="fp32"),
    "naive int8": Recipe(flow="stock", precision="int8"),
    "deploykit int8": Recipe(precision="int8"),
}


@dataclass(frozen=True)
class Usage:
    name: str
    threads: int
    latency_ms: float
    cpu_percent: float | None  # 100 is one core.
    idle_cpu_ms: float
    late_calls: int
    sqnr_db: float  # Of the device's output against the eager model's, on an unseen input.


def measure(calls: int) -> Iterator[Usage]:
    bundle, target = build_runner("armeabi-v7a", "qnnpack"), load_target("arm32-neon")
    subject = Subject(Path(__file__).with_name("models") / "speech_subsampler.py")
    paced = {"inputs": subject.unseen[0], "rate_hz": 100, "warmup": 2, "iterations": calls}
    phone = launch(target.emulated_cpu, cores=2, take_turns=True)
    try:
        with phone.connect() as device:
            runner = RemoteRunner(device, bundle)
            for name, recipe in RECIPES.items():
                with Exporter(subject.model, target, ExportOptions(backend="qnnpack")) as exporter:
                    program = exporter.candidate(recipe).program
                for threads in (1, 2):
                    result = runner.run(Job(program=program, threads=threads, **paced))
                    yield Usage(
                        name,
                        threads,
                        float(np.median([call.wall_ns for call in result.iterations])) / 1e6,
                        cpu_percent([result], paced=True),
                        idle_cpu_ms([result]),
                        sum(call.late for call in result.iterations),
                        worst_sqnr_db(subject.references[0], result.arrays()),
                    )
    finally:
        phone.stop()


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for row in measure(calls=20):
        print(
            f"{row.name}, {row.threads} thread(s): {row.latency_ms:.2f} emulated ms, "
            f"{row.cpu_percent:.1f}% CPU, {row.idle_cpu_ms:.2f} ms of it between calls, "
            f"{row.late_calls} late, {row.sqnr_db:.1f} dB",
            flush=True,
        )


if __name__ == "__main__":
    main()
