"""A run as tables for the terminal. Names go in as Text, so they are never read as markup."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from deploykit.bench.judging.comparison import RunComparison
from deploykit.bench.samples import read_samples
from deploykit.formats.results import Row, Run
from deploykit.reports.wording import advice
from deploykit.reports.wording.export_notes import export_warnings
from deploykit.reports.wording.figures import Column, by_station, columns, station_title, title
from deploykit.reports.wording.generation import generating, generation_columns
from deploykit.reports.wording.next_steps import next_steps
from deploykit.reports.wording.verdict import failures, further_unjudged, headline

_TOP_KERNELS = 3


def render_terminal(run: Run) -> RenderableType:
    page = run.folder / "report.html"
    return Group(
        *(part for rows in by_station(run.rows) for part in _station(run, rows)),
        Text(),
        *(Text(f"Warning for {line}", "yellow") for line in export_warnings(run.rows)),
        *(Text.assemble((f"{who} failed: ", "bold red"), why) for who, why in failures(run)),
        *(Text(line, "yellow") for line in further_unjudged(run.unjudged)),
        *(Text(f"Next: {step}") for step in next_steps(run)),
        Text.assemble((headline(run), verdict_style(run)), f". Report: {page}"),
    )


def verdict_style(judged: Run | RunComparison) -> str:
    return "bold red" if judged.exit_code else "bold yellow" if judged.unjudged else "bold green"


def plain_table(*titles: str) -> Table:
    """Starts a table with these columns of text, which is folded where it is too wide."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in titles:
        table.add_column(name, overflow="fold")
    return table


def _station(run: Run, rows: Sequence[Row]) -> Iterator[RenderableType]:
    yield Text(f"\n{station_title(rows[0])}", "bold")
    yield _table(rows, columns(rows), bold=1)
    if generated := generating(rows):
        yield Text()
        yield _table(generated, generation_columns(generated))
    yield from _top_kernels(run, rows)
    yield from map(Text, advice.conclusions(run, rows))
    yield from (Text(f"{each.message} {each.remedy}", "yellow") for each in advice.warnings(rows))


def _table(rows: Sequence[Row], chosen: Sequence[Column], bold: int | None = None) -> Table:
    table = plain_table("model")
    for index, (name, _) in enumerate(chosen):
        heading = "thr." if name == "threads" else "\n".join(name.rsplit(" ", 1))
        table.add_column(
            Text(heading), justify="right", no_wrap=True, style="bold" if index == bold else ""
        )
    for row in rows:
        label = Text.assemble(title(row), (f" {row.precision or ''}".rstrip(), "dim"))
        table.add_row(label, *(cell(row) for _, cell in chosen))
    return table


def _top_kernels(run: Run, rows: Sequence[Row]) -> Iterator[Text]:
    shown = set()
    for row in rows:
        if row.name in shown or row.role == "baseline" or not (samples := read_samples(run, row)):
            continue
        shown.add(row.name)
        top = sorted(samples.kernel_shares().items(), key=lambda item: -item[1])[:_TOP_KERNELS]
        if top:
            name = f"{row.name}, last step" if row.workload else row.name
            listed = "; ".join(f"{share:.0%} {kernel}" for kernel, share in top)
            yield Text(f"{name}: {listed}", "dim")
