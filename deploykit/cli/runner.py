from pathlib import Path
from typing import Any

import click

import deploykit
from deploykit.cli.command import Command
from deploykit.cli.options import PATH, TARGET, backend_option

_abi_option = click.option(
    "--abi",
    type=click.Choice(["arm64-v8a", "armeabi-v7a", "host"]),
    help="Default: the target's.",
)
_target_option = click.option("--target", default="arm64-dotprod", show_default=True, type=TARGET)


def _abi(abi: Any, target: str) -> Any:
    return abi or deploykit.load_target(target).abi


@click.group()
def runner() -> None:
    """Build the native runner, or move it between computers."""


@runner.command(cls=Command)
@_target_option
@_abi_option
@backend_option
@click.option("--executorch", type=PATH, metavar="PREFIX", help="Build on your own ExecuTorch.")
@click.option("--toolchain", type=PATH, help="A CMake toolchain file for it, such as the NDK's.")
def build(
    target: str, abi: str | None, backend: Any, executorch: Path | None, toolchain: Path | None
) -> None:
    """Build the runner now instead of on first use, and print its folder."""
    if toolchain and not executorch:
        raise click.UsageError("--toolchain needs --executorch, built with the same toolchain.")
    if executorch and backend != "xnnpack":
        raise click.UsageError("--executorch serves only --backend xnnpack.")
    if executorch:
        click.echo(deploykit.build_own_runner(_abi(abi, target), executorch, toolchain).folder)
    else:
        click.echo(deploykit.build_runner(_abi(abi, target), backend).folder)


@runner.command(cls=Command)
@_target_option
@_abi_option
@backend_option
@click.option("-o", "--output", type=PATH, required=True, help="The .zip file to write.")
def export(target: str, abi: str | None, backend: Any, output: Path) -> None:
    """Pack a runner for a computer that has no compiler."""
    click.echo(deploykit.export_runner(output, _abi(abi, target), backend))


@runner.command("import", cls=Command)
@click.argument("archive", type=PATH)
def import_(archive: Path) -> None:
    """Verify a packed runner, and prefer it from now on."""
    manifest = deploykit.import_runner(archive).manifest
    click.echo(f"Installed the {manifest.abi} runner for {manifest.backend}.")


@runner.command(cls=Command)
@_target_option
@_abi_option
@backend_option
def forget(target: str, abi: str | None, backend: Any) -> None:
    """Go back from your own or an imported runner to the standard one."""
    found = deploykit.forget_runner(_abi(abi, target), backend)
    click.echo("The standard runner is used again." if found else "It was the standard one.")
