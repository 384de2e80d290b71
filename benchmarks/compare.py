"""deploykit beside the stock flow and four other runtimes, as the tables of docs/performance.md.

    python benchmarks/compare.py [MODEL.py...] [--pretrained] [--target NAME]... [--tool NAME]...

Each competitor runs at its fastest setting that keeps the floor on inputs that calibration never
saw. ARM code runs under user-mode QEMU. LiteRT, ONNX Runtime, ncnn and MNN take part if the `peers`
extra is installed; `make compare` runs this script in an environment that has it. Conversions,
exports and counts are kept in deploykit's cache, so a second run repeats only what has changed.
"""

import argparse
import logging
import math
import platform
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import peer_runtimes
import torch
from competitors import PEERS, Stock, Subject
from entries import CYCLES, INSTRUCTIONS, NOT_MEASURED, TIME, Entry, recorded, worthwhile_entries
from executorch.extension.pybindings import portable_lib
from peers import ConversionError, Peer, Setting
from peers_on_arm import SCRIPT, RunError, run_on_arm, run_on_host

from deploykit import build_runner, load_target
from deploykit.devices import emulator as emulator_package
from deploykit.devices.emulator.cores import CORES
from deploykit.devices.emulator.jobs import trace_job
from deploykit.devices.emulator.pipelines import Kind
from deploykit.devices.emulator.process import Emulator
from deploykit.devices.emulator.trace import Counts
from deploykit.devices.runner.protocol import Job
from deploykit.formats.config.options import DEFAULT_EFFORT, DEFAULT_MIN_SQNR_DB, HIGH_EFFORT
from deploykit.formats.config.target import Target
from deploykit.support.files import folder_digest, sha256_of

TARGETS = ("arm64-dotprod", "arm64-baseline", "arm32-neon", "host")
PRETRAINED = (
    "mobilenet_v3_small",
    "efficientnet_lite0",
    "resnet18",
    "resnet50",
    "minilm",
    "distilbert",
    "whisper_encoder",
)
OWN = "deploykit"
TOOLS = {OWN: OWN} | {kind.name.lower().replace(" ", ""): kind.name for kind in (Stock, *PEERS)}
MARGINS_DB = (0, 1, 3)
ROUNDS, ROUND_S = 15, 0.05


@dataclass(frozen=True)
class Choices:
    tools: Collection[str]
    floor_db: float
    cached: bool  # No competitor is measured anew.


def count_on_arm(subject: Subject, target: Target, choices: Choices) -> Iterator[Entry]:
    emulator = Emulator(CORES[str(target.emulated_cpu)], target.abi)

    def own(floor_db: float | None) -> Entry | None:
        program = subject.own_artifact(target, floor_db).program
        parts = {"model": subject.digest, "program": sha256_of(program)}
        return recorded(
            parts | _machine(emulator, build_runner(emulator.abi).folder.name),
            lambda: Entry(OWN, "", *_count_program(subject, emulator, program)),
        )

    if OWN in choices.tools:
        yield from own_entries(own, choices.floor_db)
    for competitor in subject.competitors(target):
        if competitor.name in choices.tools:
            yield from _count_competitor(subject, target, emulator, competitor, choices)


def own_entries(
    measure: Callable[[float | None], Entry], floor_db: float = DEFAULT_MIN_SQNR_DB
) -> Iterator[Entry]:
    """As the other tools move on to a safer precision, deploykit moves on to a higher floor.

    It begins with default options, which judge a classifier by its KL divergence and not in dB.
    """
    defaults = [None] if floor_db == DEFAULT_MIN_SQNR_DB else []
    for asked_db in (*defaults, *(floor_db + margin_db for margin_db in MARGINS_DB)):
        entry = measure(asked_db)
        yield replace(entry, precision=f"--min-sqnr {asked_db:g}" if asked_db else "")
        if asked_db and entry.passes(floor_db):
            return


