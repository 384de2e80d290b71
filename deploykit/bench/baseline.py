"""Finds an entry's counterpart in an earlier run, to be run again beside it."""

from dataclasses import replace

from deploykit.bench.subject import BASELINE_SUFFIX, Subject, load_kept
from deploykit.bench.task import Entry
from deploykit.errors import BadInputError
from deploykit.results import Row, Run


def own_rows(run: Run) -> list[Row]:
    """Without those that were there only for comparison."""
    return [row for row in run.rows if row.role == "subject"]


def is_lone(run: Run) -> bool:
    return len({row.name for row in own_rows(run)}) == 1


def with_baseline(entry: Entry, target: str, run: Run, *, lone: bool) -> Entry:
    """`lone` says that the new run has a single artifact too."""
    rows = [row for row in own_rows(run) if row.artifact and row.measured]
    same = [row for row in rows if row.target == target]
    if lone and is_lone(run):
        found, threads = same or rows, None
    else:
        found = [row for row in same if row.name == entry.subject.name]
        threads = {row.threads for row in found if row.threads} or None
    if not found or entry.subject.role != "subject":
        return entry
    return replace(entry, baseline=_subject(run, found[0], entry), baseline_threads=threads)


def no_pair_error(new: list[str], old: Run) -> BadInputError:
    had = ", ".join(dict.fromkeys(row.label for row in own_rows(old))) or "no rows"
    return BadInputError(
        f"Nothing pairs with {old.folder}: it has {had}, and this has {', '.join(new)}.",
        "Rows pair by name, target and threads; two runs of one artifact each always pair.",
    )


def _subject(run: Run, row: Row, entry: Entry) -> Subject:
    kept = load_kept(run.folder / str(row.artifact), row.method)
    if kept.sha256 != row.artifact_sha256:
        raise BadInputError(f"{kept.program} was changed after its run.", "Use another baseline.")
    return replace(
        kept,
        name=entry.subject.name + BASELINE_SUFFIX,
        role="baseline",
        input_origin=row.inputs or kept.input_origin,
    )
