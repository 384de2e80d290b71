"""`deploykit report`, and the files that every run folder gets."""

from collections.abc import Callable
from dataclasses import dataclass

from deploykit.errors import BadInputError
from deploykit.files import write_atomically
from deploykit.progress import step
from deploykit.reports.html import render_html
from deploykit.reports.junit import render_junit
from deploykit.reports.markdown import render_markdown
from deploykit.reports.spreadsheet import render_csv
from deploykit.reports.trace import render_trace
from deploykit.results import Run, RunLike, load_run


@dataclass(frozen=True)
class Report:
    file: str
    render: Callable[[Run], str]


REPORTS = {
    "html": Report("report.html", render_html),
    "trace": Report("trace.json", render_trace),
    "csv": Report("results.csv", render_csv),
    "markdown": Report("summary.md", render_markdown),
    "junit": Report("junit.xml", render_junit),
}


def report(run: RunLike, style: str) -> str:
    """The text of one report, by its name in REPORTS."""
    if style not in REPORTS:
        raise BadInputError(f"There is no report {style!r}.", f"Use one of {', '.join(REPORTS)}.")
    return REPORTS[style].render(load_run(run))


def write_reports(run: RunLike) -> Run:
    loaded = load_run(run)
    with step("Writing the reports"):
        for it in REPORTS.values():
            write_atomically(loaded.folder / it.file, it.render(loaded))
    return loaded
