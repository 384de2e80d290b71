import click

import deploykit
from deploykit.cli.command import Command
from deploykit.cli.options import MODEL, export_options, target_option
from deploykit.errors import ExitCode
from deploykit.options import ExportOptions


def _split(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",") if part.strip()]


@click.command(cls=Command)
@click.argument("model", type=MODEL)
@target_option
@export_options("int8")
@click.option(
    "--fail-on",
    type=click.Choice(["note", "warning", "error"]),
    default="warning",
    show_default=True,
    help="Exit with 1 at or above this severity.",
)
@click.option("--format", "style", type=click.Choice(["text", "json", "github"]), default="text")
@click.option("--select", multiple=True, callback=_split, metavar="CODE|MODULE", help="Only these.")
@click.option("--ignore", multiple=True, callback=_split, metavar="CODE|MODULE", help="Not these.")
@click.option("--all", "everything", is_flag=True, help="List every place, and each op's kernel.")
def check(
    model: str,
    target: str,
    options: ExportOptions,
    fail_on: str,
    style: str,
    select: list[str],
    ignore: list[str],
    everything: bool,
) -> None:
    """Name what will be slow on the target. Needs no device.

    Judges the model as written, as the stock ExecuTorch flow would export it.
    """
    from deploykit.cli.console import show
    from deploykit.reports.findings import render_findings, render_github

    report = deploykit.check(model, target=target, options=options, select=select, ignore=ignore)
    if style == "text":
        show(render_findings(report, everything=everything))
    else:
        click.echo(report.model_dump_json(indent=2) if style == "json" else render_github(report))
    click.get_current_context().exit(
        ExitCode.VERDICT_FAILED if report.fails(fail_on) else ExitCode.OK
    )
