"""The `deploykit` command."""

import click

from deploykit.cli.commands.hardware import clean, devices, doctor, targets, virtual
from deploykit.cli.commands.models import accuracy, check, explain, export, tradeoff, tune
from deploykit.cli.commands.runner import runner
from deploykit.cli.commands.runs import compare, merge, push_and_bench, report
from deploykit.cli.commands.scaffolds import handoff, init


@click.group(
    commands=[
        *(push_and_bench, check, explain, export, accuracy, tradeoff, tune, compare, report, merge),
        *(init, handoff, devices, targets, virtual, runner, clean, doctor),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="deploykit")
@click.option("-v", "--verbose", is_flag=True, help="Show logs, library warnings and tracebacks.")
def main(verbose: bool) -> None:
    """Take a PyTorch model to an ARM phone, and prove that it is fast and right there.

    To begin, run `deploykit init` and then `deploykit push-and-bench`.

    The exit code is 0 for success, 1 if a verdict failed, 2 for bad input, and 3 if a device or
    this computer failed.
    """
