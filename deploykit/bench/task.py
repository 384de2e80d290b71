"""What is to be measured on one device, and what comes of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from deploykit.bench.samples import RawSamples
from deploykit.bench.subject import Subject
from deploykit.bench.verdicts import judged
from deploykit.results import Comparison, Row
from deploykit.target import BenchSettings, Budgets, Target


@dataclass(frozen=True, eq=False)
class Entry:
    subject: Subject
    budgets: Budgets = field(default_factory=Budgets)
    baseline: Subject | None = None
    baseline_threads: Collection[int] | None = None  # At which it pairs; None for any.

    def judge(self, row: Row, comparison: Comparison | None) -> Row:
        """What is there only for comparison has no budgets."""
        budgets = self.budgets if self.subject.role == "subject" else Budgets()
        return judged(row, budgets, self.subject.min_sqnr_db, comparison)


@dataclass(frozen=True)
class Task:
    target: Target
    settings: BenchSettings
    entries: Sequence[Entry]


@dataclass(frozen=True)
class Outcome:
    row: Row
    subject: Subject | None = None
    samples: RawSamples | None = None
    etdump: bytes = b""


Batch = tuple[Entry, list[Outcome]]  # All the rows of an entry, its baseline's included.
