"""Finds the row of an earlier run that a new one is compared with, for compare and --baseline."""

from collections.abc import Sequence
from dataclasses import replace

from deploykit.bench.subject import Subject, load_kept
from deploykit.formats.case import WORKLOAD
from deploykit.formats.results import Row, Run
from deploykit.support.errors import BadInputError

# Rows that differ in these still pair if no better one is there, and `compare` warns of it.
_NEGOTIABLE = ("input_name", "pin", "rate_hz")


def counterparts(new: Sequence[Row], old: Sequence[Row]) -> list[list[Row]]:
    """For each new row, the old ones that it pairs with, the closest first.

    Two runs of one model each pair under any names, and if need be across targets and threads.
    """

    def closest(row: Row, ignoring: Sequence[str]) -> list[Row]:
        return sorted(
            (other for other in old if row.case.matches(other.case, ignoring)),
            key=lambda other: (
                len(row.case.differences(other.case)),
                not other.measured,
                other.device.id != row.device.id,
            ),
        )

    if any(len({row.whole_name for row in rows}) != 1 for rows in (new, old)):
        return [closest(row, _NEGOTIABLE) for row in new]
    # Two lone calls pair whatever their methods are called, but a workload is no call.
    alike = all(len({row.name for row in rows}) == 1 for rows in (new, old))
    alike &= len({row.method == WORKLOAD for row in (*new, *old)}) == 1
    names = ("model", "method") if alike else ("model",)
    found = [closest(row, (*_NEGOTIABLE, *names)) for row in new]
    loosely = (*_NEGOTIABLE, *names, "target", "threads")
    return found if any(found) else [closest(row, loosely) for row in new]


def with_baseline(subject: Subject, run: Run, row: Row) -> Subject:
    """`row` is the subject's counterpart in `run`, whose artifact is run again beside it."""
    kept = load_kept(run.folder / str(row.artifact), row.method)
    if kept.sha256 != row.artifact_sha256:
        raise BadInputError(f"{kept.program} was changed after its run.", "Use another baseline.")
    inputs = replace(kept.inputs, origin=row.inputs or kept.inputs.origin, name=subject.inputs.name)
    return replace(
        subject, baseline=replace(kept, model=subject.model, role="baseline", inputs=inputs)
    )


def no_pair_error(new: Sequence[Row], old: Run) -> BadInputError:
    had, has = (
        ", ".join(dict.fromkeys(row.label for row in rows)) or "no rows"
        for rows in (old.subjects, new)
    )
    return BadInputError(
        f"Nothing pairs with {old.folder}: it has {had}, and this run has {has}.",
        "Rows pair by name, method, target, threads and input shapes. In two runs of one model "
        "each, only the shapes must agree, and only if the model takes several. Workloads pair "
        "if they make the same calls.",
    )
