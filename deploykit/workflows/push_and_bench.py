"""`deploykit push-and-bench`: export what needs it, measure everything, write the run folder."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from deploykit.bench.recorder import Recorder, is_mark, recording
from deploykit.bench.scheduler import Task, run_tasks
from deploykit.devices.pools.api import open_pool
from deploykit.devices.pools.stations import assign
from deploykit.devices.virtual.machine import VIRTUAL
from deploykit.formats.config.options import BenchOptions, ExportOptions, one_or_many
from deploykit.formats.config.target import DEFAULT_TARGET, Target, TargetLike, list_targets
from deploykit.formats.results import RESULTS, Row, Run, RunLike, load_run
from deploykit.reports.api import REPORT_FILES, require_run_folder, write_reports
from deploykit.support.errors import BadInputError
from deploykit.support.files import scratch_dir
from deploykit.support.progress import log
from deploykit.workflows.models import ModelRequest, open_models, row_names
from deploykit.workflows.project import ModelLike, open_project, own_target
from deploykit.workflows.resume import finished_rows, is_for, open_failures
from deploykit.workflows.tasks import (
    Places,
    plan_tasks,
    unreachable_rows,
    with_baselines,
    with_counting_thread,
)


def push_and_bench(
    models: ModelLike | Sequence[ModelLike] = (),
    *,
    targets: TargetLike | Sequence[TargetLike] = (),
    devices: str | Sequence[str] = (),
    pool: str | None = None,
    output: Path | str | None = None,
    export_options: ExportOptions | None = None,
    bench_options: BenchOptions | None = None,
    backends: str | Sequence[str] = (),
    inputs: Path | str | Sequence[Path | str] | None = None,
    sizes: Mapping[str, int | Sequence[int]] | None = None,
    method: str | None = None,
    with_stock: bool = False,
    baseline: RunLike | None = None,
    project: Path | str | None = None,
    shard: tuple[int, int] | None = None,
    resume: bool = False,
    strict: bool = False,
) -> Run:
    """Measure models, artifacts or bare programs; without any, those of the project file.

    A device's failure is a row, not an exception. `shard` is (which, of how many), from 1.
    `sizes` gives the sizes to measure for dynamic axes, by their names.
    `method` restricts a model to one of its methods, or with "workload" to the replay of all calls.
    """
    # All arguments are validated first, so that a mistake costs no export time.
    if resume and not output:
        raise BadInputError(
            "--resume needs to know which run to continue.", "Name its folder with -o."
        )
    if devices and pool:
        raise BadInputError("--device and --pool exclude each other.", "Leave one out.")
    folder = Path(output) if output else None
    require_run_folder(folder or Path("runs", "new"))
    config, home, known = open_project(project, one_or_many(models), names_targets=bool(targets))
    config = config.model_copy(update={"with_stock": with_stock or config.with_stock})
    requests = open_models(
        config,
        home,
        export_options or ExportOptions(),
        one_or_many(backends),
        _changes(inputs, sizes, method),
    )
    if with_stock and not any(request.exports for request in requests):
        raise BadInputError(
            "--with-stock needs a model to export, and these are exported already.",
            "Pass the model file, or leave --with-stock out.",
        )
    if not (devices or pool):
        devices, pool = config.devices, config.pool
    devices = one_or_many(devices)
    asked = [own_target(target, known) for target in one_or_many(targets)]
    hardware = _distinct(asked or (known if config.targets else []))
    if not hardware and (pool or devices == [VIRTUAL]):  # No device can be probed.
        hardware = [own_target(_exported_for(requests), known)]
    chosen = _share(hardware, *shard) if shard else hardware
    options = (bench_options or BenchOptions()).over(BenchOptions.stored(config.bench))
    old = load_run(baseline) if baseline else None
    replaces_baseline = bool(folder and old and folder.resolve() == old.folder.resolve())

    with ExitStack() as stack:
        last = None  # The recorder of a folder that holds a run already.
        if folder and (folder / RESULTS).exists():
            last = stack.enter_context(recording(folder, REPORT_FILES))
            old = last.earlier if replaces_baseline else old  # It may have changed meanwhile.
        restore = last.outdate() if last else lambda: None
        with _restoring_after_a_mistake(restore):
            places: Places = []
            if pool:
                source = open_pool(pool, config.pools, chosen, options.wait_s, stack)
                places = [(source, target) for target in chosen]
            elif chosen or not shard:
                assigned = assign(devices, chosen, stack, spare_devices=bool(shard))
                places = [
                    (station, each if chosen else own_target(each.name, [each, *known]))
                    for station, each in assigned
                ]
            wanted = hardware or [target for _, target in places]
            if not any(request.serves(each) for request in requests for each in wanted):
                raise BadInputError(
                    f"No model is meant for {', '.join(target.name for _, target in places)}.",
                    "Name one of the models' `targets`, or add this one to them.",
                )
            tasks = plan_tasks(requests, places, options, stack.enter_context(scratch_dir()))
            tasks, dropped = with_baselines(tasks, old) if old else (tasks, [])
        tasks = list(map(with_counting_thread, tasks))

        if last and not replaces_baseline:
            recorder = last
        else:
            written = _new_run_folder(folder) if replaces_baseline or not folder else folder
            recorder = stack.enter_context(recording(written, REPORT_FILES))
        earlier = (last or recorder).earlier if resume else None
        recorder.strict = strict or config.strict or bool(earlier and earlier.strict)
        recorder.dropped = dropped
        recorder.other_shards = [
            (name, each.name)
            for each in hardware
            if each not in chosen
            for name in row_names(requests, each).values()
        ]
        run_tasks(
            _begin(recorder, tasks, unreachable_rows(requests, places, options), earlier), recorder
        )
        run = recorder.finish()
        if last and replaces_baseline:
            if run.exit_code or run.unjudged:
                message = "%s stays the baseline, as this run has not passed. It is in %s."
                log.warning(message, folder, run.folder)
                restore()
            else:
                run = _as_new_baseline(run, last)
                recorder.discard()
        return write_reports(run)


def _begin(
    recorder: Recorder, tasks: Sequence[Task], unreachable: Sequence[Row], earlier: Run | None
) -> list[Task]:
    """Records what the run sets out to measure, and returns the tasks that are still to do."""
    earlier = earlier or Run(Path(), ())
    for index, plan in enumerate(unreachable):
        kept = [row for row in earlier.rows if row.measured and is_for(row, plan)]
        recorder.adopt(index, earlier, kept or [plan])
    remaining, planned = [], list(unreachable)
    for task in tasks:
        waiting = []
        for subject in task.subjects:
            recorder.rows[subject] = task.planned_rows(subject, task.pool.name)
            planned += recorder.rows[subject]
            if subject.baseline:
                planned += task.planned_rows(subject.baseline, task.pool.name)
            if rows := finished_rows(subject, task, earlier):
                log.info("Keeping the earlier result of %s on %s", rows[0].name, rows[0].device.id)
                recorder.adopt(subject, earlier, rows)
            else:
                waiting.append(subject)
        remaining += [replace(task, subjects=waiting)] if waiting else []
    if failures := open_failures(earlier, planned):
        log.warning("%s failed earlier and is not measured again, so it stays.", failures[0].label)
        recorder.adopt("failures", earlier, failures)
    recorder.write()
    return remaining


@contextmanager
def _restoring_after_a_mistake(restore: Callable[[], None]) -> Iterator[None]:
    """A command that is refused leaves the folder as it was, and one that fails does not.

    Bad input that another error has caused, such as one in the model's code, is a failure.
    """
    try:
        yield
    except BadInputError as error:
        if error.__cause__ is None:
            restore()
        raise


def _as_new_baseline(run: Run, lasting: Recorder) -> Run:
    """With --baseline X -o X, puts a run that has passed in the baseline's place."""
    # The baseline keeps the targets that this run left alone.
    measured, old = {row.target for row in run.rows}, lasting.earlier
    others = [row for row in old.rows if row.target not in measured and not is_mark(row)]
    lasting.adopt("others", old, others)
    lasting.adopt("rows", run, run.rows)
    present = {(row.whole_name, row.target) for row in (*others, *run.rows)}
    lasting.strict, lasting.dropped = run.strict, ()
    lasting.other_shards = [pair for pair in run.other_shards if pair not in present]
    return lasting.finish()


