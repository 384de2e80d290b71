"""What a run comes to, and what to do next."""

from collections import Counter
from collections.abc import Iterator, Sequence

from deploykit.artifact import STOCK_SUFFIX
from deploykit.bench.samples import RawSamples, read_samples
from deploykit.bench.verdicts import describe
from deploykit.catalog import explanations
from deploykit.options import DEFAULT_MIN_SQNR_DB
from deploykit.reports.figures import by_station, digits
from deploykit.results import Caveat, Row, Run, Status

_WORTHWHILE_GAIN, _NOTABLE_CPU, _NOTABLE_SHARE, _NOTABLE_DB = 0.9, 1.1, 0.1, 1.0


def headline(run: Run) -> str:
    failed = Counter(it.status.replace("_", " ") for it in run.rows if it.status is not Status.OK)
    if failed:
        kinds = ", ".join(f"{number} {status}" for status, number in failed.items())
        return f"Failed: {kinds}, of {len(run.rows)} measurement(s)"
    return f"Passed: {len(run.rows)} measurement(s)"


def failures(run: Run) -> list[tuple[str, str]]:
    """Who failed, and why; rows that share a cause come together."""
    labels: dict[str, dict[str, None]] = {}
    for row in run.rows:
        if row.status is not Status.OK:
            labels.setdefault(row.error or row.status, {})[row.label] = None
    return [("; ".join(names), error) for error, names in labels.items()]


def warnings(rows: Sequence[Row]) -> list[Caveat]:
    """One of each kind."""
    return list({it.kind: it for row in reversed(rows) for it in row.warnings}.values())


def conclusions(run: Run, rows: Sequence[Row]) -> list[str]:
    """For the rows of one station."""
    own = [row for row in rows if row.role == "subject"]
    lines = [f"{_name(it, rows)} is {describe(it.comparison)}." for it in own if it.comparison]
    lines += [*_stock_gains(rows), *_thread_advice(own), *_deadlines(own)]
    for row in {it.name: it for it in reversed(rows) if it.role != "baseline"}.values():
        lines += _causes(row, read_samples(run, row))
    lines += [
        f"{row.name}: the {it.name} budget was not judged, as {it.reason}."
        for row in own
        for it in row.budgets
        if it.passed is None
    ]
    lines += [
        f"{row.name} ran on synthetic inputs; pass real ones with --inputs."
        for row in own
        if row.inputs == "synthetic"
    ]
    return list(dict.fromkeys(lines))


def all_conclusions(run: Run) -> list[str]:
    stations = by_station(run.rows)
    return [
        f"{rows[0].target} on {rows[0].device.id}: " * (len(stations) > 1) + line
        for rows in stations
        for line in conclusions(run, rows)
    ]


def _name(row: Row, rows: Sequence[Row]) -> str:
    several = len({it.threads for it in rows}) > 1
    return row.name + f" on {row.threads} thread(s)" * several


def _cost(row: Row) -> float | None:
    if row.device.emulated or row.latency_ms is None:
        return row.instructions
    return row.latency_ms.median


def _stock_gains(rows: Sequence[Row]) -> Iterator[str]:
    by_name = {(it.name, it.threads): it for it in rows}
    for row in rows:
        stock = by_name.get((row.name + STOCK_SUFFIX, row.threads))
        if stock and (cost := _cost(row)) and (stock_cost := _cost(stock)):
            what = "instructions" if row.device.emulated else "time"
            gain = f"the stock export takes {stock_cost / cost:.2f}x the {what}"
            yield f"{_name(row, rows)}: {gain}{_accuracy_gap(row, stock)}."


def _accuracy_gap(row: Row, stock: Row) -> str:
    """A stock export need not be right, and then its speed is no yardstick."""
    if row.sqnr_db is None or stock.sqnr_db is None:
        return ""
    lost = stock.sqnr_db < min(DEFAULT_MIN_SQNR_DB, row.sqnr_db - _NOTABLE_DB)
    return f", and keeps only {stock.sqnr_db:.0f} dB against {row.sqnr_db:.0f}" * lost


def _thread_advice(rows: Sequence[Row]) -> Iterator[str]:
    best: dict[str, Row] = {}
    for row in sorted(
        (it for it in rows if not it.device.emulated), key=lambda it: it.threads or 0
    ):
        fewer = best.setdefault(row.name, row)
        time, cpu = (_cost(row) or 0) / (_cost(fewer) or 1), _cpu_ms(row) / (_cpu_ms(fewer) or 1)
        if time < _WORTHWHILE_GAIN:
            best[row.name] = row
        elif cpu > _NOTABLE_CPU:
            yield (
                f"{row.name}: {row.threads} threads cost {cpu:.1f}x the CPU of {fewer.threads}, "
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
    """The findings that cover a notable part of the profile, each kernel under its first."""
    profile = samples.profile if samples else ()
    # In our own export, the codes of delegated kernels are rewrites that were applied already.
    open_findings = [it for it in profile if it.codes and (row.role == "stock" or not it.delegated)]
    for rule in explanations():
        kernels = [it for it in open_findings if it.codes[0] == rule.code]
        if (share := sum(it.share for it in kernels)) >= _NOTABLE_SHARE:
            yield (
                f"{row.name} spends {share:.0%} where {rule.code} applies, most in "
                f"{kernels[0].module}: {rule.title}. See `deploykit explain {rule.code}`."
            )
    floats = sum(it.share for it in profile if it.kernel.startswith(("aten::conv", "aten::_conv")))
    if floats >= _NOTABLE_SHARE:
        yield (
            f"{row.name} spends {floats:.0%} in float convolutions, which PyTorch for Android "
            "gives to XNNPACK and this engine cannot: expect that part to be faster in an app."
        )
