"""The rounds of one case on one device, and the row that they come to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from statistics import median, median_low

from deploykit.bench.generation import summarize_generation
from deploykit.bench.judging import statistics
from deploykit.bench.judging.caveats import caveats, unheld_clocks, worst_conditions
from deploykit.bench.judging.verdicts import compare_rows, failed, judged
from deploykit.bench.samples import RawSamples, Round
from deploykit.bench.subject import Subject
from deploykit.devices.preparation import Preparation
from deploykit.devices.runner.protocol import Job
from deploykit.formats.generation import Transcript
from deploykit.formats.results import Energy, EngineInfo, Estimate, Extra, Row, Sustained
from deploykit.support.errors import DeviceError


@dataclass(eq=False)
class Series:
    subject: Subject
    planned: Row  # Its row before any round.
    job: Job
    samples: RawSamples
    baseline: "Series | None" = None
    etdump: bytes = field(default=b"", repr=False)
    sqnr_db: float | None = None
    transcript: Transcript | None = None
    traced: Job | None = None  # The job for its profile and its estimate, once that is chosen.
    preparation: Preparation = field(default_factory=Preparation)
    energy: Energy | None = None
    sustained: Sustained | None = None
    estimate: Estimate | None = None
    unavailable: dict[Extra, str] = field(default_factory=dict)
    error: DeviceError | None = None
    finished: bool = False

    def add(self, *rounds: Round, replacing: int = 0) -> None:
        earlier = self.samples.rounds[: len(self.samples.rounds) - replacing]
        self.samples = self.samples.model_copy(update={"rounds": (*earlier, *rounds)})

    def medians(self, figure: str = "wall_ns") -> list[float]:
        return statistics.round_medians_ms(self.samples.kept, figure)

    def row(self, threshold_percent: float | None = None) -> Row:
        """The figures so far. They are judged only once the series has finished."""
        row = self._with_figures() if self.samples.kept else self.planned
        if self.error or not self.finished:
            return failed(row, self.error) if self.error else row
        comparison = None
        if self.baseline and (old := self.baseline.row()).measured:
            medians = (self.medians(), self.baseline.medians())
            comparison = compare_rows(row, old, medians, threshold_percent, paired=True)
        return judged(row, self.subject, comparison)

    def _with_figures(self) -> Row:
        rounds, first, paced = self.samples.kept, self.samples.rounds[0], bool(self.job.rate_hz)
        calls = [call for done in rounds for call in done.iterations]
        counted = [done for done in self.samples.rounds if not done.discarded]
        conditions = worst_conditions(
            [state for done in counted for state in (done.before, done.after)]
        )
        emulated = bool(self.planned.device.emulated)
        unheld = unheld_clocks(counted, self.samples.sensors, self.job, self.preparation)
        figures: dict[str, object] = {
            "engine": EngineInfo(**rounds[0].engine.model_dump()),
            "cores": rounds[0].cores or None,
            "measured_at": datetime.fromtimestamp(first.start_s, UTC),
            "rounds": len(rounds),
            "iterations": len(calls),
            "load_ms": median(done.load_ns for done in rounds) / statistics.NS_PER_MS,
            "first_inference_ms": median(done.first_inference_ns for done in rounds)
            / statistics.NS_PER_MS,
            "latency_ms": statistics.distribution_ms(rounds, "wall_ns"),
            "cpu_ms": statistics.distribution_ms(rounds, "cpu_ns"),
            "cpu_percent": statistics.cpu_percent(rounds, paced=paced),
            "idle_cpu_ms": statistics.idle_cpu_ms(rounds) if paced else None,
            "missed_deadlines": sum(call.late for call in calls) if paced else None,
            "instructions": _median_count([call.instructions or None for call in calls]),
            "cycles": _median_count([call.cycles for call in calls]),
            "cache_misses": _median_count([call.cache_misses for call in calls]),
            "energy": self.energy,
            "sustained": self.sustained,
            "estimate": self.estimate,
            "unavailable": self.unavailable,
            "clocks": "free" if unheld else self.preparation.clocks,
            "peak_memory_bytes": max(done.peak_memory_bytes or 0 for done in rounds) or None,
            "sqnr_db": self.sqnr_db,
            "conditions": conditions,
            "warnings": caveats(
                counted, self.job, conditions, self.preparation, emulated=emulated, unheld=unheld
            ),
        }
        if (part := self.subject.part) and part.is_workload:
            figures["generation"] = summarize_generation(
                part.workload, rounds, self.transcript, emulated=emulated
            )
        return Row.model_validate(dict(self.planned) | figures)


def _median_count(counts: Sequence[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return median_low(known) if known else None