def _count_competitor(
    subject: Subject, target: Target, emulator: Emulator, competitor: Peer, choices: Choices
) -> Iterator[Entry]:
    is_stock = isinstance(competitor, Stock)
    runner = build_runner(emulator.abi).folder.name if is_stock else sha256_of(SCRIPT)

    def try_on_host(setting: Setting) -> tuple[dict[str, float], float]:
        if is_stock:
            return {}, subject.sqnr_db(list(map(_in_process(setting.file()), subject.unseen)))
        if not _host_multiplies_bytes_exactly():
            return {}, math.inf
        return {}, subject.sqnr_db(run_on_host(setting, subject.unseen))

    def count(setting: Setting) -> tuple[dict[str, float], float]:
        """A peer's accuracy is ARM's on two unseen inputs, since the host runs other kernels."""
        if is_stock:
            return _count_program(subject, emulator, setting.file())
        counts, outputs = run_on_arm(emulator, competitor.runtime, setting, subject.unseen)
        return _costs(counts), subject.sqnr_db(outputs)

    def entry(
        measure: Callable[[Setting], tuple[dict[str, float], float]],
        place: Mapping[str, str],
        setting: Setting,
    ) -> Entry | None:
        def attempt() -> Entry:
            try:
                return Entry(competitor.name, setting.name, *measure(setting))
            except (ConversionError, RunError) as error:
                return Entry(competitor.name, setting.name, {}, note=f"fails: {error}")

        parts = {"tool": competitor.digest, "setting": repr((setting.name, setting.options))}
        return recorded({**parts, **place}, None if choices.cached else attempt)

    core = emulator.core
    return worthwhile_entries(
        competitor.name,
        competitor.settings(target),
        choices.floor_db,
        on_host=partial(entry, try_on_host, {"runner": runner}),
        on_arm=partial(entry, count, _machine(emulator, runner)),
        cycles_per_float_instruction=max(core.pipeline[Kind.FLOAT][0]) * core.stalls.factor,
    )


def _host_multiplies_bytes_exactly() -> bool:
    """Without VNNI, the peers' x86 kernels saturate, so the host says little about ARM."""
    return platform.machine() == "aarch64" or "vnni" in Path("/proc/cpuinfo").read_text()


def _count_program(
    subject: Subject, emulator: Emulator, program: Path
) -> tuple[dict[str, float], float]:
    """Accuracy is the worse of ARM's on one unseen input and the host's on all of them."""
    job = Job(program=program, inputs=subject.unseen[0])
    measurement, trace = trace_job(emulator, build_runner(emulator.abi), job)
    on_host = list(map(_in_process(program), subject.unseen))
    sqnr_db = min(subject.sqnr_db([measurement.arrays()]), subject.sqnr_db(on_host))
    return _costs(trace.counts(measurement.iterations[0].wall_ns)), sqnr_db


def _costs(counts: Counts) -> dict[str, float]:
    return {CYCLES: counts.cycles / 1e6, INSTRUCTIONS: counts.instructions / 1e6}


def _machine(emulator: Emulator, runner: str) -> dict[str, str]:
    """What a count depends on, beside the program."""
    return {
        "runner": runner,
        "core": repr((emulator.abi, emulator.core.qemu_cpu, emulator.core.plugin_settings())),
        "plugin": folder_digest(Path(emulator_package.__file__).with_name("plugin")),
    }


def _in_process(program: Path) -> peer_runtimes.Call:
    module = portable_lib._load_for_executorch(str(program))
    return lambda inputs: [
        output.numpy() for output in module.forward(tuple(map(torch.from_numpy, inputs)))
    ]


