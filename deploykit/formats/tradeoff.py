"""tradeoff.json: a model's plans from the fastest to the most exact, as one device ran them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from deploykit.formats.migrations import tradeoff_1_to_2
from deploykit.formats.results import Row
from deploykit.support.documents import Record
from deploykit.support.errors import ExitCode, worst_exit_code

TRADEOFF, TRADEOFF_PAGE = "tradeoff.json", "tradeoff.html"


class TradeoffPoint(Record):
    name: Annotated[str, Field(pattern=r"^plan-\d+$")]  # Also its artifact's folder.
    sqnr_db: float  # The worst of all verified inputs on the host, and of the device's sample.
    layer_precisions: dict[str, float]  # Shares of multiply-adds.
    row: Row  # Its speed, its size and its metrics.

    @property
    def cost(self) -> float | None:
        """Instructions on an emulated device, and otherwise the median latency in ms."""
        if not (self.row.measured and self.row.latency_ms):
            return None
        return self.row.instructions if self.row.device.emulated else self.row.latency_ms.median


class TradeoffRecord(Record):
    migrations: ClassVar = {1: tradeoff_1_to_2}
    format: Literal[2] = 2
    points: tuple[TradeoffPoint, ...]


@dataclass(frozen=True)
class Tradeoff:
    folder: Path
    model: str
    points: tuple[TradeoffPoint, ...]
    max_drop: float | None = None
    cheaper_plan_problem: str | None = None  # Why there is no plan before the first.

    @property
    def within_drop(self) -> TradeoffPoint | None:
        """The fastest point that passed on the device, and whose metrics keep `max_drop`.

        A plan that is for timing only cannot be shipped, so it is never chosen.
        """
        passing = [
            point
            for point in self.points
            if self.max_drop is not None and point.row.metrics and not point.row.status.exit_code
            if not point.row.export.timing_only
            if all(metric.drop <= self.max_drop for metric in point.row.metrics.values())
        ]
        return min(passing, key=lambda point: point.cost or float("inf"), default=None)

    @property
    def exit_code(self) -> ExitCode:
        codes = [point.row.status.exit_code for point in self.points]
        missed = self.max_drop is not None and self.within_drop is None
        return worst_exit_code([*codes, ExitCode.VERDICT_FAILED if missed else ExitCode.OK])
