"""deploykit beside the stock flow, LiteRT and ONNX Runtime, as the tables of docs/performance.md.

    python benchmarks/compare.py [MODEL.py...] [--pretrained] [--target NAME]... [--effort high]

Each competitor runs at its fastest precision that keeps 25 dB on inputs that calibration never saw.
ARM code runs under user-mode QEMU. The peers take part if the `peers` extra is installed.
Conversions, exports and counts are kept in deploykit's cache, so a second run repeats only what
has changed.
"""

import argparse
import json
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import peer_runtimes
import torch
from competitors import Subject
from executorch.extension.pybindings import portable_lib
from peers import PeerModel
from peers_on_arm import run_peers

from deploykit import Artifact, build_runner, load_target
from deploykit.devices import emulator as emulator_package
from deploykit.devices.emulator.cores import CORES
from deploykit.devices.emulator.jobs import trace_job
from deploykit.devices.emulator.process import Emulator
from deploykit.devices.emulator.trace import Counts
from deploykit.devices.runner.protocol import Job
from deploykit.formats.config.options import DEFAULT_EFFORT, DEFAULT_MIN_SQNR_DB, HIGH_EFFORT
from deploykit.formats.config.target import Target
from deploykit.support.files import (
    cache_dir,
    combined_digest,
    folder_digest,
    sha256_of,
    write_atomically,
)

TARGETS = ("arm64-dotprod", "arm64-baseline", "arm32-neon", "host")
PRETRAINED = ("resnet18", "resnet50", "dinov2", "minilm", "whisper_encoder")
FLOORS_DB = [DEFAULT_MIN_SQNR_DB + more for more in (0, 1, 3)]
ROUNDS, ROUND_S = 15, 0.05
CYCLES, INSTRUCTIONS, TIME = (
    "Millions of estimated cycles",
    "Millions of instructions",
    "Milliseconds",
)


@dataclass(frozen=True)
class Entry:
    tool: str
    precision: str
    costs: Mapping[str, float]  # By unit.
    sqnr_db: float


def count_on_arm(subject: Subject, target: Target) -> Iterator[Entry]:
    emulator = Emulator(CORES[str(target.emulated_cpu)], target.abi)
    count = partial(_recorded_count, subject, emulator)
    yield from own_entries(lambda floor_db: count(subject.own_artifact(target, floor_db)))
    yield from map(count, subject.stock_artifacts)
    records = {
        peer: _record(subject, emulator, peer.file, sha256_of(Path(peer_runtimes.__file__)))
        for peer in subject.peer_models(target)
    }
    if missing := [peer for peer, record in records.items() if not record.exists()]:
        for peer, entry in _count_peers(subject, emulator, missing):
            _write(records[peer], entry)
    yield from (_read(record) for record in records.values() if record.exists())


def own_entries(measure: Callable[[float], Entry]) -> Iterator[Entry]:
    """As the other tools move on to a safer precision, deploykit moves on to a higher floor."""
    for floor_db in FLOORS_DB:
        entry = measure(floor_db)
        above = floor_db > DEFAULT_MIN_SQNR_DB
        yield replace(entry, precision=f"--min-sqnr {floor_db:g}" if above else "")
        if entry.sqnr_db >= DEFAULT_MIN_SQNR_DB:
            return


def _recorded_count(subject: Subject, emulator: Emulator, artifact: Artifact) -> Entry:
    record = _record(subject, emulator, artifact.program, build_runner(emulator.abi).folder.name)
    if not record.exists():
        _write(record, _count_artifact(subject, emulator, artifact))
    return _read(record)


def _count_artifact(subject: Subject, emulator: Emulator, artifact: Artifact) -> Entry:
    """Accuracy is the worse of ARM's on one unseen input and the host's on all of them."""
    job = Job(program=artifact.program, inputs=subject.unseen[0])
    measurement, trace = trace_job(emulator, build_runner(emulator.abi), job)
    on_host = list(map(_in_process(artifact), subject.unseen))
    sqnr_db = min(subject.sqnr_db([measurement.arrays()]), subject.sqnr_db(on_host))
    counts = trace.counts(measurement.iterations[0].wall_ns)
    return Entry(artifact.manifest.flow, artifact.manifest.precision, _costs(counts), sqnr_db)


def _count_peers(
    subject: Subject, emulator: Emulator, peers: Sequence[PeerModel]
) -> Iterator[tuple[PeerModel, Entry]]:
    """Accuracy is ARM's on two unseen inputs, since an x86 host would run other kernels."""
    results = run_peers(emulator, [peer.file for peer in peers], subject.unseen)
    for peer in peers:
        if calls := results.get(peer.file):
            yield (
                peer,
                Entry(
                    peer.tool, peer.precision, _costs(calls.counts), subject.sqnr_db(calls.outputs)
                ),
            )


def _costs(counts: Counts) -> dict[str, float]:
    return {CYCLES: counts.cycles / 1e6, INSTRUCTIONS: counts.instructions / 1e6}


