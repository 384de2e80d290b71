"""The commands that check or export a model."""

from pathlib import Path
from typing import Any

import click

import deploykit
from deploykit.cli.command import Command, show
from deploykit.cli.options import MODEL, PATH, TARGET, setting_flag, setting_flags, target_option
from deploykit.formats.config.options import (
    CHECK_SETTINGS,
    DEFAULT_STEP_DB,
    BenchOptions,
    ExportOptions,
)
from deploykit.support.errors import BadInputError, ExitCode

# Scripts may pass the other export flags, so they are accepted, with a warning, but not offered.
_UNUSED = {
    name: {"hidden": True} for name in ExportOptions.declared() if name not in CHECK_SETTINGS
}
_MEASURING: dict[str, Any] = {
    "threads": {"help": "The thread count. Default: 1.", "metavar": "COUNT"},
    "leave_out": ("threshold_percent", "profile", "etdump", "energy_s", "sustain_s"),
}
_MAX_DROP = {"help": "Name the fastest plan whose evaluate() is at most this much worse."}
_probed_target = click.option(
    "--target", type=TARGET, help="The hardware. By default the device is probed."
)
_measuring_device = click.option(
    "--device", help="An adb serial, HOST:PORT, virtual or host. Default: the only attached phone."
)


def _split(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",") if part.strip()]


_NAMES: dict[str, Any] = {"multiple": True, "callback": _split, "metavar": "CODE|MODULE"}


@click.command(cls=Command)
@click.argument("model", type=MODEL)
@target_option
@setting_flags(ExportOptions, "options", **_UNUSED, precision={"show_default": "int8"})
@click.option(
    "--fail-on",
    type=click.Choice(["note", "warning", "error"]),
    default="warning",
    show_default=True,
    help="Exit with 1 at or above this severity.",
)
@click.option(
    "--format",
    "style",
    type=click.Choice(["text", "json", "github"]),
    default="text",
    help="With github, each finding becomes an annotation of a pull request.",
)
@click.option("--select", **_NAMES, help="Report only these rules or modules.")
@click.option("--ignore", **_NAMES, help="Leave out these rules or modules.")
@click.option("--method", help="Check only this method. Default: all of them.")
@click.option("--all", "everything", is_flag=True, help="List every place, and each op's kernel.")
def check(model: str, fail_on: str, style: str, everything: bool, **choices: Any) -> int:
    """Name what will be slow on the target, and why.

    MODEL is a model file, which is judged as ExecuTorch's own tutorial would export it. It may
    also be a .pte or an artifact folder, which is judged as it is. No device is needed.
    """
    from deploykit.reports.findings import render_findings, render_github

    report = deploykit.check(model, **choices)
    if style == "text":
        show(render_findings(report, everything=everything))
    else:
        click.echo(report.model_dump_json(indent=2) if style == "json" else render_github(report))
    return ExitCode.VERDICT_FAILED if report.fails(fail_on) else ExitCode.OK


@click.command(cls=Command)
@click.argument("code", required=False)
def explain(code: str | None) -> None:
    """Explain a rule, by its code or name, or list the rules."""
    from rich.markdown import Markdown

    from deploykit.formats import catalog

    if code:
        show(Markdown(str(catalog.explain(code))))
    else:
        show(*(f"{it.code}  {it.name:20} {it.title}" for it in catalog.explanations()))


@click.command(cls=Command)
@click.argument("model", type=MODEL)
@target_option
@setting_flags(ExportOptions, "options")
@click.option("-o", "--output", type=PATH, required=True, help="The artifact folder.")
def export(model: str, target: str, options: ExportOptions, output: Path) -> None:
    """Write an artifact that is verified against the eager model.

    MODEL is file.py, file.py:function, package.module:function or a torch.export .pt2.
    """
    from deploykit.reports.artifact import render_artifact

    show(render_artifact(deploykit.export(model, output, target=target, options=options)))


@click.command(cls=Command)
@click.argument("model", type=MODEL)
@target_option
@setting_flags(ExportOptions, "options", cache={"hidden": True})
@click.option("-o", "--output", type=PATH, help="Also write the table and a chart to this .html.")
def accuracy(model: str, target: str, options: ExportOptions, output: Path | None) -> None:
    """Show where accuracy is lost, layer by layer.

    It exports the model as `export` would with the same flags, and compares each layer of the
    program with the eager model. No device is needed.
    """
    from deploykit.reports.html import is_own_page
    from deploykit.reports.layers import render_layers, render_layers_page
    from deploykit.support.files import write_atomically

    if output and output.exists() and not is_own_page(output):
        raise BadInputError(f"{output} exists already.", "Name a new .html file with -o.")
    report = deploykit.layer_accuracy(model, target=target, options=options)
    show(render_layers(report))
    if output:
        write_atomically(output, render_layers_page(report))
        show(f"Chart: {output}")


@click.command(cls=Command)
@click.argument("model", type=MODEL)
@_probed_target
@_measuring_device
@click.option(
    "--step",
    "step_db",
    type=float,
    default=DEFAULT_STEP_DB,
    show_default=True,
    metavar="DB",
    help="How much more exact the second plan is. Later steps grow.",
)
@setting_flags(ExportOptions, "options", max_drop=_MAX_DROP)
@setting_flags(BenchOptions, "bench_options", **_MEASURING)
@click.option(
    "-o", "--output", type=PATH, required=True, help="The folder for the plans and the chart."
)
def tradeoff(model: str, output: Path, **choices: Any) -> int:
    """Chart speed and size against accuracy.

    It exports several plans, from the fastest that keeps --min-sqnr up to fp32, and measures
    them on a device. Each plan is kept as an artifact with its recipe.
    """
    from deploykit.reports.tradeoff import render_tradeoff

    result = deploykit.tradeoff(model, output, **choices)
    show(render_tradeoff(result))
    return result.exit_code


@click.command(cls=Command)
@click.argument("model", type=MODEL)
@_probed_target
@_measuring_device
@click.option(
    "--objective",
    type=click.Choice(["latency", "cpu", "instructions", "cycles"]),
    help="What to minimize. Default: latency, or instructions when emulated.",
)
@click.option("--method", help="The method to rank by. Default: the whole workload.")
@setting_flag(BenchOptions, "threads")
@click.option(
    "--budget",
    type=click.FloatRange(min=0),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="Stop trying further changes after this long.",
)
@setting_flag(BenchOptions, "timeout_s")
@setting_flags(ExportOptions, "options")
@click.option("-o", "--output", type=PATH, required=True, help="The artifact folder.")
def tune(model: str, budget: float, options: ExportOptions, output: Path, **choices: Any) -> None:
    """Measure candidates on a device, and keep the fastest."""
    from deploykit.reports.tuning import render_tuning

    show(render_tuning(deploykit.tune(model, output, options=options, budget_s=budget, **choices)))
