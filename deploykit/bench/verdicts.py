"""Judges a row against its budgets and its baseline."""

from collections.abc import Iterator, Sequence

from deploykit.bench import statistics
from deploykit.results import BudgetCheck, Comparison, Row, Status, Verdict
from deploykit.target import Budgets

_TIME_THRESHOLD, _COUNT_THRESHOLD = 0.03, 0.01
_TIME_BUDGETS = ("latency_ms", "p90_ms", "cpu_percent")
_MEGABYTE = 1e6


def time_threshold(percent: float | None) -> float:
    return _TIME_THRESHOLD if percent is None else percent / 100


def compare_rows(
    new: Row,
    old: Row,
    medians: tuple[Sequence[float], Sequence[float]],
    threshold_percent: float | None,
    *,
    paired: bool,
) -> Comparison:
    """`medians` are those of the new row's rounds and of the old one's."""
    counted = new.device.emulated or old.device.emulated
    ratio: float | None
    if counted:
        threshold = _COUNT_THRESHOLD if threshold_percent is None else threshold_percent / 100
        ratio, interval = _instruction_ratio(new, old)
    else:
        threshold = time_threshold(threshold_percent)
        estimate = statistics.paired_ratio if paired else statistics.unpaired_ratio
        ratio, interval = estimate(*medians)
    return Comparison(
        baseline=old.name,
        metric="instructions" if counted else "latency",
        ratio=ratio,
        interval=interval,
        threshold=threshold,
        verdict=statistics.verdict(interval, threshold),
    )


def _instruction_ratio(new: Row, old: Row) -> tuple[float | None, tuple[float, float] | None]:
    """With its interval: a point on one thread, and none on more, since waiting threads spin."""
    if not (new.instructions and old.instructions):
        return None, None
    ratio = new.instructions / old.instructions
    exact = new.threads == old.threads == 1 and new.device.emulated == old.device.emulated
    return ratio, (ratio, ratio) if exact else None


def describe(comparison: Comparison) -> str:
    if comparison.ratio is None:
        return f"{comparison.verdict}: there is no instruction count to compare"
    text = f"{comparison.verdict}: {comparison.metric} {comparison.ratio - 1:+.1%}"
    if comparison.metric == "latency" and comparison.interval:
        low, high = comparison.interval
        text += f" (95%: {low - 1:+.1%} to {high - 1:+.1%})"
    return text


def judged(
    row: Row, budgets: Budgets, floor_db: float | None, comparison: Comparison | None
) -> Row:
    """With the status of its gravest failure, and all of them in `error`."""
    checks = tuple(_check_budgets(row, budgets))
    failures: list[tuple[Status, str]] = []
    if floor_db is not None and row.sqnr_db is not None and row.sqnr_db < floor_db:
        failures.append(
            (
                Status.INACCURATE,
                f"The device's outputs are at {row.sqnr_db:.1f} dB, below the {floor_db:g} dB that "
                "the export had to meet.\nExport with a higher --min-sqnr, or in fp32.",
            )
        )
    failures += [
        (
            Status.OVER_BUDGET,
            f"{it.name} is {_figure(it.value)}; the budget is {_figure(it.limit)}.",
        )
        for it in checks
        if it.passed is False
    ]
    if comparison and comparison.verdict is Verdict.SLOWER:
        failures.append((Status.SLOWER, f"Against the baseline it is {describe(comparison)}."))
    return row.model_copy(
        update={
            "budgets": checks,
            "comparison": comparison,
            "status": failures[0][0] if failures else Status.OK,
            "error": "\n".join(message for _, message in failures) or None,
        }
    )


def _figure(value: float | None) -> str:
    return f"{value:,.0f}" if value and abs(value) >= 1000 else f"{value:.4g}"


def _check_budgets(row: Row, budgets: Budgets) -> Iterator[BudgetCheck]:
    values = {
        "latency_ms": row.latency_ms.median if row.latency_ms else None,
        "p90_ms": row.latency_ms.p90 if row.latency_ms else None,
        "cpu_percent": row.cpu_percent,
        "memory_mb": row.peak_memory_bytes and row.peak_memory_bytes / _MEGABYTE,
        "size_mb": row.size_bytes and row.size_bytes / _MEGABYTE,
        "instructions": row.instructions,
        "min_sqnr_db": row.sqnr_db,
    }
    for name, limit in budgets.model_dump(exclude_none=True).items():
        value, reason = values[name], None
        if name in _TIME_BUDGETS and row.device.emulated:
            value, reason = None, "the clock is emulated"
        elif name == "instructions" and row.threads != 1:
            value, reason = None, "instructions are judged on one thread"
        elif value is None:
            reason = "it could not be measured"
        passed = (
            None if value is None else value >= limit if name.startswith("min_") else value <= limit
        )
        yield BudgetCheck(name=name, limit=limit, value=value, passed=passed, reason=reason)
