"""`deploykit merge`: one run from several, such as the shards of a CI matrix."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from deploykit.bench.recorder import UNFINISHED_MERGE, is_mark, recording, require_places
from deploykit.formats.config.options import one_or_many
from deploykit.formats.results import (
    Row,
    Run,
    RunLike,
    Status,
    Verdict,
    load_run,
    missing_row,
)
from deploykit.reports.api import REPORT_FILES, require_run_folder, write_reports
from deploykit.support.errors import BadInputError
from deploykit.support.grouping import group_by


def merge(runs: Sequence[RunLike], output: Path | str, *, strict: bool = False) -> Run:
    """Keeps every row that no later one has made obsolete, in whatever order the runs come."""
    loaded, folder = [load_run(run) for run in one_or_many(runs)], Path(output)
    if not loaded:
        raise BadInputError("There is no run to merge.", "Name at least one run folder.")
    require_run_folder(folder)
    # What was missing from an earlier merge may be among these runs, so it is worked out again.
    found = [
        (run, row)
        for run in loaded
        for row in run.rows
        if (row.whole_name, row.target) not in run.other_shards
        # The output may be among the runs, with the mark of this same merge that was killed.
        and not (_is_unfinished_merge(row) and run.folder.resolve() == folder.resolve())
    ]
    rivals = group_by((row for _, row in found), lambda row: (row.whole_name, row.target))
    elsewhere = sorted({pair for run in loaded for pair in run.other_shards} - rivals.keys())
    kept = [
        (run, row)
        for run, row in found
        if not any(_supersedes(rival, row) for rival in rivals[row.whole_name, row.target])
    ]
    for run, row in kept:
        require_places(run, [row])
    with recording(folder, REPORT_FILES, UNFINISHED_MERGE) as recorder:
        recorder.write()
        recorder.strict = strict or any(run.strict for run in loaded)
        recorder.dropped = sorted({label for run in loaded for label in run.dropped})
        recorder.other_shards = elsewhere
        for run, row in kept:
            recorder.adopt(row.model_dump_json(), run, [row])
        recorder.rows["missing"] = list(_missing(loaded, elsewhere))
        return write_reports(recorder.finish())


def _is_unfinished_merge(row: Row) -> bool:
    return is_mark(row) and row.name == UNFINISHED_MERGE


def _supersedes(new: Row, old: Row) -> bool:
    """Whether `new` is a later try at the same thing, judged by at least the same gates."""
    ignored = ["pin"] if new.device.emulated else []  # An emulator with one core ignores --pin.
    return (
        old.is_same_case(new, ignored)
        and (new.threads is not None or old.threads is None)
        and old.artifact_sha256 in (None, new.artifact_sha256)
        and old.artifact in (None, new.artifact)
        # Any of a pool's devices can make good what another could not finish.
        and (old.device.id == new.device.id or bool(old.pool and not old.measured))
        and _gates(old) <= _gates(new)
        and _order(old) < _order(new)
    )


def _gates(row: Row) -> set[str]:
    gates = {check.name for check in row.budgets if check.passed is not None}
    if row.comparison and row.comparison.verdict is not Verdict.INCONCLUSIVE:
        gates.add(f"baseline {row.comparison.baseline_sha256}")
    return gates


def _order(row: Row) -> tuple[datetime, int, str]:
    """Orders rows by time, and at equal times puts a failure last."""
    # In format 1 a failure has no time. A crash must then stand, but a device may have come back.
    unknown = datetime.max if row.status is Status.RUNNER_FAILED else datetime.min
    when = row.measured_at or unknown.replace(tzinfo=UTC)
    return when, row.status.exit_code, row.model_dump_json()


def _missing(runs: Sequence[Run], elsewhere: Sequence[tuple[str, str]]) -> Iterator[Row]:
    for name, target in elsewhere:
        yield missing_row(name, f"No run has the shard with {target}.\nMerge every shard.", target)
    for run in runs:
        if not (run.rows or run.other_shards):
            yield missing_row(run.folder.name, f"{run.folder} has no rows.\nRun it again.")
