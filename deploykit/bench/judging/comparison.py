"""`deploykit compare`: judges two stored runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from deploykit.bench.judging.pairing import counterparts, no_pair_error
from deploykit.bench.judging.statistics import round_medians_ms
from deploykit.bench.judging.verdicts import compare_rows, describe
from deploykit.bench.samples import read_samples
from deploykit.formats.config.options import BenchOptions
from deploykit.formats.results import (
    Comparison,
    Doubt,
    Row,
    Run,
    RunLike,
    Status,
    Verdict,
    load_run,
)
from deploykit.support.errors import ExitCode, worst_exit_code

_WARMER_C = 10
_SETTINGS: dict[str, Callable[[Row], object]] = {
    "device": lambda row: (row.device.model, row.device.id),
    "system": lambda row: row.device.system,
    "ABI": lambda row: row.abi,
    "engine": lambda row: row.engine and f"{row.engine.name} {row.engine.version}",
    "target": lambda row: row.target,
    "thread count": lambda row: row.threads,
    "cores": lambda row: row.cores,
    "rate": lambda row: row.rate_hz,
    "setting of the clocks": lambda row: row.clocks or "free",
    "kind of inputs": lambda row: row.inputs,
    "shape of the inputs": lambda row: row.input_shapes,
    "charging": lambda row: row.conditions and row.conditions.charging,
}


@dataclass(frozen=True)
class Pair:
    old: Row
    new: Row
    comparison: Comparison | None  # None if either was not measured.
    warnings: tuple[str, ...]

    @property
    def doubt(self) -> str | None:
        """Why its figures could hide that the model got slower, as a clause."""
        if self.old == self.new:
            return "both runs hold the very same measurement"
        if self.comparison is None or self.comparison.metric != "latency":
            return None
        if self.old.device.model != self.new.device.model:
            return "the runs were timed on different kinds of device"
        if any(caveat.kind is Doubt.THROTTLED for caveat in self.old.warnings):
            return "the device was throttling in the base run"
        return None


@dataclass(frozen=True)
class RunComparison:
    pairs: tuple[Pair, ...]
    unpaired: tuple[Row, ...]
    strict: bool = False
    failed: tuple[Row, ...] = ()  # The new run's rows that had failed before any comparison.

    @property
    def failures(self) -> list[tuple[ExitCode, str]]:
        found = [
            (row.status.exit_code, f"{row.label} is {row.status} in the new run.")
            for row in self.failed
        ]
        for pair in self.pairs:
            old, compared = pair.old, pair.comparison
            if not old.measured:
                message = f"{old.label} is {old.status} in the base run."
                found.append((ExitCode.ENVIRONMENT, message))
            elif compared and (compared.ratio is None or compared.verdict is Verdict.SLOWER):
                message = f"{pair.new.label} is {describe(compared)}."
                found.append((ExitCode.VERDICT_FAILED, message))
        return found

    @property
    def unjudged(self) -> list[str]:
        found = [f"{row.label}, as it is in only one of the runs" for row in self.unpaired]
        clear = [
            pair.new
            for pair in self.pairs
            if pair.comparison and pair.comparison.verdict is not Verdict.INCONCLUSIVE
        ]
        for pair in self.pairs:
            # An emulator's verdict comes from one thread, and holds for the other counts too.
            ignored = ["threads"] if pair.new.device.emulated else []
            covered = any(
                row.device == pair.new.device and pair.new.case.matches(row.case, ignored)
                for row in clear
            )
            judged_now = {"comparison": None if covered else pair.comparison, "unpaired": False}
            found += pair.new.model_copy(update=judged_now).unjudged
            if pair.comparison and pair.doubt:
                found.append(f"{pair.new.label} against the base run, as {pair.doubt}")
        return list(dict.fromkeys(found))

    @property
    def exit_code(self) -> ExitCode:
        codes = [code for code, _ in self.failures]
        return worst_exit_code(
            [*codes, ExitCode.VERDICT_FAILED] if self.strict and self.unjudged else codes
        )


def compare(
    base: RunLike, new: RunLike, *, threshold_percent: float | None = None, strict: bool = False
) -> RunComparison:
    BenchOptions(threshold_percent=threshold_percent)  # This validates it.
    before, after = load_run(base), load_run(new)
    found = zip(after.subjects, counterparts(after.subjects, before.subjects), strict=True)
    pairs = [_pair(before, old[0], after, row, threshold_percent) for row, old in found if old]
    if not pairs:
        raise no_pair_error(after.subjects, before)
    paired = [row for pair in pairs for row in (pair.old, pair.new)]
    rest = [row for row in (*before.subjects, *after.subjects) if row not in paired]
    # A row that was slower than its own baseline is compared afresh here.
    failed = [row for row in after.rows if row.status.exit_code and row.status is not Status.SLOWER]
    return RunComparison(tuple(pairs), tuple(rest), strict or after.strict, tuple(failed))


def _pair(before: Run, old: Row, after: Run, new: Row, threshold_percent: float | None) -> Pair:
    if not (old.measured and new.measured):
        return Pair(old, new, None, ())
    medians = (_medians(after, new), _medians(before, old))
    comparison = compare_rows(new, old, medians, threshold_percent, paired=False)
    if old == new and comparison.ratio:
        comparison = comparison.model_copy(update={"interval": (1.0, 1.0), "verdict": Verdict.SAME})
    return Pair(old, new, comparison, tuple(_differences(old, new)))


def _medians(run: Run, row: Row) -> list[float]:
    samples = read_samples(run, row)
    assert row.latency_ms is not None
    return round_medians_ms(samples.kept) if samples else [row.latency_ms.median]


def _differences(old: Row, new: Row) -> Iterator[str]:
    for name, read in _SETTINGS.items():
        if read(old) != read(new):
            yield f"The {name} differs: {read(old)} before, {read(new)} now."
    degrees = [row.conditions and row.conditions.temperature_c for row in (old, new)]
    if degrees[0] and degrees[1] and abs(degrees[0] - degrees[1]) > _WARMER_C:
        yield f"The temperature differs: {degrees[0]:.0f} °C before, {degrees[1]:.0f} °C now."
    if old.status is Status.INACCURATE:
        yield f"Before: {old.label} was inaccurate, so its speed is no yardstick."
    for when, row in (("Before", old), ("Now", new)):
        yield from (
            f"{when}: {each.message}" for each in row.warnings if each.kind is not Doubt.EMULATED
        )
