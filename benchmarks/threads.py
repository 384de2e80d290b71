"""Times each rewrite that adds ops against the graph that it replaces, on one and on two threads.

    python benchmarks/threads.py [MODEL.py...] [--precision auto] [--target host] [--every-model]

Each model is exported with all rules, and again without each rule that applied. Both are timed on
this computer, whatever the target. It fails if a rewrite that adds ops is slower on two
threads. The computer must be idle.
"""

import argparse
import logging
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
from competitors import Subject
from executorch.extension.pybindings import portable_lib

from deploykit import Artifact, ExportOptions, Recipe, load_target
from deploykit.backends.xnnpack.program import open_program
from deploykit.backends.xnnpack.reading.program_kernels import kernels_by_step
from deploykit.exporting.exporter import Exporter

ROUNDS, ROUND_S = 21, 0.02
NOISE = 1.05  # A program that is timed against itself stays within this ratio.


@dataclass(frozen=True)
class Pair:
    model: str
    rule: str
    artifacts: tuple[Artifact, Artifact]  # With the rule, and without it.
    inputs: Sequence[torch.Tensor]

    @property
    def kernels(self) -> list[int]:
        return [_kernels(artifact.program) for artifact in self.artifacts]


def _kernels(path: Path) -> int:
    with open_program(path) as program:
        steps = kernels_by_step(program, program.root.execution_plan[0])
        return sum(len(kernels) for _, kernels in steps)


def pairs(
    paths: Sequence[Path], precision: str, target: str, *, every_model: bool
) -> Iterator[Pair]:
    done = set[str]()
    for path in paths:
        subject, recipe = Subject(path), Recipe(precision=precision)
        inputs = list(map(torch.from_numpy, subject.unseen[0]))
        with Exporter(subject.model, load_target(target), ExportOptions()) as exporter:
            rewritten = exporter.candidate(recipe)
            for rule in (each.rule for each in rewritten.manifest.rewrites):
                if every_model or rule not in done:
                    done.add(rule)
                    without = exporter.candidate(recipe.without([rule]))
                    yield Pair(path.stem, rule, (rewritten, without), inputs)


def time_ratio(pair: Pair, threads: int) -> float:
    """The median of the rounds, in each of which both programs take their turn."""
    portable_lib._unsafe_reset_threadpool(threads)
    programs = [portable_lib._load_for_executorch(str(it.program)) for it in pair.artifacts]

    def quickest(index: int) -> float:
        times: list[float] = []
        while sum(times) < ROUND_S or len(times) < 3:
            start = time.perf_counter()
            programs[index].forward(pair.inputs)
            times.append(time.perf_counter() - start)
        return min(times)

    return median(quickest(0) / quickest(1) for _ in range(ROUNDS))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--target", default="host")
    parser.add_argument("--every-model", action="store_true", help="not only a rule's first")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    paths = arguments.models or sorted(Path(__file__).parent.glob("*models/*.py"))
    found = list(
        pairs(paths, arguments.precision, arguments.target, every_model=arguments.every_model)
    )
    print("| rule | model | kernels with and without | time on one thread | on two |")
    print("|---|---|---|---|---|")
    slower = []
    for pair in (it for it in found if it.kernels[0] > it.kernels[1]):
        one, two = (time_ratio(pair, threads) for threads in (1, 2))
        counts = ", ".join(map(str, pair.kernels))
        print(f"| {pair.rule} | {pair.model} | {counts} | {one:.2f} | {two:.2f} |", flush=True)
        slower += [pair.rule] if two > NOISE else []
    sys.exit(f"Slower on two threads: {', '.join(slower)}" if slower else 0)


if __name__ == "__main__":
    main()