def _changes(inputs: Any, sizes: Mapping[str, Any] | None, method: str | None) -> dict[str, Any]:
    """What the command line changes in every model of the project."""
    changes: dict[str, Any] = {"method": method} if method else {}
    if inputs or sizes:
        changes["inputs"] = tuple(str(Path(path).absolute()) for path in one_or_many(inputs or ()))
        changes["sizes"] = {name: tuple(one_or_many(each)) for name, each in (sizes or {}).items()}
        if not all(changes["sizes"].values()):
            raise BadInputError(
                "A dynamic axis is named without a size.", "Give it one, as in --size tokens=16."
            )
    return changes


def _distinct(targets: Sequence[Target]) -> list[Target]:
    distinct = list(dict.fromkeys(targets))
    names = [target.name for target in distinct]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise BadInputError(f"Two targets are called {twice}.", "Set `name` in one of the files.")
    return distinct


def _exported_for(models: Sequence[ModelRequest]) -> str:
    """The shipped ARM target that all the models were exported for, or else the default one."""
    own = {model.exported_for for model in models}
    shared = (each.name for each in list_targets() if {each.name} == own and each.emulated_cpu)
    return next(shared, DEFAULT_TARGET)


def _share(targets: Sequence[Target], which: int, shards: int) -> list[Target]:
    if not (targets and 1 <= which <= shards):
        raise BadInputError(
            f"There is no shard {which}/{shards} of {len(targets)} target(s).",
            "Name the targets, and count the shards from 1, as in --shard 1/3.",
        )
    return sorted(targets, key=lambda target: target.name)[which - 1 :: shards]


def _new_run_folder(beside: Path | None) -> Path:
    """Making the folder claims its name, even against a run that starts in the same second."""
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    stem = f"{beside.resolve()}-{stamp}" if beside else f"runs/{stamp}"
    for number in count():
        with suppress(FileExistsError):
            (folder := Path(f"{stem}-{number}" if number else stem)).mkdir(parents=True)
            break
    return folder