def _record(subject: Subject, emulator: Emulator, program: Path, runner: str) -> Path:
    """Where the cache keeps a count, under everything that it depends on."""
    parts = {
        "model": subject.digest,
        "program": sha256_of(program),
        "runner": runner,
        "core": repr((emulator.abi, emulator.core.qemu_cpu, emulator.core.plugin_settings())),
        "plugin": folder_digest(Path(emulator_package.__file__).with_name("plugin")),
    }
    return cache_dir() / "benchmark" / "counts" / f"{combined_digest(parts)}.json"


def _write(record: Path, entry: Entry) -> None:
    write_atomically(record, json.dumps(asdict(entry)))


def _read(record: Path) -> Entry:
    return Entry(**json.loads(record.read_text()))


def _in_process(artifact: Artifact) -> peer_runtimes.Call:
    module = portable_lib._load_for_executorch(str(artifact.program))
    return lambda inputs: [
        output.numpy() for output in module.forward(tuple(map(torch.from_numpy, inputs)))
    ]


def time_on_host(subject: Subject, target: Target) -> Iterator[Entry]:
    """One thread, and every competitor in turn in each round."""
    calls = {("deploykit", ""): _in_process(subject.own_artifact(target))}
    for artifact in subject.stock_artifacts:
        calls["stock", artifact.manifest.precision] = _in_process(artifact)
    for peer in subject.peer_models(target):
        try:
            calls[peer.tool, peer.precision] = peer_runtimes.load(peer.file)
        except Exception as error:
            print(f"{peer.file} does not load: {error}", file=sys.stderr)
    times: dict[tuple[str, str], list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            times[name].append(_median_ms(partial(call, subject.unseen[0])))
    for name, call in calls.items():
        sqnr_db = subject.sqnr_db(list(map(call, subject.unseen)))
        yield Entry(*name, {TIME: median(times[name])}, sqnr_db)


def _median_ms(call: Callable[[], object]) -> float:
    call()
    samples: list[float] = []
    while sum(samples) < ROUND_S:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return 1e3 * median(samples)


def print_table(title: str, unit: str, results: Mapping[str, Sequence[Entry]]) -> None:
    """Each tool is shown at the precision that is cheapest in this unit."""
    tools = list(dict.fromkeys(entry.tool for entries in results.values() for entry in entries))
    print(f"\n{unit} {title}\n\n| model | {' | '.join(tools)} | gain over stock |")
    print("|" + "---|" * (len(tools) + 2))
    gains = []
    for name, entries in results.items():
        right = [entry for entry in entries if entry.sqnr_db >= DEFAULT_MIN_SQNR_DB]
        best = {entry.tool: entry for entry in sorted(right, key=lambda entry: -entry.costs[unit])}
        cells = [_cell(best[tool], unit) if tool in best else "none" for tool in tools]
        if {"stock", "deploykit"} <= set(best):
            gains.append(best["stock"].costs[unit] / best["deploykit"].costs[unit])
            cells.append(f"{gains[-1]:.2f}")
        else:
            cells.append("n/a")
        print(f"| {name} | {' | '.join(cells)} |")
    if len(gains) == len(results):
        print(f"\nGeometric mean of the gains: {geometric_mean(gains):.2f}", flush=True)


def _cell(entry: Entry, unit: str) -> str:
    cost = entry.costs[unit]
    figure = f"{cost:.4g}" if cost < 1000 else f"{cost:.0f}"
    precision = f"{entry.precision}, " if entry.precision else ""
    return f"{figure} ({precision}{entry.sqnr_db:.0f} dB)"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--pretrained", action="store_true", help="add the models of examples/")
    parser.add_argument("--target", action="append")
    parser.add_argument("--effort", choices=(DEFAULT_EFFORT, HIGH_EFFORT), default=DEFAULT_EFFORT)
    parser.add_argument("--all", action="store_true", help="also list every precision that ran")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    portable_lib._unsafe_reset_threadpool(1)
    here = Path(__file__).parent
    paths = arguments.models or sorted((here / "models").glob("*.py"))
    if arguments.pretrained:
        paths += [here.parent / "examples" / f"{name}.py" for name in PRETRAINED]
    subjects = {path.stem: Subject(path, arguments.effort) for path in paths}
    for target in map(load_target, arguments.target or TARGETS):
        if target.emulated_cpu:
            measure, units = count_on_arm, (CYCLES, INSTRUCTIONS)
            title = f"on an emulated {target.emulated_cpu}, {target.abi}"
        else:
            measure, units, title = time_on_host, (TIME,), "on the host"
        results = {}
        for name, subject in subjects.items():
            results[name] = list(measure(subject, target))
            for entry in results[name] if arguments.all else ():
                cells = ", ".join(_cell(entry, unit) for unit in units)
                print(f"{target.name} {name} {entry.tool}: {cells}", flush=True)
        for unit in units:
            print_table(title, unit, results)


if __name__ == "__main__":
    main()
