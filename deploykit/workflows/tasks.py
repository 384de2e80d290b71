"""Plans the measurements of a run: exports the models, and pairs them with their baselines."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

from deploykit.bench.judging.pairing import counterparts, no_pair_error, with_baseline
from deploykit.bench.judging.verdicts import failed
from deploykit.bench.scheduler import Task
from deploykit.bench.subject import Subject
from deploykit.devices.pools.pool import Pool
from deploykit.devices.pools.stations import Fleet, Station
from deploykit.devices.runner.api import require_runner
from deploykit.formats.config.options import BenchOptions
from deploykit.formats.config.target import COUNTED_BUDGETS, Target
from deploykit.formats.results import DeviceInfo, Row, Run, Status
from deploykit.support.progress import log
from deploykit.workflows.models import ModelRequest, row_names
from deploykit.workflows.subjects import require_runnable, subjects_for

Places = Sequence[tuple[Station | Pool, Target]]
_POOL_ATTEMPTS = 3


def plan_tasks(
    models: Sequence[ModelRequest], places: Places, options: BenchOptions, scratch: Path
) -> list[Task]:
    """Exports each model once for each target. Nothing is exported for an unreachable device."""
    for place, target in places:
        for name in {name for model in models if model.serves(target) for name in model.backends}:
            require_runner(target.abi, name)
        if isinstance(place, Station) and place.facts:
            place.facts.pinned_cores(_settings(options, target).pin, target, place.id)
    exported = cache(partial(subjects_for, models, scratch=scratch, with_findings=options.profile))
    own_pool = cache(lambda station: Fleet(station.id, [station]))
    tasks = []
    for place, target in places:
        settings = _settings(options, target)
        if not isinstance(place, Station):
            tasks += [
                Task(group, target, settings, place, _POOL_ATTEMPTS) for group in exported(target)
            ]
        elif not place.failure:
            # A subject's identity is its place in the run, so each device gets copies.
            subjects = [replace(subject) for group in exported(target) for subject in group]
            tasks.append(Task(subjects, target, settings, own_pool(place)))
    return tasks


def unreachable_rows(
    models: Sequence[ModelRequest], places: Places, options: BenchOptions
) -> list[Row]:
    """A failed row for each case of a device that could not be reached."""
    rows = []
    for station, target in places:
        if not (isinstance(station, Station) and station.failure):
            continue
        settings = _settings(options, target)
        thread_counts = dict.fromkeys(settings.threads) or (None,)
        for (model, _), name in row_names(models, target).items():
            input_names = model.config.input_names(model.home) or (None,)
            for input_name, threads in product(input_names, thread_counts):
                planned = Row(
                    name=name,
                    input_name=input_name,
                    method=model.config.method or "forward",
                    target=target.name,
                    device=DeviceInfo(id=station.id),
                    threads=threads,
                    pin=settings.pin,
                    rate_hz=settings.rate_hz,
                    status=Status.INCOMPLETE,
                )
                rows.append(failed(planned, station.failure))
    return rows


def with_baselines(tasks: Sequence[Task], baseline: Run) -> tuple[list[Task], list[str]]:
    """Gives each subject its counterpart. Also names the baseline's models that have none now."""
    planned = [
        # An emulator compares on one thread, whatever the thread counts of the two runs.
        (subject, row.model_copy(update={"threads": None}) if _is_emulated(task.pool) else row)
        for task in tasks
        for subject in task.subjects
        for row in task.planned_rows(subject, task.pool.name)
        if subject.role == "subject"
    ]
    new, old = [row for _, row in planned], [row for row in baseline.subjects if row.measured]
    found: dict[Subject, list[Row]] = {}
    for (subject, _), rows in zip(planned, counterparts(new, old), strict=True):
        found.setdefault(subject, []).extend(rows)
    if new and not any(found.values()):
        raise no_pair_error(new, baseline)

    def paired(subject: Subject, task: Task) -> Subject:
        if not found.get(subject):
            return replace(subject, unpaired=subject in found)
        subject = with_baseline(subject, baseline, found[subject][0])
        require_runnable(subject.baseline or subject, task.target)
        return subject

    targets = {task.target.name for task in tasks}
    used = [row for rows in found.values() for row in rows]
    dropped = [
        row.model_copy(update={"threads": None}).label
        for row in old
        if row.target in targets
        and not any(row.case.matches(each.case, ["threads"]) for each in used)
    ]
    tasks = [
        replace(task, subjects=[paired(each, task) for each in task.subjects]) for task in tasks
    ]
    return tasks, list(dict.fromkeys(dropped))


def with_counting_thread(task: Task) -> Task:
    """Waiting threads spin, so a gate on instructions needs a row with one thread."""
    counts = any(
        any(getattr(subject.budgets, name) for name in COUNTED_BUDGETS)
        or ((subject.baseline or subject.budgets.context_slowdown) and _is_emulated(task.pool))
        for subject in task.subjects
    )
    if not counts or 1 in (task.options.threads or [1]):
        return task
    log.warning("Instructions are judged on one thread, so that is measured too.")
    return replace(
        task, options=BenchOptions(threads=(1, *task.options.threads)).over(task.options)
    )


def _settings(options: BenchOptions, target: Target) -> BenchOptions:
    return options.over(BenchOptions.stored(target.bench))


def _is_emulated(pool: Pool) -> bool:
    stations = pool.stations if isinstance(pool, Fleet) else ()
    return any(station.cpu or (station.facts and station.facts.emulated) for station in stations)
