"""Lists the interface, one fact a line. Run it to record the part that the manual shows."""

import dataclasses
import enum
import inspect
import re
from pathlib import Path
from types import FunctionType

import click
from pydantic import BaseModel

import deploykit
from deploykit.cli.main import main
from deploykit.formats.catalog import explanations

# The manual's example reads these results, though it never writes their names.
RESULTS = {"Artifact", "CheckReport", "Finding", "Run", "Row", "Status", "ExitCode"}


def facts():
    for name in deploykit.__all__:
        value = getattr(deploykit, name)
        yield from _class(name, value) if inspect.isclass(value) else _function(name, value)
    yield from _command("deploykit", main)
    yield from (f"rule {it.code} is {it.name}" for it in explanations())
    yield from (f"target {it.name} is {it.abi}" for it in deploykit.list_targets())


def _function(name, function):
    parameters = inspect.signature(function).parameters.values()
    required = [it.name for it in parameters if it.default is it.empty]
    yield f"{name} requires ({', '.join(required)})"
    for position, it in enumerate(parameters):
        yield f"{name} takes {it.name}" + f" at {position}" * (it.kind is not it.KEYWORD_ONLY)


def _class(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{it.name} is {it.value}" for it in kind)
        return
    if issubclass(kind, Exception):
        yield f"{name} exits with {kind.exit_code:d}"
    elif issubclass(kind, BaseModel):
        yield from (f"{name} has {key}" for key in kind.model_fields)
    elif name.endswith("Options"):
        yield from _function(name, kind)
    else:
        yield from (f"{name} has {it.name}" for it in dataclasses.fields(kind))
    for key, value in vars(kind).items():
        if isinstance(value, property | FunctionType) and not key.startswith("_"):
            yield f"{name} has {key}"


def _command(name, command):
    required = [it.opts[-1] for it in command.params if it.required]
    yield f"`{name}` requires ({', '.join(required)})"
    for it in command.params:
        yield from (f"`{name}` takes {flag}" for flag in (*it.opts, *it.secondary_opts))
        if isinstance(it.type, click.Choice):
            yield from (f"`{name}` takes {it.opts[0]} {choice}" for choice in it.type.choices)
    for word, below in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", below)


def shown(all_facts, checkout):
    """Keeps the command line, and the Python names that the manual sets as code."""
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    code = re.findall(r"(?s)```.*?```|`[^`]+`", "".join(page.read_text() for page in pages))
    words = set(re.findall(r"\w+", " ".join(code)))
    for fact in all_facts:
        name, verb, member = re.match(r"(\S+) (\S+) (\S+)", fact).groups()
        owner = name.partition(".")[0] if verb == "is" else name
        is_named = (verb != "has" or member in words) if owner in RESULTS else owner in words
        if fact.startswith(("`", "rule ", "target ")) or (is_named and member[0] != "_"):
            yield fact


if __name__ == "__main__":
    print("\n".join(sorted(shown(set(facts()), Path(__file__).parents[2]))))
