"""The accuracy of each layer, as a table for the terminal and as a page with a chart."""

from rich.console import Group, RenderableType
from rich.text import Text

from deploykit.formats.layers import AccuracyReport
from deploykit.reports import charts
from deploykit.reports.html import render_page
from deploykit.reports.terminal import plain_table

_WORST, _FULL_BAR_DB, _DB_PER_BLOCK = 3, 60, 2


def render_layers(report: AccuracyReport) -> RenderableType:
    table, worst = plain_table("module", "op", "precision"), report.worst_layers(_WORST)
    for title in ("so far\ndB", "own\ndB"):
        table.add_column(title, justify="right")
    table.add_column("own error (longer is worse)", no_wrap=True)
    for layer in report.layers:
        bar = "█" * round((_FULL_BAR_DB - max(0, layer.own_sqnr_db)) / _DB_PER_BLOCK)
        decibels = f"{layer.sqnr_db:.1f}", f"{layer.own_sqnr_db:.1f}"
        cells = (layer.module, layer.op, layer.precision, *decibels, bar)
        table.add_row(*map(Text, cells), style="bold" if layer in worst else "")
    return Group(Text(_title(report), "bold"), table, *map(Text, _summary(report)))


def render_layers_page(report: AccuracyReport) -> str:
    return render_page(
        "layers.html",
        headline=_title(report),
        summary=_summary(report),
        layers=report.layers,
        figure=charts.layer_accuracy(report.layers),
    )


def _title(report: AccuracyReport) -> str:
    return f"{report.model} for {report.target}: the exported program against the eager model"


def _summary(report: AccuracyReport) -> list[str]:
    outputs = ", ".join(f"{name} {db:.1f} dB" for name, db in report.outputs.items())
    worst = [
        f"{layer.module} ({layer.own_sqnr_db:.1f} dB)" for layer in report.worst_layers(_WORST)
    ]
    return [f"The outputs are at: {outputs}.", f"The most error is added in {', '.join(worst)}."]
