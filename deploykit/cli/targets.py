from pathlib import Path

import click

import deploykit
from deploykit.cli.command import Command
from deploykit.cli.options import PATH, TARGET, device_option
from deploykit.support.errors import BadInputError


@click.group()
def targets() -> None:
    """List, show or write descriptions of hardware."""


@targets.command("list", cls=Command)
def list_() -> None:
    """List the targets that ship with deploykit."""
    from rich.table import Table
    from rich.text import Text

    from deploykit.cli.console import show

    table = Table("--target", "ABI", "features", "hardware", box=None)
    for it in deploykit.list_targets():
        table.add_row(*map(Text, (it.name, it.abi, ", ".join(it.features), it.description)))
    show(table)


@targets.command(cls=Command)
@click.argument("target", type=TARGET)
def show(target: str) -> None:
    """Print a target, with all that it inherits."""
    click.echo(deploykit.load_target(target).to_toml(), nl=False)


@targets.command(cls=Command)
@device_option
@click.option("-o", "--output", type=PATH, help="A new .toml file. Default: print it.")
def probe(device: str | None, output: Path | None) -> None:
    """Write a target from a connected device."""
    if output and output.exists():
        raise BadInputError(f"{output} exists already.", "Name a new file with -o.")
    target = deploykit.probe_target(device)
    if output:
        from deploykit.support.files import write_atomically

        write_atomically(output, target.model_copy(update={"name": output.stem}).to_toml())
    click.echo(f"Wrote {output}." if output else target.to_toml().rstrip())
