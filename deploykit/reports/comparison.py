"""Two stored runs side by side, for the terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from deploykit.bench.judging.comparison import Pair, RunComparison
from deploykit.bench.judging.verdicts import describe
from deploykit.formats.results import Row, Run, Verdict
from deploykit.reports.terminal import plain_table, verdict_style
from deploykit.reports.wording.changes import describe_changes
from deploykit.reports.wording.export_notes import export_warnings
from deploykit.reports.wording.figures import MISSING, count, digits
from deploykit.reports.wording.verdict import further_unjudged, verdict_line

_STYLES = {Verdict.FASTER: "green", Verdict.SLOWER: "bold red"}


def render_comparison(compared: RunComparison, before: Run, after: Run) -> RenderableType:
    table, changes = plain_table("model", "before", "now", "verdict"), []
    for pair in compared.pairs:
        table.add_row(Text(pair.new.label), _figure(pair.old), _figure(pair.new), _verdict(pair))
        if pair.comparison:
            lines = describe_changes((after, pair.new), (before, pair.old), pair.comparison)
            changes += [f"{pair.new.label}: {line}." for line in lines]
    # The base run's warnings matter only where the new run no longer has them.
    now, then = export_warnings(after.subjects), export_warnings(before.subjects)
    warned = [f"Warning for {line}" for line in now]
    warned += [f"In the base run, a warning for {line}" for line in then if line not in now]
    notes = dict.fromkeys([*warned, *(line for pair in compared.pairs for line in pair.warnings)])
    if any(pair.comparison and pair.comparison.metric == "latency" for pair in compared.pairs):
        notes["These were timed apart; `push-and-bench --baseline` times them side by side."] = None
    failures, total = compared.failures, f"{len(compared.pairs)} comparison(s)"
    failed = f"{len(failures)} failure(s)" if failures else ""
    verdict = verdict_line(failed, total, compared.unjudged, strict=compared.strict)
    return Group(
        table,
        *map(Text, changes),
        *(Text(line, "yellow") for line in (*notes, *further_unjudged(compared.unjudged))),
        *(Text(line, "red") for _, line in failures),
        Text(verdict, verdict_style(compared)),
    )


def _figure(row: Row) -> str:
    if row.latency_ms is None:
        return MISSING
    return count(row.instructions) if row.device.emulated else f"{digits(row.latency_ms.median)} ms"


def _verdict(pair: Pair) -> Text:
    if pair.comparison is None:
        status = pair.old.status if pair.new.measured else pair.new.status
        return Text(f"not compared: {status}", "red")
    return Text(describe(pair.comparison), _STYLES.get(pair.comparison.verdict, ""))
