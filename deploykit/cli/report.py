from pathlib import Path

import click

import deploykit
from deploykit.cli.command import Command
from deploykit.cli.options import PATH


@click.command(cls=Command)
@click.argument("run", type=PATH)
@click.option(
    "--format", "style", metavar="NAME", help="Print one report, such as markdown or junit."
)
def report(run: Path, style: str | None) -> None:
    """Show a stored run, and write its report files again."""
    from deploykit.cli.console import show
    from deploykit.reports.terminal import render_terminal

    if style:
        click.echo(deploykit.report(run, style).encode(), nl=False)
    else:
        show(render_terminal(deploykit.write_reports(run)))
