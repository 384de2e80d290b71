"""Compares two candidates on a device, and remembers the outcome across an interruption."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal

from pydantic import Field

from deploykit.bench.judging import statistics
from deploykit.bench.series import Series
from deploykit.bench.session import Session
from deploykit.bench.subject import Subject, artifact_subject
from deploykit.formats.artifact import Artifact
from deploykit.formats.recipe import Recipe
from deploykit.formats.results import Doubt
from deploykit.formats.trials import COUNTED, Objective
from deploykit.support.accuracy import MAX_SQNR_DB
from deploykit.support.documents import Record, read_document
from deploykit.support.errors import BadInputError, DeviceError, SetupError
from deploykit.support.files import write_atomically
from deploykit.support.progress import log, warn_once

_CYCLES_TOLERANCE = 1.002  # Where buffers happen to lie changes the cache misses by this much.


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    artifact: Artifact
    threads: int

    @property
    def key(self) -> str:
        return f"{self.artifact.manifest.sha256}/{self.threads}"


class Score(Record):
    value: float  # In nanoseconds, instructions or cycles.
    ratio: float  # To the value of the candidate that it was compared with.
    sqnr_db: float  # On the device.


class _Journal(Record):
    format: Literal[1] = 1
    outcomes: dict[str, Score]
    profiles: dict[str, dict[str, float]]
    cycles: dict[str, int] = Field(default_factory=dict)


class Referee:
    """Takes a turn for each question, so other jobs can use the device during an export."""

    def __init__(
        self, session: Session, objective: Objective, journal: Path, method: str | None = None
    ) -> None:
        self._session, self._objective, self._path = session, objective, journal
        self._method = method
        try:
            self._journal = read_document(journal, _Journal, "")
            log.info("Resuming with the measurements of an unfinished run")
        except BadInputError:
            self._journal = _Journal(outcomes={}, profiles={})

    def compare(self, challenger: Candidate, best: Candidate) -> Score:
        if self._objective in COUNTED and challenger.key != best.key:
            # Counts are exact, so each candidate is measured once, by itself.
            own, other = self.compare(challenger, challenger), self.compare(best, best)
            return own.model_copy(update={"ratio": own.value / other.value})
        key = f"{challenger.key} {best.key}"
        if key not in self._journal.outcomes:
            self._journal.outcomes[key] = self._measure(challenger, best)
            write_atomically(self._path, self._journal.model_dump_json())
        return self._journal.outcomes[key]

    def profile(self, candidate: Candidate) -> dict[str, float]:
        """Each kernel's share of an inference. It is empty if profiling failed."""
        if candidate.key not in self._journal.profiles:
            with self._session.turn():
                self._session.profile(series := self._series(candidate))
            self._journal.profiles[candidate.key] = series.samples.kernel_shares()
        return self._journal.profiles[candidate.key]

    def is_false_economy(self, challenger: Candidate, best: Candidate) -> bool:
        """Whether a candidate with fewer instructions would take a real core more cycles."""
        if self._objective != "instructions":
            return False
        try:
            return self._cycles(challenger) > self._cycles(best) * _CYCLES_TOLERANCE
        except (SetupError, DeviceError) as error:
            warn_once(f"Only instructions are compared, not estimated cycles. {error.message}")
            return False

    def _cycles(self, candidate: Candidate) -> int:
        if candidate.key not in self._journal.cycles:
            estimate = self._session.estimated(self._series(candidate))
            self._journal.cycles[candidate.key] = estimate.cycles
        return self._journal.cycles[candidate.key]

    def subject(self, candidate: Candidate) -> Subject:
        return artifact_subject(candidate.artifact, self._method)

    def _series(self, candidate: Candidate) -> Series:
        return self._session.series(self.subject(candidate), candidate.threads)

    def _workload_sqnr_db(self, candidate: Candidate) -> float:
        """A method that returns nothing shows its errors in the calls that read its state."""
        series = self._session.series(artifact_subject(candidate.artifact), candidate.threads)
        with self._session.turn():
            found = self._session.reference_sqnr_db(series)
        return MAX_SQNR_DB if found is None else found  # Then only the host's figure counts.

    def _measure(self, challenger: Candidate, best: Candidate) -> Score:
        both = [
            self._series(each) for each in {one.key: one for one in (challenger, best)}.values()
        ]
        with self._session.turn():
            list(self._session.measure(both))
        if error := both[0].error or both[-1].error:
            raise error
        row = both[0].row()
        sqnr_db = self._workload_sqnr_db(challenger) if row.sqnr_db is None else row.sqnr_db
        for caveat in row.warnings:
            if caveat.kind is Doubt.THROTTLED:
                log.warning("%s Close results may be ranked wrongly.", caveat.message)
        if self._objective == "cycles":
            return Score(value=self._cycles(challenger), ratio=1, sqnr_db=sqnr_db)
        if self._objective == "instructions":
            if not row.instructions:
                raise BadInputError(
                    f"{row.device.id} does not let the shell count instructions.",
                    "Use --device virtual, or a physical phone with --objective latency.",
                )
            return Score(value=row.instructions, ratio=1, sqnr_db=sqnr_db)
        figure = "cpu_ns" if self._objective == "cpu" else "wall_ns"
        own, other = both[0].medians(figure), both[-1].medians(figure)
        ratio, _ = statistics.paired_ratio(own, other)
        return Score(value=median(own) * statistics.NS_PER_MS, ratio=ratio, sqnr_db=sqnr_db)
