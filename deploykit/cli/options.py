"""The options that several commands take."""

import ast
import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

import deploykit
from deploykit.formats.config.settings import Settings

Callback = Callable[..., Any]
PATH = click.Path(path_type=Path)


class _Target(click.types.StringParamType):
    name = "NAME|FILE"

    def shell_complete(self, ctx: Any, param: Any, incomplete: str) -> list[CompletionItem]:
        names = [each.name for each in deploykit.list_targets() if each.name.startswith(incomplete)]
        return list(map(CompletionItem, names)) or [CompletionItem(incomplete, type="file")]


TARGET = _Target()
MODEL = click.Path(readable=False)  # Checks nothing, as it may name a function; completes files.

target_option = click.option(
    "--target",
    default="arm64-dotprod",
    show_default=True,
    type=TARGET,
    help="The hardware to plan for: a name from `deploykit targets list`, or a .toml file.",
)

device_option = click.option(
    "--device", help="An adb serial, HOST:PORT or host. Default: the only attached phone."
)


strict_option = click.option(
    "--strict", is_flag=True, help="Also exit with 1 if a budget or a comparison was not judged."
)


def setting_flag(kind: type[Settings], name: str, **changes: Any) -> Callable[[Callback], Callback]:
    """The flag of one declared setting. `changes` are further arguments of click.option."""
    declared = kind.declared()[name]
    flag, default = declared.flag, declared.default
    details: dict[str, Any] = {"help": declared.help, "metavar": declared.metavar}
    if declared.kind is dict:
        details |= {"multiple": True, "callback": _parse_model_args}
    elif default == ():
        details |= {"callback": _parse_numbers}
    elif declared.kind is bool:
        flag = f"{flag}/--no-{flag.removeprefix('--')}"
        details |= {"default": default, "show_default": True}
    else:
        plain = PATH if declared.kind is Path else declared.kind
        choice = click.Choice(declared.choices) if declared.choices else plain
        details |= {"type": choice, "default": default, "show_default": True}
    return click.option(flag, name, **details | changes)


def setting_flags(
    kind: type[Settings], argument: str, leave_out: Collection[str] = (), **changes: dict[str, Any]
) -> Callable[[Callback], Callback]:
    """Adds every flag of `kind` to a command, which receives those that were typed as `argument`.

    `changes` adjust single flags, by name. One that is made repeatable is passed on by itself.
    """
    offered = [name for name in kind.declared() if name not in leave_out]
    gathered = [name for name in offered if "multiple" not in changes.get(name, ())]

    def decorate(command: Callback) -> Callback:
        @functools.wraps(command)
        def gather(**values: Any) -> Any:
            source = click.get_current_context().get_parameter_source
            own = {name: values.pop(name) for name in gathered}
            typed = {name: own[name] for name in own if source(name) is not ParameterSource.DEFAULT}
            return command(**values, **{argument: kind(**typed)})

        for name in reversed(offered):
            setting_flag(kind, name, **changes.get(name, {}))(gather)
        return gather

    return decorate


def _parse_numbers(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(",")) if text else ()
    except ValueError:
        raise click.BadParameter(f"{text!r} is no list of numbers, such as 1,2,4.") from None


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
