"""`deploykit tune`. torch loads only once the arguments are known to be sound."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from deploykit.bench.session import Session
from deploykit.devices.pools.stations import assign
from deploykit.devices.probing.facts import Facts, probe
from deploykit.devices.runner.api import build_runner
from deploykit.exporting.api import open_exporter
from deploykit.formats.artifact import require_artifact_folder
from deploykit.formats.case import require_method
from deploykit.formats.config.options import DEFAULT_TIMEOUT_S, BenchOptions, ExportOptions
from deploykit.formats.config.source import ModelSource
from deploykit.formats.config.target import Target, TargetLike, load_target
from deploykit.formats.recipe import Recipe, as_tuned
from deploykit.formats.trials import COUNTED, Objective, Tuning
from deploykit.support.errors import BadInputError
from deploykit.support.files import cache_dir, combined_digest
from deploykit.support.progress import log, step
from deploykit.workflows.tuning.referee import Referee

DEFAULT_BUDGET_S = 600.0
_TIMING: dict[str, Any] = {"rounds": 7, "warmup": 3}
_COUNTING: dict[str, Any] = {"rounds": 1, "warmup": 0, "iterations": 1}


def tune(
    model: str | Path,
    output: Path | str,
    *,
    target: TargetLike | None = None,
    device: str | None = None,
    options: ExportOptions | None = None,
    objective: Objective | None = None,
    threads: Sequence[int] = (),
    budget_s: float = DEFAULT_BUDGET_S,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    method: str | None = None,
) -> Tuning:
    """Write the best artifact that meets the floor, with its recipe. Run again, it resumes.

    A model with named methods is ranked by its workload, or else by `method`.
    """
    deadline = time.monotonic() + budget_s
    source, folder = ModelSource.parse(model), Path(output)
    options = as_tuned(options or ExportOptions())
    require_artifact_folder(folder)
    start = Recipe.of(options).but(plan=None)
    wanted = BenchOptions(threads=threads, timeout_s=timeout_s)
    with ExitStack() as stack:
        named = [load_target(target)] if target else []
        ((station, hardware),) = assign([device] if device else [], named, stack)
        if station.failure:
            raise station.failure
        bundle = build_runner(hardware.abi, options.backend)
        exporter = stack.enter_context(open_exporter(source, hardware, options))
        require_method(source.name, method, exporter.methods.named)
        connection = stack.enter_context(station.connect())
        facts = station.facts or probe(connection)
        ranking = _objective(objective, facts)
        rounds = _COUNTING if ranking in COUNTED else _TIMING
        measuring = wanted.over(BenchOptions(pin=hardware.bench.pin, **rounds))
        setting = {"export": exporter.digest, "device": station.id, "objective": ranking}
        setting |= {"method": method} if method else {}
        journal = cache_dir() / "tuning" / f"{combined_digest(setting)}.json"
        referee = Referee(Session(connection, facts, hardware, measuring), ranking, journal, method)
        with step(f"Tuning {source.name} on {station.id}", budget_s):
            from deploykit.workflows.tuning.search import Search  # This loads ExecuTorch.

            counts = _thread_counts(threads, hardware, facts, ranking)
            search = Search(exporter, bundle, referee, ranking, counts, deadline)
            winner, gain = search.run(start)
        artifact = exporter.publish(winner.artifact, folder, winner.threads)
        if not search.untried:
            journal.unlink(missing_ok=True)
    trials, untried = tuple(search.trials), tuple(search.untried)
    return Tuning(artifact, artifact.recipe(), station.id, ranking, trials, gain, untried)


def _objective(asked: Objective | None, facts: Facts) -> Objective:
    if facts.emulated and asked not in (None, *COUNTED):
        raise BadInputError(
            f"An emulated clock cannot rank by {asked}.",
            "Leave --objective out, or use a real phone.",
        )
    if asked == "cycles" and not facts.emulated:
        raise BadInputError(
            "Estimated cycles rank only on an emulated device.",
            "Leave --objective out, so that this device is timed.",
        )
    return asked or ("instructions" if facts.emulated else "latency")


def _thread_counts(
    asked: Sequence[int], target: Target, facts: Facts, objective: Objective
) -> list[int]:
    if objective in COUNTED:  # Waiting threads spin, and that is counted.
        if set(asked) - {1}:
            log.warning(
                "%s are compared on one thread, so --threads is not used.", objective.title()
            )
        return [1]
    usual = [count for count in (1, 2, 4) if count <= max(min(2, facts.cores), facts.cores // 2)]
    return sorted(set(asked or target.bench.threads or usual))
