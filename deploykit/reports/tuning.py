"""What each change bought, for the terminal."""

from collections.abc import Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from deploykit.formats.recipe import RECIPE
from deploykit.formats.trials import COUNTED, Trial, Tuning
from deploykit.reports.artifact import render_artifact
from deploykit.reports.wording.figures import count

_HEADINGS = {
    "instructions": "instructions",
    "cycles": "estimated cycles",
    "latency": "latency",
    "cpu": "CPU time",
}


def render_tuning(tuning: Tuning) -> RenderableType:
    table = Table("candidate", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in (_HEADINGS[tuning.objective], "change", "SQNR dB"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("")
    for trial in tuning.trials:
        table.add_row(*map(Text, _cells(trial, tuning)), style="bold" if trial.kept else "")
    problems = [Text(f"{it.change}: {it.problem}", "dim") for it in tuning.trials if it.problem]
    return Group(
        table, *problems, Text(), render_artifact(tuning.artifact), *map(Text, _summary(tuning))
    )


def _cells(trial: Trial, tuning: Tuning) -> Iterator[str]:
    yield trial.change
    if trial.value is None:
        yield ""
    else:
        yield (count(trial.value) if tuning.objective in COUNTED else f"{trial.value / 1e6:.3f} ms")
    yield "" if trial.ratio is None else f"{trial.ratio - 1:+.1%}"
    yield "" if trial.sqnr_db is None else f"{trial.sqnr_db:.1f}"
    yield "kept" if trial.kept else "see below" if trial.problem else ""


def _summary(tuning: Tuning) -> Iterator[str]:
    if tuning.gain_over_stock is None:
        yield "There is no usable stock export in this precision to compare with."
    else:
        gain, what = tuning.gain_over_stock, _HEADINGS[tuning.objective]
        yield f"The best stock export takes {gain:.2f}x the {what} on {tuning.device}."
    if tuning.objective not in COUNTED:
        yield f"Run it on {tuning.recipe.threads} thread(s)."
    flags = f"--target {tuning.recipe.target} --recipe {tuning.artifact.folder / RECIPE}"
    yield f"To export it again without a device, use: {flags}"
    if tuning.untried:
        yield f"The time ran out before: {', '.join(tuning.untried)}. Run it again to go on."
