"""The commands about devices, targets and this computer."""

from pathlib import Path

import click

import deploykit
from deploykit.cli.command import Command, show
from deploykit.cli.options import PATH, TARGET, device_option, target_option
from deploykit.support.errors import BadInputError

_RECORDING = Path("deploykit-doctor.json")
_STYLES = {"ok": "green", "no": "yellow", "FAIL": "bold red"}


@click.command(cls=Command)
def devices() -> None:
    """List the devices that are reachable."""
    from rich.table import Table
    from rich.text import Text

    table = Table("--device", "via", "model", "ABIs", "cores", "features", box=None)
    problems = []
    for device in deploykit.list_devices():
        cells = [device.name, device.route, "unusable"]
        if facts := device.facts:
            model = facts.model + (" (emulated)" if facts.emulated else "")
            abis = ", ".join(abi for abi in facts.abis if abi != "host")
            cells[2:] = [model, abis, str(facts.cores), ", ".join(facts.features)]
        else:
            problems.append(str(device.problem))
        table.add_row(*map(Text, cells))
    show(table, *problems, "`--device virtual` boots an emulated ARM phone on demand.")


@click.command(cls=Command)
@device_option
def clean(device: str | None) -> None:
    """Delete the files that deploykit has stored on a device."""
    click.echo(f"Freed {deploykit.clean_device(device) / 1e6:.1f} MB.")


@click.command(cls=Command)
@click.option(
    "--device",
    is_flag=False,
    flag_value="",
    help="Test this device: an adb serial, HOST:PORT, virtual or host. Without a value, it tests "
    "the only attached phone.",
)
@click.option(
    "-o", "--output", type=PATH, help=f"Where to record that test. Default: {_RECORDING}."
)
@click.option("--artifact", type=PATH, help="Test with this artifact, on a host without torch.")
@click.option("--replay", type=PATH, help="Judge the file of an earlier test, without its device.")
def doctor(
    device: str | None, output: Path | None, artifact: Path | None, replay: Path | None
) -> int:
    """Check this computer's set-up, or what a device can measure."""
    from rich.text import Text

    if device is not None:
        output = output or _RECORDING
    diagnosis = deploykit.doctor(device, output=output, artifact=artifact, replay=replay)
    for check in diagnosis.checks:
        said = check.text
        if check.problem:
            said += f" Needed for {check.needed_for}.\n{check.remedy}"
        said = said.replace("\n", f"\n{'':24}")
        show(Text.assemble((f"{check.status:5}", _STYLES[check.status]), f"{check.name:19}{said}"))
    if output:
        show(Text(f"Wrote {output}. It holds no serial, so you can attach it to a bug report."))
    return diagnosis.exit_code


@click.group()
def targets() -> None:
    """List, show or write descriptions of hardware."""


@targets.command("list", cls=Command)
def list_() -> None:
    """List the targets that ship with deploykit."""
    from rich.table import Table
    from rich.text import Text

    table = Table("--target", "ABI", "features", "hardware", box=None)
    for it in deploykit.list_targets():
        table.add_row(*map(Text, (it.name, it.abi, ", ".join(it.features), it.description)))
    show(table)


@targets.command("show", cls=Command)
@click.argument("target", type=TARGET)
def show_target(target: str) -> None:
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


@click.group()
def virtual() -> None:
    """Keep a virtual phone up between runs."""


@virtual.command(cls=Command)
@target_option
@click.option("--toolset", metavar="android-6", help="Give its shell only an old Android's tools.")
def start(target: str, toolset: str | None) -> None:
    """Boot a virtual phone that `--device virtual` will reuse, and print its address."""
    click.echo(deploykit.start_virtual(target, toolset=toolset).address)


@virtual.command(cls=Command)
@click.option("--target", type=TARGET, help="Stop only this target's phone.")
def stop(target: str | None) -> None:
    """Stop the virtual phones that `start` booted."""
    stopped = [f"Stopped {phone.id}." for phone in deploykit.stop_virtual(target)]
    click.echo("\n".join(stopped) or "No virtual phone was running.")
