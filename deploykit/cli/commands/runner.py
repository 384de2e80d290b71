"""The commands that build and move the native runner."""

from functools import wraps
from pathlib import Path
from typing import Any

import click

import deploykit
from deploykit.cli.command import Command
from deploykit.cli.options import PATH, Callback, setting_flag, target_option
from deploykit.formats.backend import DEFAULT_BACKEND
from deploykit.formats.config.options import ExportOptions


def _runner_flags(command: Callback) -> Callback:
    """Adds the flags that name a runner. The command receives them as `abi` and `backend`."""

    @target_option
    @click.option(
        "--abi",
        type=click.Choice(["arm64-v8a", "armeabi-v7a", "host"]),
        help="Default: the target's.",
    )
    @setting_flag(ExportOptions, "backend")
    @wraps(command)
    def resolved(target: str, abi: str | None, **others: Any) -> None:
        command(abi=abi or deploykit.load_target(target).abi, **others)

    return resolved


@click.group()
def runner() -> None:
    """Build the native runner, or move it between computers."""


@runner.command(cls=Command)
@_runner_flags
@click.option("--executorch", type=PATH, metavar="PREFIX", help="Build on your own ExecuTorch.")
@click.option("--toolchain", type=PATH, help="A CMake toolchain file for it, such as the NDK's.")
def build(abi: Any, backend: str, executorch: Path | None, toolchain: Path | None) -> None:
    """Build the runner now instead of on first use, and print its folder.

    The 32-bit runner for QNNPACK is built only by this command. That is a long build, which says
    how long it will take and resumes after an interruption.
    """
    if toolchain and not executorch:
        raise click.UsageError("--toolchain needs --executorch, built with the same toolchain.")
    if executorch and backend != DEFAULT_BACKEND:
        raise click.UsageError(f"--executorch serves only --backend {DEFAULT_BACKEND}.")
    if executorch:
        click.echo(deploykit.build_own_runner(abi, executorch, toolchain).folder)
    else:
        click.echo(deploykit.build_runner(abi, backend, long_build=True).folder)


@runner.command(cls=Command)
@_runner_flags
@click.option("-o", "--output", type=PATH, required=True, help="The .zip file to write.")
def export(abi: Any, backend: str, output: Path) -> None:
    """Pack a runner for a computer that has no compiler."""
    click.echo(deploykit.export_runner(output, abi, backend))


@runner.command("import", cls=Command)
@click.argument("archive", type=PATH)
def import_(archive: Path) -> None:
    """Verify a packed runner, and prefer it from now on."""
    manifest = deploykit.import_runner(archive).manifest
    click.echo(f"Installed the {manifest.abi} runner for {manifest.backend}.")


@runner.command(cls=Command)
@_runner_flags
def forget(abi: Any, backend: str) -> None:
    """Go back from your own or an imported runner to the standard one."""
    found = deploykit.forget_runner(abi, backend)
    click.echo("The standard runner is used again." if found else "It was the standard one.")
