"""Holds the figures of a row against its budgets."""

from collections.abc import Iterator

from deploykit.formats.config.target import COUNTED_BUDGETS, GENERATION_BUDGETS, Budgets
from deploykit.formats.export_notes import TIMING_ONLY
from deploykit.formats.generation import Generation
from deploykit.formats.results import BudgetCheck, Row

_MINIMUMS = ("min_sqnr_db", "prefill_tokens_per_s", "decode_tokens_per_s")
_TIMED = (
    "latency_ms", "p90_ms", "cpu_percent",
    "first_token_ms", "prefill_tokens_per_s", "decode_tokens_per_s", "real_time_factor",
)  # fmt: skip
_PER_PROMPT_TOKEN = ("prefill_tokens_per_s", "instructions_per_prompt_token")
_PER_STEP = ("decode_tokens_per_s", "instructions_per_token", "context_slowdown")
_MEGABYTE = 1e6


def check_budgets(row: Row, budgets: Budgets) -> Iterator[BudgetCheck]:
    values = {
        "latency_ms": row.latency_ms.median if row.latency_ms else None,
        "p90_ms": row.latency_ms.p90 if row.latency_ms else None,
        "cpu_percent": row.cpu_percent,
        "memory_mb": row.peak_memory_bytes and row.peak_memory_bytes / _MEGABYTE,
        "size_mb": row.size_bytes and row.size_bytes / _MEGABYTE,
        "instructions": row.instructions,
        "min_sqnr_db": _worst_sqnr_db(row),
        "max_drop": max((metric.drop for metric in row.metrics.values()), default=None),
    }
    values |= {name: getattr(row.generation, name, None) for name in GENERATION_BUDGETS}
    for name, limit in budgets.model_dump(exclude_none=True).items():
        value, reason = values[name], None
        is_count = name in COUNTED_BUDGETS or (name == "context_slowdown" and row.device.emulated)
        if name in _TIMED and row.device.emulated:
            value, reason = None, "the clock is emulated"
        elif name == "min_sqnr_db" and row.export.timing_only:
            value, reason = None, TIMING_ONLY
        elif is_count and row.threads != 1:
            continue  # The row with one thread is judged by it.
        elif value is None:
            reason = _why_unmeasured(name, row)
        passed = None if value is None else value >= limit if name in _MINIMUMS else value <= limit
        yield BudgetCheck(name=name, limit=limit, value=value, passed=passed, reason=reason)


def _worst_sqnr_db(row: Row) -> float | None:
    """The device runs one sample, and export may have found a worse one."""
    if row.sqnr_db is None or row.export.sqnr_db is None:
        return row.sqnr_db
    return min(row.sqnr_db, row.export.sqnr_db)


def _why_unmeasured(name: str, row: Row) -> str:
    if name in GENERATION_BUDGETS and (lack := _workload_lacks(name, row)):
        return lack
    if name == "max_drop":
        return "the artifact has no metric from evaluate()"
    if name == "min_sqnr_db":
        return "it returns nothing" if row.part_of else "a bare program has no reference outputs"
    if name in COUNTED_BUDGETS:
        return "the device does not let the shell count them"
    return "it could not be measured"


def _workload_lacks(name: str, row: Row) -> str | None:
    generation = row.generation or Generation()
    if row.workload is None:
        return "only the workload of a model with drive() has that figure"
    if name == "real_time_factor":
        return None if generation.audio_s else "the model file has no audio_seconds()"
    if not generation.tokens:
        return "the model's drive() yields no tokens"
    if name in _PER_PROMPT_TOKEN and not generation.prompt_tokens:
        return "the model file has no prompt_tokens()"
    if name in _PER_STEP and generation.tokens < (3 if name == "context_slowdown" else 2):
        return "the model's drive() yields too few tokens"
    return None
