"""The options that several commands take."""

import ast
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import click
from click.shell_completion import CompletionItem

import deploykit
from deploykit.options import DEFAULT_MIN_SQNR_DB, Backend, ExportOptions, Precision

Callback = Callable[..., None]
PATH = click.Path(path_type=Path)


class _Target(click.types.StringParamType):
    name = "NAME|FILE"

    def shell_complete(self, ctx: Any, param: Any, incomplete: str) -> list[CompletionItem]:
        names = [it.name for it in deploykit.list_targets() if it.name.startswith(incomplete)]
        return list(map(CompletionItem, names)) or [CompletionItem(incomplete, type="file")]


TARGET = _Target()
MODEL = click.Path(readable=False)  # Checks nothing, as it may name a function; completes files.

target_option = click.option(
    "--target",
    default="arm64-dotprod",
    show_default=True,
    type=TARGET,
    help="The hardware: a shipped target or a .toml file.",
)

backend_option = click.option(
    "--backend", type=click.Choice(get_args(Backend)), default="xnnpack", show_default=True
)


def _parse_threads(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(",")) if text else ()
    except ValueError:
        raise click.BadParameter(f"{text!r} is no list of numbers, such as 1,2,4.") from None


threads_option = click.option(
    "--threads", callback=_parse_threads, metavar="1,2,4", help="Thread counts to try."
)


device_option = click.option(
    "--device", help="An adb serial, HOST:PORT or host. Default: the one phone."
)
threshold_option = click.option(
    "--threshold",
    "threshold_percent",
    type=float,
    metavar="PERCENT",
    help="A smaller change counts as none. Default: 3 for time, 1 for instructions.",
)


def bench_options(command: Callback) -> Callback:
    """Adds the flags to a command, which receives them together as `bench_options`."""

    def seconds(flag: str, purpose: str) -> Callable[[Callback], Callback]:
        name = flag.lstrip("-").replace("-", "_") + "_s"
        return click.option(flag, name, type=float, metavar="SECONDS", help=purpose)

    flags = [
        threads_option,
        click.option("--pin", metavar="CLUSTER|CORES", help="Such as big, little or 4-7."),
        click.option("--rate", "rate_hz", type=float, metavar="HZ", help="Pace the calls."),
        click.option("--warmup", type=int, help="Untimed calls. Default: until times are steady."),
        click.option("--iterations", type=int, help="Timed calls in each round."),
        click.option("--rounds", type=int, help="Default: until the interval is tight."),
        seconds("--time-budget", "For the rounds of each row. Default: 20."),
        threshold_option,
        click.option(
            "--profile/--no-profile", default=True, help="Time each op in a further pass."
        ),
        click.option("--etdump", is_flag=True, help="Keep a trace for ExecuTorch's Inspector."),
        seconds("--timeout", "For one round. Default: 1800."),
        seconds("--cooldown", "For a throttling device to recover. Default: 120."),
        seconds("--wait", "For a device that another job has. Default: 1800."),
    ]

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        chosen = {it.name: given.pop(it.name) for it in dataclasses.fields(deploykit.BenchOptions)}
        options = deploykit.BenchOptions(
            **{key: it for key, it in chosen.items() if it is not None}
        )
        command(bench_options=options, **given)

    return _with_flags(gathered, flags)


def _with_flags(command: Callback, flags: Sequence[Callable[[Callback], Callback]]) -> Callback:
    return functools.reduce(lambda decorated, flag: flag(decorated), reversed(flags), command)


def export_options(
    default_precision: Precision, *, several_backends: bool = False
) -> Callable[[Callback], Callback]:
    """Adds the flags to a command, which receives them together as `options`."""
    backends = click.option(
        "--backend",
        "backends",
        type=click.Choice(get_args(Backend)),
        multiple=True,
        help="Repeat it to put both side by side. Default: xnnpack.",
    )
    flags = [
        backends if several_backends else backend_option,
        click.option(
            "--precision",
            type=click.Choice(get_args(Precision)),
            default=default_precision,
            show_default=True,
        ),
        click.option(
            "--min-sqnr",
            default=DEFAULT_MIN_SQNR_DB,
            show_default=True,
            metavar="DB",
            help="How close to the eager model every output must stay.",
        ),
        click.option(
            "--no-slice-check",
            is_flag=True,
            help="Let single tokens or channels be lost, if the whole output meets --min-sqnr.",
        ),
        click.option(
            "--calibration", type=PATH, help="Samples: .npy, .npz, .pt, or a folder of them."
        ),
        click.option("--no-rewrite", is_flag=True, help="Apply no speed rule."),
        click.option("--recipe", type=PATH, help="Replay the choices that `tune` saved."),
        click.option("--no-cache", is_flag=True, help="Export again even if nothing changed."),
        click.option(
            "--model-arg",
            multiple=True,
            metavar="KEY=VALUE",
            callback=_parse_model_args,
            help="A keyword for build(): a Python literal, or else text.",
        ),
    ]

    def decorate(command: Callback) -> Callback:
        @functools.wraps(command)
        def gathered(**given: Any) -> None:
            options = ExportOptions(
                backend=given.pop("backend", "xnnpack"),
                precision=given.pop("precision"),
                min_sqnr=given.pop("min_sqnr"),
                check_slices=not given.pop("no_slice_check"),
                calibration=given.pop("calibration"),
                rewrite=not given.pop("no_rewrite"),
                recipe=given.pop("recipe"),
                cache=not given.pop("no_cache"),
                model_args=given.pop("model_arg"),
            )
            command(options=options, **given)

        return _with_flags(gathered, flags)

    return decorate


def _parse_model_args(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> object:
    keywords: dict[str, object] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (equals and key.isidentifier()):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
        try:
            keywords[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            keywords[key] = text
    return keywords
