"""Decides what --resume keeps of an earlier attempt at a run."""

from collections.abc import Sequence

from deploykit.bench.judging import statistics
from deploykit.bench.judging.verdicts import judged, with_threshold
from deploykit.bench.recorder import kept_place
from deploykit.bench.scheduler import Task
from deploykit.bench.subject import Subject
from deploykit.formats.config.options import BenchOptions
from deploykit.formats.results import NO_DEVICE, Row, Run, Status, Verdict
from deploykit.support.progress import log


def finished_rows(subject: Subject, task: Task, earlier: Run) -> list[Row]:
    """The rows that measuring again would give, judged by today's gates; or none."""
    kept: list[Row] = []
    for each in filter(None, (subject, subject.baseline)):
        for planned in task.planned_rows(each, task.pool.name):
            rows = [row for row in earlier.rows if is_for(row, planned)]
            if each is subject.baseline and planned.threads != 1 and kept[0].device.emulated:
                continue  # An emulator compares only on one thread.
            if lost := [row for row in rows if _failed_a_lost_gate(row, each)]:
                log.warning(
                    "%s failed a gate that is not asked for now, so its failure stays.",
                    lost[0].label,
                )
                kept += [row for row in rows if row.status is not Status.INCOMPLETE]
                continue
            if not rows or not all(_is_enough(row, each, task.options) for row in rows):
                return []
            threshold = task.options.threshold_percent
            kept += [judged(row, each, with_threshold(row.comparison, threshold)) for row in rows]
    return kept


def open_failures(earlier: Run, planned: Sequence[Row]) -> list[Row]:
    """The earlier failures that this attempt does not measure again, and so must not forget."""
    return [
        row
        for row in earlier.rows
        # Another device may make good a device's failure, but not a failed verdict.
        if row.status.exit_code
        and row.device != NO_DEVICE
        and not any(is_for(row, plan, any_device=not row.measured) for plan in planned)
    ]


def is_for(row: Row, planned: Row, *, any_device: bool = False) -> bool:
    ignored = ["pin"] if row.device.emulated else []  # An emulator with one core ignores --pin.
    here = any_device or planned.pool is not None or row.device.id == planned.device.id
    return here and planned.is_same_case(row, ignored)


def _failed_a_lost_gate(row: Row, subject: Subject) -> bool:
    """Leaving out a budget or the baseline must not turn the same program's failure into a pass."""
    missed = [check.name for check in row.budgets if check.passed is False]
    slower = row.comparison and row.comparison.verdict is Verdict.SLOWER
    lost = any(getattr(subject.budgets, name, None) is None for name in missed)
    return row.artifact_sha256 == subject.sha256 and bool(lost or (slower and not subject.baseline))


def _is_enough(row: Row, subject: Subject, options: BenchOptions) -> bool:
    usual = 1 if row.device.emulated else statistics.ROUNDS_FOR_INTERVAL
    rounds, calls = row.rounds or 0, row.iterations or 0
    return (
        row.measured
        and row.artifact == kept_place(subject)
        and rounds >= (options.rounds or usual)
        and calls >= rounds * (options.iterations or 1)
        and (not options.energy_s or row.energy is not None)
        and (row.sustained.duration_s if row.sustained else 0) >= (options.sustain_s or 0)
        and (options.clocks is None or row.clocks in (None, options.clocks))
    )
