"""A run for a pull request, or a CI job's summary."""

import re
from collections.abc import Iterable, Iterator, Sequence

from deploykit.formats.results import Row, Run
from deploykit.reports.wording import advice
from deploykit.reports.wording.export_notes import export_warnings
from deploykit.reports.wording.figures import Column, by_station, columns, station_title, title
from deploykit.reports.wording.generation import generating, generation_columns
from deploykit.reports.wording.next_steps import next_steps
from deploykit.reports.wording.verdict import failures, further_unjudged, headline


def render_markdown(run: Run) -> str:
    return "\n".join(_lines(run)) + "\n"


def _lines(run: Run) -> Iterator[str]:
    yield f"## deploykit: {_text(headline(run))}\n"
    yield from (f"- **{_text(who)}**: {_text(why)}" for who, why in failures(run))
    yield from (f"- {_text(line)}" for line in further_unjudged(run.unjudged))
    yield from (f"- Warning for {_text(line)}" for line in export_warnings(run.rows))
    yield from (f"- Next: {_text(step)}" for step in next_steps(run))
    for rows in by_station(run.rows):
        yield f"\n### {_text(station_title(rows[0]))}\n"
        yield from _table(rows, columns(rows))
        if generated := generating(rows):
            yield from _table(generated, generation_columns(generated))
        notes = [f"{caveat.message} {caveat.remedy}" for caveat in advice.warnings(rows)]
        yield from (f"- {_text(line)}" for line in (*advice.conclusions(run, rows), *notes))


def _table(rows: Sequence[Row], chosen: Sequence[Column]) -> Iterator[str]:
    yield _table_row(["model", "status", *(_text(name) for name, _ in chosen)])
    yield _table_row(["---"] * 2 + ["---:"] * len(chosen))
    for row in rows:
        yield _table_row([_text(title(row)), row.status, *(cell(row) for _, cell in chosen)])
    yield ""


def _table_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _text(text: str) -> str:
    """With nothing left that GitHub would format, link or take for a mention."""
    plain = re.sub(r"[\\`*_\[\]<>|&~$!#@]|^[-+=]", r"\\\g<0>", " ".join(text.split()))
    unlinked = re.sub(r"(?i)(?<=[@#])|(?<=:)(?=/)|(?<=www)(?=\.)", "<!---->", plain)
    return re.sub(r"^(\d+)([.)])", r"\1\\\2", unlinked)
