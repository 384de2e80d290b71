"""`deploykit tune`. torch loads only once the arguments are known to be sound."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from deploykit.artifact import require_artifact_folder
from deploykit.bench.measure import pinned_cores
from deploykit.bench.options import BenchOptions
from deploykit.devices.facts import Facts, probe
from deploykit.errors import BadInputError
from deploykit.exporting.api import open_exporter
from deploykit.farm.stations import assign
from deploykit.files import cache_dir, combined_digest
from deploykit.options import ExportOptions
from deploykit.progress import log, step
from deploykit.recipe import Recipe, as_tuned
from deploykit.runner.api import build_runner
from deploykit.runner.remote import DEFAULT_TIMEOUT_S
from deploykit.source import ModelSource
from deploykit.target import Target, TargetLike, load_target
from deploykit.trials import Objective, Tuning
from deploykit.tuning.referee import Referee

DEFAULT_BUDGET_S = 600.0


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
) -> Tuning:
    """Write the best artifact that meets the floor, with its recipe. Run again, it resumes."""
    deadline = time.monotonic() + budget_s
    source, folder = ModelSource.parse(model), Path(output)
    options = as_tuned(options or ExportOptions())
    require_artifact_folder(folder)
    start, wanted = Recipe.of(options), BenchOptions(threads=threads, timeout_s=timeout_s)
    with ExitStack() as stack:
        named = [load_target(target)] if target else []
        ((station, hardware),) = assign([device] if device else [], named, stack)
        if station.failure:
            raise station.failure
        bundle = build_runner(hardware.abi, options.backend)
        exporter = stack.enter_context(open_exporter(source, hardware, options))
        connection = stack.enter_context(station.connect())
        facts = station.facts or probe(connection)
        ranking = _objective(objective, facts)
        counts = _thread_counts(wanted.threads, hardware, facts, ranking)
        setting = {"export": exporter.digest, "device": station.id, "objective": ranking}
        journal = cache_dir() / "tuning" / f"{combined_digest(setting)}.json"
        cores = pinned_cores(hardware.bench.pin, hardware, facts, station.id)
        referee = Referee(connection, bundle, cores, ranking, journal, wanted.timeout_s)
        if referee.resumed:
            log.info("Resuming with the measurements of an unfinished run")
        with step(f"Tuning {source.name} on {station.id}", budget_s):
            from deploykit.tuning.search import Search  # Loads ExecuTorch.

            search = Search(exporter, referee, ranking, counts, deadline)
            winner, gain = search.run(start)
        recipe = winner.recipe.but(
            backend=options.backend,
            min_sqnr=options.min_sqnr,
            check_slices=options.check_slices,
            target=hardware.name,
            threads=winner.entrant.threads,
        )
        artifact = exporter.publish(winner.entrant.artifact, recipe, folder)
        if not search.untried:
            referee.forget()
    return Tuning(
        artifact,
        recipe,
        station.id,
        ranking,
        tuple(search.trials),
        gain,
        tuple(search.untried),
    )


def _objective(asked: Objective | None, facts: Facts) -> Objective:
    if facts.emulated and asked not in (None, "instructions"):
        raise BadInputError(
            f"An emulated clock cannot rank by {asked}.",
            "Leave --objective out, or use a real phone.",
        )
    return asked or ("instructions" if facts.emulated else "latency")


def _thread_counts(
    asked: Sequence[int], target: Target, facts: Facts, objective: Objective
) -> list[int]:
    if objective == "instructions":  # Waiting threads spin, and that is counted.
        if set(asked) - {1}:
            log.warning("Instructions are compared on one thread, so --threads is not used.")
        return [1]
    usual = [count for count in (1, 2, 4) if count <= max(min(2, facts.cores), facts.cores // 2)]
    return sorted(set(asked or target.bench.threads or usual))
