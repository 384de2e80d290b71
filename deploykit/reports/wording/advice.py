"""What the figures of a run say, and what to do next."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from deploykit.bench.judging.verdicts import describe
from deploykit.bench.samples import RawSamples, read_samples
from deploykit.bench.threads import best_row
from deploykit.formats.backend import backends
from deploykit.formats.catalog import explanations
from deploykit.formats.config.options import DEFAULT_MIN_SQNR_DB
from deploykit.formats.results import Caveat, Row, Run, Status
from deploykit.reports.wording.changes import describe_changes
from deploykit.reports.wording.evidence import describe_evidence
from deploykit.reports.wording.extras import describe_estimates, describe_long_runs
from deploykit.reports.wording.figures import cost, digits, title
from deploykit.reports.wording.generation import describe_generation

_NOTABLE_CPU, _NOTABLE_SHARE, _NOTABLE_DB = 1.1, 0.1, 1.0


def warnings(rows: Sequence[Row]) -> list[Caveat]:
    """One of each kind."""
    return list({caveat.kind: caveat for row in reversed(rows) for caveat in row.warnings}.values())


def conclusions(run: Run, rows: Sequence[Row]) -> list[str]:
    """What the rows of one device and target say."""
    own = [row for row in rows if row.role == "subject"]
    lines = [*_comparisons(run, rows), *_stock_gains(rows), *_thread_advice(own), *_deadlines(own)]
    lines += [f"{_name(row, rows)} {line}" for row in rows for line in describe_long_runs(row)]
    lines += describe_evidence(rows)
    lines += describe_generation(rows)
    lines += describe_estimates(rows)
    for row in {each.name: each for each in reversed(rows) if each.role != "baseline"}.values():
        lines += _causes(row, read_samples(run, row))
    for row in own:
        if row.inputs == "synthetic":
            lines.append(f"{row.name} ran on synthetic inputs; pass real ones with --inputs.")
        if len(programs := {each.artifact_sha256 for each in own if each.name == row.name}) > 1:
            lines.append(f"{len(programs)} different programs are called {row.name}.")
    return list(dict.fromkeys(lines))


def _name(row: Row, rows: Sequence[Row]) -> str:
    several = len({each.threads for each in rows}) > 1
    return f"{title(row)} on {row.threads} thread(s)" if several else title(row)


def _comparisons(run: Run, rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        if row.comparison:
            baselines = [each for each in rows if each.role == "baseline"]
            own = [each for each in baselines if row.case.matches(each.case, ["role", "method"])]
            wrong = any(each.status is Status.NOT_RIGHT for each in own[:1])
            doubt = ", against a baseline that is not right" if wrong else ""
            yield f"{_name(row, rows)} is {describe(row.comparison)}{doubt}."
            for old in own[:1]:
                changes = describe_changes((run, row), (run, old), row.comparison)
                yield from (f"{title(row)}: {change}." for change in changes)


def _stock_gains(rows: Sequence[Row]) -> Iterator[str]:
    by_case = {row.case: row for row in rows}
    for row in rows:
        stock = by_case.get(replace(row.case, role="stock")) if row.role == "subject" else None
        if stock and (own_cost := cost(row)) and (stock_cost := cost(stock)):
            what = "instructions" if row.device.emulated else "time"
            gain = f"the stock export takes {stock_cost / own_cost:.2f}x the {what}"
            if row.estimate and stock.estimate:
                ratio = stock.estimate.cycles / row.estimate.cycles
                span = " of a step" if row.estimate.of_last_step else ""
                gain += f" (an estimated {ratio:.1f}x the time{span})"
            yield f"{_name(row, rows)}: {gain}{_accuracy_gap(row, stock)}."


def _accuracy_gap(row: Row, stock: Row) -> str:
    """A stock export need not be right, and then its speed is no yardstick."""
    verdict = ", but it is not right" if stock.status is Status.NOT_RIGHT else ""
    timing_only = row.export.timing_only or stock.export.timing_only
    if row.sqnr_db is None or stock.sqnr_db is None or timing_only:
        return verdict
    lost = stock.sqnr_db < min(DEFAULT_MIN_SQNR_DB, row.sqnr_db - _NOTABLE_DB)
    gap = f", and keeps only {stock.sqnr_db:.0f} dB against {row.sqnr_db:.0f}" if lost else ""
    return verdict + gap


def _thread_advice(rows: Sequence[Row]) -> Iterator[str]:
    best: dict[str, Row] = {}
    timed = [row for row in rows if not row.device.emulated]
    for row in sorted(timed, key=lambda each: each.threads or 0):
        fewer = best.setdefault(title(row), row)
        time, cpu = (cost(row) or 0) / (cost(fewer) or 1), _cpu_ms(row) / (_cpu_ms(fewer) or 1)
        if best_row([fewer, row]) is row:
            best[title(row)] = row
        elif cpu > _NOTABLE_CPU:
            yield (
                f"{title(row)}: {row.threads} threads cost {cpu:.1f}x the CPU of {fewer.threads}, "
                f"and change latency by {time - 1:+.0%}. Use {fewer.threads} thread(s)."
            )


def _cpu_ms(row: Row) -> float:
    return (row.cpu_ms.median if row.cpu_ms else 0) + (row.idle_cpu_ms or 0)


def _deadlines(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        if row.missed_deadlines and row.rate_hz and not row.device.emulated:
            yield (
                f"{_name(row, rows)}: {row.missed_deadlines} of {row.iterations} calls missed "
                f"their {digits(1000 / row.rate_hz)} ms. Lower the rate, or try `deploykit tune`."
            )


def _causes(row: Row, samples: RawSamples | None) -> Iterator[str]:
    """The findings that cover a notable part of the profile, each kernel under its first.

    For a bare program, every rule that `check` reports gets a line.
    """
    profile = samples.profile if samples else ()
    is_bare = row.precision is None
    # In our own export, the codes of delegated kernels are rewrites that were applied already.
    open_findings = [
        kernel
        for kernel in profile
        if kernel.codes and (row.role == "stock" or is_bare or not kernel.delegated)
    ]
    for rule in explanations():
        kernels = [kernel for kernel in open_findings if kernel.codes[0] == rule.code]
        found = [each for each in samples.findings if each.code == rule.code] if samples else []
        share = sum(kernel.share for kernel in kernels)
        if is_bare and found:
            measured = f", with {share:.0%} of the time" if kernels else ""
            yield (
                f"{row.name} has {rule.code} in {len(found)} place(s){measured}: "
                f"{found[0].message}. See `deploykit explain {rule.code}`."
            )
        elif share >= _NOTABLE_SHARE:
            yield (
                f"{row.name} spends {share:.0%} where {rule.code} applies, most in "
                f"{kernels[0].module}: {rule.title}. See `deploykit explain {rule.code}`."
            )
    backend = backends().get(row.backend or "")
    engine = backend.engine_named(row.engine.name) if backend and row.engine else None
    for pattern, note in engine.kernel_notes.items() if engine else ():
        share = sum(kernel.share for kernel in profile if re.match(pattern, kernel.kernel))
        if share >= _NOTABLE_SHARE:
            yield f"{row.name} spends {share:.0%} in {note}."