def time_on_host(subject: Subject, target: Target, choices: Choices) -> Iterator[Entry]:
    """One thread, and every competitor in turn in each round."""
    calls = {}
    if OWN in choices.tools:
        asked_db = None if choices.floor_db == DEFAULT_MIN_SQNR_DB else choices.floor_db
        calls[OWN, ""] = _in_process(subject.own_artifact(target, asked_db).program)
    for competitor in subject.competitors(target):
        for setting in competitor.settings(target) if competitor.name in choices.tools else ():
            try:
                calls[competitor.name, setting.name] = _load_on_host(subject, competitor, setting)
            except (ConversionError, RunError) as error:
                yield Entry(competitor.name, setting.name, {}, note=f"fails: {error}")
    times: dict[tuple[str, str], list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            times[name].append(_median_ms(partial(call, subject.unseen[0])))
    for name, call in calls.items():
        sqnr_db = subject.sqnr_db(list(map(call, subject.unseen)))
        yield Entry(*name, {TIME: median(times[name])}, sqnr_db)


def _load_on_host(subject: Subject, competitor: Peer, setting: Setting) -> peer_runtimes.Call:
    if isinstance(competitor, Stock):
        return _in_process(setting.file())
    run_on_host(setting, subject.unseen)  # A model that crashes does so in that process.
    return peer_runtimes.load(setting.file(), setting.options)


def _median_ms(call: Callable[[], object]) -> float:
    call()
    samples: list[float] = []
    while sum(samples) < ROUND_S:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return 1e3 * median(samples)


def print_table(
    title: str,
    unit: str,
    results: Mapping[str, Sequence[Entry]],
    floor_db: float = DEFAULT_MIN_SQNR_DB,
) -> None:
    """Each tool is shown at the precision that is cheapest in this unit."""
    tools = list(dict.fromkeys(entry.tool for entries in results.values() for entry in entries))
    print(f"\n{unit} {title}\n\n| model | {' | '.join(tools)} | gain over stock |")
    print("|" + "---|" * (len(tools) + 2))
    gains = []
    for name, entries in results.items():
        right = [entry for entry in entries if entry.passes(floor_db)]
        best = {entry.tool: entry for entry in sorted(right, key=lambda entry: -entry.costs[unit])}
        unfinished = {entry.tool for entry in entries if entry.note == NOT_MEASURED}
        cells = [_best_cell(best.get(tool), unit, tool in unfinished) for tool in tools]
        if {"stock", OWN} <= set(best) - unfinished:
            gains.append(best["stock"].costs[unit] / best[OWN].costs[unit])
            cells.append(f"{gains[-1]:.2f}")
        else:
            cells.append("n/a")
        print(f"| {name} | {' | '.join(cells)} |")
    if len(gains) == len(results):
        print(f"\nGeometric mean of the gains: {geometric_mean(gains):.2f}", flush=True)


def _best_cell(best: Entry | None, unit: str, unfinished: bool) -> str:
    """A setting that was not measured may be cheaper than the best of the others."""
    if best is None:
        return NOT_MEASURED if unfinished else "none"
    return f"at most {_cell(best, unit)}" if unfinished else _cell(best, unit)


def _cell(entry: Entry, unit: str) -> str:
    cost = entry.costs[unit]
    figure = f"{cost:.4g}" if cost < 1000 else f"{cost:.0f}"
    precision = f"{entry.precision}, " if entry.precision else ""
    return f"{figure} ({precision}{entry.sqnr_db:.0f} dB)"


def _figures(entry: Entry, units: Sequence[str]) -> str:
    if not entry.costs:
        return entry.note
    return f"{' / '.join(f'{entry.costs[unit]:.5g}' for unit in units)} ({entry.sqnr_db:.1f} dB)"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--pretrained", action="store_true", help="take seven models of examples/")
    parser.add_argument("--target", action="append")
    parser.add_argument("--tool", action="append", choices=TOOLS, help="take only these tools")
    parser.add_argument("--min-sqnr", type=float, default=DEFAULT_MIN_SQNR_DB, metavar="DB")
    parser.add_argument("--effort", choices=(DEFAULT_EFFORT, HIGH_EFFORT), default=DEFAULT_EFFORT)
    parser.add_argument("--all", action="store_true", help="also list every setting")
    parser.add_argument(
        "--cached", action="store_true", help="on ARM, measure no tool but deploykit anew"
    )
    return parser.parse_args()


def model_paths(named: Sequence[Path], pretrained: bool) -> list[Path]:
    here = Path(__file__).parent
    if pretrained:
        return [*named, *(here.parent / "examples" / f"{name}.py" for name in PRETRAINED)]
    return list(named) or sorted((here / "models").glob("*.py"))


def main() -> None:
    arguments = _arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    portable_lib._unsafe_reset_threadpool(1)
    tools = [TOOLS[name] for name in arguments.tool or TOOLS]
    for kind in PEERS:
        if kind.name in tools and not kind.is_installed():
            print(f"{kind.name} is left out, as the `peers` extra is missing.", file=sys.stderr)
    choices = Choices(tools, arguments.min_sqnr, arguments.cached)
    paths = model_paths(arguments.models, arguments.pretrained)
    subjects = {path.stem: Subject(path, arguments.effort) for path in paths}
    for target in map(load_target, arguments.target or TARGETS):
        if target.emulated_cpu:
            measure, units = count_on_arm, (CYCLES, INSTRUCTIONS)
            title = f"on an emulated {target.emulated_cpu}, {target.abi}"
        else:
            measure, units, title = time_on_host, (TIME,), "on the host"
        results: dict[str, list[Entry]] = {name: [] for name in subjects}
        for name, subject in subjects.items():
            for entry in measure(subject, target, choices):
                results[name].append(entry)
                if arguments.all or entry.note.startswith("fails"):
                    label = f"{target.name} {name} {entry.tool} {entry.precision}".strip()
                    print(f"{label}: {_figures(entry, units)}", flush=True)
        for unit in units:
            print_table(title, unit, results, choices.floor_db)


if __name__ == "__main__":
    main()
