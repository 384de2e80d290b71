"""Exports mobile architectures of timm and torchvision, and profiles each on a Cortex-A76.

    python benchmarks/zoo.py [--min-sqnr DB] [--size PIXELS] [--output FOLDER] [NAME...]

A NAME is part of a name in architectures.py, or any whole name such as `timm/tinynet_e`. The exit
code is 1 if an export fails or falls back, or spends more than 5% outside the delegate.
"""

import argparse
import logging
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import architectures

from deploykit import DeploykitError, ExportOptions, build_runner, export
from deploykit.devices.emulator.cores import CORES
from deploykit.devices.emulator.jobs import trace_job
from deploykit.devices.emulator.process import Emulator
from deploykit.devices.runner.protocol import Job
from deploykit.formats.artifact import Artifact

MOST_OUTSIDE = 0.05
# Random weights say nothing about accuracy. This floor lets the cheapest plan pass, and still
# rejects a wrong program.
LOW_FLOOR_DB = 3.0
HEADER = (
    "| architecture | fallback | M cycles | partitions | outside | largest other cost |\n"
    "|---|---|---|---|---|---|"
)
_MULTIPLY_ADDS = re.compile("Convolution|Fully Connected|Matrix Multiply")


@dataclass(frozen=True)
class Profile:
    """The estimated cycles of a call, and of each kind of kernel in the delegate and outside it."""

    cycles: int  # These come from a run without the profiler, and include the runtime's own work.
    inside: Counter[str]
    outside: Counter[str]

    @property
    def in_kernels(self) -> int:
        return self.inside.total() + self.outside.total()

    @property
    def share_outside(self) -> float:
        return self.outside.total() / self.in_kernels

    def largest_other_cost(self) -> str:
        """Names the kind of kernel that takes longest, of those that are no multiply-add."""
        for name, cycles in (self.inside + self.outside).most_common():
            if not _MULTIPLY_ADDS.search(name):
                return f"{name} {cycles / self.in_kernels:.1%}"
        return "none"


def profile(artifact: Artifact) -> Profile:
    emulator = Emulator(CORES["cortex-a76"], "arm64-v8a")
    bundle = build_runner(emulator.abi)
    job = Job(program=artifact.program, inputs=artifact.sample_inputs())
    measurement, trace = trace_job(emulator, bundle, job)
    found = Profile(trace.counts(measurement.iterations[0].wall_ns).cycles, Counter(), Counter())
    measurement, trace = trace_job(emulator, bundle, replace(job, profile=True))
    for call in measurement.kernels:
        kind = re.sub(r"^native_call_|( \(|\.| #).*", "", call.name)
        side = found.inside if call.delegated else found.outside
        side[kind] += trace.counts(call.duration_ns).cycles
    return found


def row(name: str, folder: Path, options: ExportOptions) -> tuple[str, bool]:
    """Returns an architecture's line of the table, and whether it passes."""
    try:
        artifact = export(architectures.__file__, folder, options=options)
        found = profile(artifact)
    except DeploykitError as error:
        return f"| {name} | failed: {error.message} | | | | |", False
    fallback = next((it for it in artifact.manifest.warnings if "because otherwise" in it), None)
    cells = (
        name,
        fallback or "no",
        f"{found.cycles / 1e6:.2f}",
        str(artifact.manifest.partitions),
        f"{found.share_outside:.1%}",
        found.largest_other_cost(),
    )
    return f"| {' | '.join(cells)} |", not fallback and found.share_outside <= MOST_OUTSIDE


def chosen(wanted: Sequence[str]) -> list[str]:
    matches = (
        [it for it in architectures.NAMES if part in it] or [part] for part in wanted or [""]
    )
    return list(dict.fromkeys(name for names in matches for name in names))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--min-sqnr", type=float, default=LOW_FLOOR_DB, metavar="DB")
    parser.add_argument("--size", type=int, default=architectures.USUAL_SIZE, metavar="PIXELS")
    parser.add_argument("--output", type=Path, default=Path("runs/zoo"), metavar="FOLDER")
    given = parser.parse_args()
    names = chosen(given.names)
    if unknown := [it for it in names if not it.startswith(("timm/", "torchvision/"))]:
        parser.error(f"{unknown[0]} is not in the zoo. Write timm/NAME or torchvision/NAME.")
    logging.disable(logging.WARNING)
    print(HEADER, flush=True)
    failed = []
    for name in names:
        arguments = {"name": name, "size": given.size}
        options = ExportOptions(min_sqnr=given.min_sqnr, check_slices=False, model_args=arguments)
        line, passes = row(name, given.output / name, options)
        print(line, flush=True)
        failed += [] if passes else [name]
    print(f"\n{len(names) - len(failed)} of {len(names)} pass.", *failed, sep="\nFAILED  ")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
