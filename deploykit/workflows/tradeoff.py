"""`deploykit tradeoff`. torch loads only once the arguments are known to be sound."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from deploykit.bench.plans import PlanMeter
from deploykit.bench.series import Series
from deploykit.bench.session import Session
from deploykit.bench.subject import artifact_subject
from deploykit.devices.pools.stations import assign
from deploykit.devices.probing.facts import probe
from deploykit.devices.runner.api import build_runner
from deploykit.exporting.api import open_exporter
from deploykit.exporting.search.frontier import frontier
from deploykit.formats.artifact import Artifact, own_files, remove_artifact, require_artifact_folder
from deploykit.formats.config.options import DEFAULT_STEP_DB, BenchOptions, ExportOptions
from deploykit.formats.config.source import ModelSource
from deploykit.formats.config.target import TargetLike, load_target
from deploykit.formats.recipe import Recipe, as_tuned
from deploykit.formats.tradeoff import (
    TRADEOFF,
    TRADEOFF_PAGE,
    Tradeoff,
    TradeoffPoint,
    TradeoffRecord,
)
from deploykit.reports.html import is_own_page
from deploykit.reports.tradeoff import render_tradeoff_page
from deploykit.support.documents import Record, read_document
from deploykit.support.errors import BadInputError
from deploykit.support.files import write_atomically
from deploykit.support.outputs import OUTPUT_REMEDY, remove_files, require_output_folder, writing_to
from deploykit.support.progress import log, step

if TYPE_CHECKING:
    from deploykit.exporting.exporter import Exporter

_SMALLEST_STEP_DB = 0.5
# While there is no tradeoff.json, this file says which folders are ours to replace or remove.
_UNFINISHED = ".deploykit-unfinished-plans.json"


class _Plans(Record):
    format: Literal[1] = 1
    names: tuple[Annotated[str, Field(pattern=r"^plan-\d+$")], ...]


def tradeoff(
    model: str | Path,
    output: Path | str,
    *,
    target: TargetLike | None = None,
    device: str | None = None,
    options: ExportOptions | None = None,
    bench_options: BenchOptions | None = None,
    step_db: float = DEFAULT_STEP_DB,
) -> Tradeoff:
    """Write each plan from the fastest to fp32 as an artifact, measure them all, and chart them."""
    source, folder = ModelSource.parse(model), Path(output)
    options, wanted = as_tuned(options or ExportOptions()), bench_options or BenchOptions()
    start = Recipe.of(options).but(plan=None)
    _require_sound(start, wanted, step_db)
    _require_own_folder(folder)
    # Here --max-drop chooses among the plans. It must not keep any of them from being made.
    exporting = replace(options, max_drop=None)
    with ExitStack() as stack:
        named = [load_target(target)] if target else []
        ((station, hardware),) = assign([device] if device else [], named, stack)
        if station.failure:
            raise station.failure
        bundle = build_runner(hardware.abi, options.backend)
        exporter = stack.enter_context(open_exporter(source, hardware, exporting))
        if options.max_drop is not None:
            exporter.require_metric()
        connection = stack.enter_context(station.connect())
        facts = station.facts or probe(connection)
        measuring = wanted.over(BenchOptions.stored(hardware.bench))
        session = Session(connection, facts, hardware, measuring)
        threads = _thread_count(wanted.threads, emulated=bool(facts.emulated))
        meter = stack.enter_context(PlanMeter(session, connection.interrupt, threads))
        if facts.emulated:
            exporter.spare_a_core()

        def build(recipe: Recipe) -> Artifact:
            artifact = exporter.candidate(recipe)
            bundle.require_job(source.name, artifact_subject(artifact).job())
            meter.announce(artifact)
            return artifact

        rungs = frontier(start, build, exporter.options.min_sqnr, step_db)
        stack.enter_context(writing_to(folder))
        artifacts = _publish(exporter, rungs, folder, threads, options.max_drop)
        with step(f"Measuring {len(artifacts)} plan(s) on {station.id}"):
            points = tuple(map(_point, artifacts, meter.measure(artifacts)))
        limit = artifacts[0].manifest.cheaper_plan_problem
        result = Tradeoff(folder, source.name, points, options.max_drop, limit)
        _require_own_folder(folder)
        write_atomically(folder / TRADEOFF, TradeoffRecord(points=points).model_dump_json(indent=2))
        write_atomically(folder / TRADEOFF_PAGE, render_tradeoff_page(result))
        remove_files(folder, [_UNFINISHED])
    return result


def _require_sound(start: Recipe, wanted: BenchOptions, step_db: float) -> None:
    if start.flow == "stock":
        raise BadInputError("The stock flow has only one plan.", "Leave --recipe out.")
    if len(set(wanted.threads)) > 1:
        raise BadInputError(
            "The plans are compared at one thread count.", "Give --threads a single number."
        )
    if wanted.energy_s or wanted.sustain_s:
        raise BadInputError(
            "tradeoff measures neither energy nor sustained speed.",
            "Run push-and-bench on the plans that it writes.",
        )
    if not _SMALLEST_STEP_DB <= step_db < math.inf:
        raise BadInputError(f"--step cannot be {step_db:g}.", f"Use {_SMALLEST_STEP_DB} or more.")


def _thread_count(asked: Sequence[int], *, emulated: bool) -> int:
    if emulated and set(asked) - {1}:  # Waiting threads spin, and that is counted.
        log.warning("Instructions are compared on one thread, so --threads is not used.")
    return asked[0] if asked and not emulated else 1


def _require_own_folder(folder: Path) -> None:
    require_output_folder(folder, _holds_plans)
    for name, is_own in (
        (TRADEOFF, bool(_listed(folder))),
        (TRADEOFF_PAGE, is_own_page(folder / TRADEOFF_PAGE)),
    ):
        if (folder / name).exists() and not is_own:
            raise BadInputError(f"{folder} already holds your {name}.", OUTPUT_REMEDY)


def _holds_plans(folder: Path) -> bool:
    """A run that was interrupted has left only its plans, and their folders may still be empty."""
    if _listed(folder) or _unfinished(folder) or own_files(folder / "plan-1"):
        return True
    return all(
        path.is_dir() and path.match("plan-[0-9]*") and not any(path.glob("[!.]*"))
        for path in folder.glob("[!.]*")
    )


def _unfinished(folder: Path) -> list[str]:
    """The plans that an interrupted run was writing or removing."""
    try:
        return list(read_document(folder / _UNFINISHED, _Plans, "").names)
    except BadInputError:
        return []


def _listed(folder: Path) -> list[str]:
    """The plans of an earlier run in this folder."""
    try:
        return [point.name for point in read_document(folder / TRADEOFF, TradeoffRecord, "").points]
    except BadInputError:
        return []


def _publish(
    exporter: "Exporter",
    rungs: Sequence[Artifact],
    folder: Path,
    threads: int,
    max_drop: float | None,
) -> list[Artifact]:
    """An earlier run's figures go first, so that they never describe other programs."""
    names = [f"plan-{number}" for number in range(1, len(rungs) + 1)]
    _require_own_folder(folder)
    for name in names:
        require_artifact_folder(folder / name)
    surplus = sorted({*_listed(folder), *_unfinished(folder)} - set(names))
    write_atomically(folder / _UNFINISHED, _Plans(names=(*names, *surplus)).model_dump_json())
    remove_files(folder, [TRADEOFF_PAGE, TRADEOFF])
    for name in surplus:
        remove_artifact(folder / name)
    return [
        exporter.publish(found, folder / name, threads, among_others=True, accepted=max_drop)
        for name, found in zip(names, rungs, strict=True)
    ]


def _point(artifact: Artifact, series: Series) -> TradeoffPoint:
    on_device = math.inf if series.sqnr_db is None else series.sqnr_db
    return TradeoffPoint(
        name=artifact.folder.name,
        sqnr_db=min(artifact.manifest.verification.sqnr_db, on_device),
        layer_precisions=artifact.manifest.layer_precisions,
        row=series.row(),
    )
