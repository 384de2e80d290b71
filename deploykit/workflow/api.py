"""`deploykit push-and-bench`: export what needs it, measure everything, write the run folder."""

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

from deploykit.artifact import Artifact
from deploykit.bench.options import BenchOptions
from deploykit.bench.recorder import ARTIFACTS, SAMPLES, Recorder
from deploykit.bench.subject import Subject
from deploykit.devices.virtual.machine import VIRTUAL
from deploykit.errors import BadInputError
from deploykit.farm.pools import open_pool
from deploykit.farm.scheduler import run_orders
from deploykit.farm.stations import assign
from deploykit.files import require_output_folder, scratch_dir
from deploykit.options import Backend, ExportOptions, one_or_many
from deploykit.project import PROJECT_FILE, ModelConfig, Project, find_project
from deploykit.reports.api import REPORTS, write_reports
from deploykit.results import RESULTS, Row, Run, RunLike, load_run
from deploykit.target import Target, TargetLike, load_target
from deploykit.workflow.models import Lineup, open_models, shared_target
from deploykit.workflow.orders import OrderBook, Placement

ModelLike = str | Path | Artifact
_REPORT_FILES = [it.file for it in REPORTS.values()]


def push_and_bench(
    models: ModelLike | Sequence[ModelLike] = (),
    *,
    targets: TargetLike | Sequence[TargetLike] = (),
    devices: str | Sequence[str] = (),
    pool: str | None = None,
    output: Path | str | None = None,
    export_options: ExportOptions | None = None,
    bench_options: BenchOptions | None = None,
    backends: Backend | Sequence[Backend] = (),
    inputs: Path | str | None = None,
    method: str = "forward",
    with_stock: bool = False,
    baseline: RunLike | None = None,
    project: Path | str | None = None,
    shard: tuple[int, int] | None = None,
    resume: bool = False,
) -> Run:
    """Measure models, artifacts or bare programs; without any, those of the project file.

    A device's failure is a row, not an exception. `shard` is (which, of how many), from 1.
    """
    if resume and not output:
        raise BadInputError("--resume needs the run to go on with.", "Name its folder with -o.")
    if devices and pool:
        raise BadInputError("--device and --pool exclude each other.", "Leave one out.")
    folder = Path(output) if output else _new_run_folder()
    _require_run_folder(folder)
    options = bench_options or BenchOptions()
    named: list[ModelLike] = one_or_many(models)
    config, home = _project(project, bool(named), pool)
    own = [ModelConfig(path=str(it.folder if isinstance(it, Artifact) else it)) for it in named]
    given = {"inputs": str(Path(inputs).absolute())} if inputs else {}
    given |= {"method": method} if method != "forward" else {}
    opened = open_models(
        [it.model_copy(update=given) for it in own or config.models],
        Path() if own else home,
        export_options or ExportOptions(),
        one_or_many(backends),
    )
    listed = [load_target(it, beside=home) for it in config.targets]
    for model in opened:
        model.require_known_targets(listed)
    if with_stock and all(isinstance(it.source, Subject) for it in opened):
        raise BadInputError(
            "--with-stock needs a model to export, and these are exported already.",
            "Pass the model file, or leave --with-stock out.",
        )
    devices = one_or_many(devices)
    if not (devices or pool):
        devices, pool = config.devices, config.pool
    asked: list[TargetLike] = one_or_many(targets)
    everything = _distinct([load_target(it) for it in asked] or listed)
    if not everything and (pool or list(devices) == [VIRTUAL]):  # Nothing can be probed.
        everything = shared_target(opened)
    chosen = _share(everything, *shard) if shard else everything
    old = load_run(baseline) if baseline else None
    earlier = load_run(folder) if resume and (folder / RESULTS).exists() else None

    recorder = Recorder(folder, _REPORT_FILES)
    with ExitStack() as stack:
        places: Sequence[Placement] = []
        if pool:
            wanted = chosen if everything else [load_target()]
            source = open_pool(pool, config.pools, wanted, options.wait_s, stack)
            places = [(source, it) for it in wanted]
        elif chosen or not shard:
            places = assign(devices, chosen, stack, spare_devices=bool(shard))
        if not (shard or any(it.serves(target) for it in opened for _, target in places)):
            raise BadInputError(
                f"No model is meant for {', '.join(target.name for _, target in places)}.",
                "Name one of the models' `targets`, or add this one to them.",
            )
        scratch = stack.enter_context(scratch_dir())
        stock = with_stock or config.with_stock
        lineup = Lineup(opened, scratch, config.budgets, stock, options.profile)
        book = OrderBook(lineup, options.settings().over(config.bench), recorder, old, earlier)
        run_orders(book.orders(places), options, book.record)
    return write_reports(recorder.finish())


def merge(runs: Sequence[RunLike], output: Path | str) -> Run:
    """One run from several, such as the shards of a CI matrix.

    Of rows with the same model, target, device and settings, the last that was measured counts.
    """
    loaded, folder = [load_run(it) for it in runs], Path(output)
    _require_run_folder(folder)
    best: dict[tuple[object, ...], tuple[Run, Row]] = {}
    for run in loaded:
        for row in run.rows:
            key = (row.name, row.target, row.device.id, row.threads, row.pin, row.rate_hz)
            if row.measured or key not in best:
                best[key] = (run, row)
    reached = {key[:3] for key, (_, row) in best.items() if row.measured}
    recorder = Recorder(folder, _REPORT_FILES)
    for position, (run, row) in enumerate(best.values()):
        # A row without threads says only that its device was not reached.
        if row.threads or (row.name, row.target, row.device.id) not in reached:
            recorder.adopt((position,), run, [row])
    return write_reports(recorder.finish())


def _require_run_folder(folder: Path) -> None:
    require_output_folder(folder, RESULTS, "results", (*_REPORT_FILES, SAMPLES, ARTIFACTS, ".*"))


def _project(given: Path | str | None, has_models: bool, pool: str | None) -> tuple[Project, Path]:
    """Beside models on the command line, a project that was not asked for gives only its pools."""
    found = find_project(given) if given or pool or not has_models else None
    config, home = found or (Project(), Path())
    if not (has_models or config.models):
        raise BadInputError(
            "No model is named, here or in a project file.",
            f"Pass a model, an artifact or a .pte, or list `models` in {PROJECT_FILE}.",
        )
    return (Project(pools=config.pools) if has_models and not given else config), home


def _distinct(targets: Sequence[Target]) -> list[Target]:
    distinct = list(dict.fromkeys(targets))
    names = [it.name for it in distinct]
    if twice := next((it for it in names if names.count(it) > 1), None):
        raise BadInputError(f"Two targets are called {twice}.", "Set `name` in one of the files.")
    return distinct


def _share(targets: Sequence[Target], which: int, count: int) -> list[Target]:
    if not (targets and 1 <= which <= count):
        raise BadInputError(
            f"There is no shard {which}/{count} of {len(targets)} target(s).",
            "Name the targets, and count the shards from 1, as in --shard 1/3.",
        )
    return sorted(targets, key=lambda it: it.name)[which - 1 :: count]


def _new_run_folder() -> Path:
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    candidates = (Path("runs", stamp + (f"-{n}" if n else "")) for n in range(1000))
    return next(path for path in candidates if not path.exists())
