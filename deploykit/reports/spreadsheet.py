"""A run as CSV, one line for each row."""

import csv
import io

from deploykit.formats.results import Row, Run
from deploykit.formats.target import GENERATION_BUDGETS
from deploykit.reports.export_notes import printable
from deploykit.reports.figures import shapes

_FIELDS = (
    "name", "role", "target", "device.id", "device.model", "device.emulated", "abi", "backend",
    "precision", "threads", "pin", "rate_hz", "status", "latency_ms.median", "latency_ms.p90",
    "latency_ms.p99", "cpu_ms.median", "cpu_percent", "idle_cpu_ms", "missed_deadlines",
    "instructions", "peak_memory_bytes", "size_bytes", "sqnr_db", "rounds", "iterations",
    "comparison.verdict", "comparison.ratio", "artifact_sha256", "error",
)  # fmt: skip
# These come last, so that the columns of release 0.1 keep their places.
_LATER_FIELDS = (
    "clocks", "cycles", "cache_misses", "energy.mj", "energy.idle_mw", "energy.source",
    "sustained.duration_s", "sustained.throttled_at_s", "sustained.sign", "sustained.before_ms",
    "sustained.after_ms", "sustained.final_ms", "estimate.core", "estimate.mhz", "estimate.cycles",
    "estimate.low_ms", "estimate.high_ms",
)  # fmt: skip
_WORKLOAD_FIELDS = (
    "method", "estimate.of_last_step", "generation.tokens", "generation.prompt_tokens",
    "generation.audio_s", *(f"generation.{name}" for name in GENERATION_BUDGETS),
    "generation.transcript.checked", "generation.transcript.agreeing", "generation.transcript.text",
)  # fmt: skip
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001


def render_csv(run: Run) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    metrics = dict.fromkeys(name for row in run.rows for name in row.metrics)
    sides = [(name, side) for name in metrics for side in ("eager", "exported")]
    titles = [
        "latency_ms.low",
        "latency_ms.high",
        "warnings",
        "input_name",
        "input_shapes",
        "not_judged",
    ]
    titles += [f"metrics.{name}.{side}" for name, side in sides]
    titles += [*_LATER_FIELDS, "energy.low", "energy.high"]
    writer.writerow([*_FIELDS, *titles, *_WORKLOAD_FIELDS, "export.warnings"])
    said: set[tuple[str, str]] = set()  # A warning stands in the first line of its model.
    for row in run.rows:
        warnings = [text for text in row.export.warnings if (row.whole_name, text) not in said]
        said.update((row.whole_name, text) for text in warnings)
        cells = [
            *(_field(row, field) for field in _FIELDS),
            *((row.latency_ms and row.latency_ms.interval) or (None, None)),
            " ".join(caveat.kind for caveat in row.warnings),
            *(row.input_name, shapes(row), "; ".join(row.unjudged)),
            *(getattr(row.metrics.get(name), side, None) for name, side in sides),
            *(_field(row, field) for field in _LATER_FIELDS),
            *(row.energy.interval if row.energy else (None, None)),
            *(_field(row, field) for field in _WORKLOAD_FIELDS),
            " ".join(map(printable, warnings)),
        ]
        writer.writerow(map(_as_text, cells))
    return text.getvalue()


def _field(row: Row, field: str) -> object:
    if field == "sqnr_db" and row.export.timing_only:
        return None
    value: object = row
    for name in field.split("."):
        value = getattr(value, name, None)
    return value


def _as_text(value: object) -> object:
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
