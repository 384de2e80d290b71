"""The run folder: one row per artifact, target, device and thread count."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from deploykit.documents import Record, read_document
from deploykit.errors import ExitCode, worst_exit_code

RESULTS = "results.json"
Role = Literal["subject", "stock", "baseline"]
# Of a file or folder in the run folder, and never of one outside it.
Place = Annotated[str, Field(pattern=r"^(samples|artifacts)/\w[\w.-]*$")]


class Status(StrEnum):
    OK = "ok"
    INACCURATE = "inaccurate"
    OVER_BUDGET = "over_budget"
    SLOWER = "slower"
    RUNNER_FAILED = "runner_failed"
    TIMEOUT = "timeout"
    DEVICE_FAILED = "device_failed"

    @property
    def exit_code(self) -> ExitCode:
        if self in (Status.INACCURATE, Status.OVER_BUDGET, Status.SLOWER):
            return ExitCode.VERDICT_FAILED
        return ExitCode.OK if self is Status.OK else ExitCode.ENVIRONMENT


class Verdict(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    SAME = "same"
    INCONCLUSIVE = "inconclusive"


class Doubt(StrEnum):
    """The reasons to trust a figure less."""

    EMULATED = "emulated"
    THROTTLED = "throttled"
    LOW_BATTERY = "low_battery"
    BACKGROUND_LOAD = "background_load"
    DRIFT = "drift"
    NOISY = "noisy"
    NOT_PINNED = "not_pinned"


class Caveat(Record):
    kind: Doubt
    message: str
    remedy: str


class DeviceInfo(Record):
    id: str
    emulated: bool | None = None
    model: str | None = None
    soc: str | None = None
    system: str | None = None
    cores: int | None = None


class EngineInfo(Record):
    name: str
    version: str


class Distribution(Record):
    median: float  # Of the rounds' medians.
    p90: float
    p99: float
    min: float
    max: float
    interval: tuple[float, float] | None = None  # 95%, for the median. It needs several rounds.


class Conditions(Record):
    thermal_status: int | None = None  # Android's, from 0 (none) to 6.
    temperature_c: float | None = None  # Of the hottest CPU or skin sensor.
    battery_percent: float | None = None
    battery_c: float | None = None
    charging: bool | None = None


class BudgetCheck(Record):
    name: str
    limit: float
    value: float | None
    passed: bool | None  # None if it could not be judged, for `reason`.
    reason: str | None = None


class Comparison(Record):
    baseline: str
    metric: Literal["latency", "instructions"]
    ratio: float | None  # Of the new figure to the baseline's.
    interval: tuple[float, float] | None
    threshold: float  # A share: a change under this counts as none.
    verdict: Verdict


class Row(Record):
    """What could not be measured is None."""

    name: str
    role: Role = "subject"
    artifact_sha256: str | None = None
    backend: str | None = None
    precision: str | None = None
    size_bytes: int | None = None
    inputs: Literal["artifact", "user", "synthetic"] | None = None
    method: str = "forward"
    target: str
    device: DeviceInfo
    abi: str | None = None
    engine: EngineInfo | None = None
    threads: int | None = None
    pin: str | None = None
    cores: tuple[int, ...] | None = None  # The affinity mask, as read back.
    rate_hz: float | None = None
    status: Status
    error: str | None = None
    measured_at: AwareDatetime | None = None
    rounds: int | None = None
    iterations: int | None = None  # Of all rounds together.
    load_ms: float | None = None
    first_inference_ms: float | None = None
    latency_ms: Distribution | None = None
    cpu_ms: Distribution | None = None
    cpu_percent: float | None = None  # 100 is one core. At a rate, over the whole period.
    idle_cpu_ms: float | None = None  # Between two paced calls.
    missed_deadlines: int | None = None
    instructions: int | None = None
    peak_memory_bytes: int | None = None
    sqnr_db: float | None = None
    conditions: Conditions | None = None  # The worst that were seen around its rounds.
    warnings: tuple[Caveat, ...] = ()
    budgets: tuple[BudgetCheck, ...] = ()
    comparison: Comparison | None = None
    artifact: Place | None = None
    samples: Place | None = None
    etdump: Place | None = None

    @property
    def measured(self) -> bool:
        return self.latency_ms is not None

    @property
    def label(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads != 1)}" if self.threads else ""
        return f"{self.name} ({self.target}{threads})"


class Results(Record):
    format: Literal[1] = 1
    deploykit_version: str | None = None
    results: tuple[Row, ...]


@dataclass(frozen=True)
class Run:
    folder: Path
    rows: tuple[Row, ...]

    @property
    def exit_code(self) -> ExitCode:
        return worst_exit_code(row.status.exit_code for row in self.rows)


RunLike = Run | Path | str


def load_run(run: RunLike) -> Run:
    """From a run folder, or from its results.json."""
    if isinstance(run, Run):
        return run
    folder = Path(run).parent if Path(run).name == RESULTS else Path(run)
    remedy = "Pass a folder that `deploykit push-and-bench` wrote."
    return Run(folder, read_document(folder / RESULTS, Results, remedy).results)
