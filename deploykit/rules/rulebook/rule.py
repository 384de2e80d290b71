"""What a rule's file defines, and what it is given.

A file of deploykit/rules has a docstring, `match(node, context)` if it rewrites a pattern, and
`inspect(survey)` if the list of kernels shows what it finds. `check` reports what `inspect` finds,
in a model and in a written program alike, so such a file imports torch only inside `match`. Without
`inspect`, it reports where `match` applies. A program has no graph to match, so there it reports
the ops of the docstring's `Ops:` section that run outside the delegate.

A file may set `PHASE`; `KERNELS`, a pattern for the names in a profile where its effect shows, if
tune is to measure whether it pays; `OPTIONAL`, if only tune is to apply it; and `MAY_ROUND_WORSE`,
if the search is to try the graph without it too. `BACKENDS` names those that it serves, if not the
default alone; `inspect` gets the survey of the first.
A rule with `PLANNED` has no `match`, as the backend's planner decides where it applies.
A rule that can lose digits even in fp32 sets `APPROXIMATE`, and is left out where that shows on the
user's samples.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from deploykit.backends.context import WORTHWHILE as WORTHWHILE
from deploykit.backends.context import Context as Context
from deploykit.formats.backend import DEFAULT_BACKEND
from deploykit.formats.catalog import Explanation, explanations
from deploykit.formats.findings import Severity
from deploykit.formats.recipe import Recipe
from deploykit.graph.origin import Origin

if TYPE_CHECKING:
    from torch.fx import Node

    from deploykit.graph.builder import Builder


class Phase(IntEnum):
    """A later phase starts once the earlier ones find nothing, as it hides their patterns."""

    EARLY = 0
    MAIN = 1
    LATE = 2


@dataclass(frozen=True)
class Match:
    message: str
    # Returns the matched node's replacement, or None if it has replaced nodes itself.
    rewrite: Callable[[Builder], Node | None]
    waste: float = 0.7  # How much of the nodes' cost the rewrite is expected to save.
    nodes: Sequence[Node] = ()  # Where that cost lies, if not only in the matched node.


@dataclass(frozen=True)
class Observation:
    """What `inspect` reports. `cost` and `waste` are in the unit of the cost model."""

    message: str
    origin: Origin | None = None
    shapes: str = ""
    cost: float = 0.0
    waste: float = 0.0
    severity: Severity | None = None  # Otherwise it follows from the waste.


@dataclass(frozen=True)
class Rule:
    explanation: Explanation
    match: Callable[[Node, Context], Match | None] | None
    inspect: Callable[[Any], Iterable[Observation]] | None
    phase: Phase
    optional: bool
    may_round_worse: bool
    kernels: str | None
    backends: tuple[str, ...]
    approximate: bool = False
    planned: bool = False

    @property
    def name(self) -> str:
        return self.explanation.name

    def inspector_for(self, backend: str) -> Callable[[Any], Iterable[Observation]] | None:
        return self.inspect if backend == self.backends[0] else None


def all_rules() -> tuple[Rule, ...]:
    return tuple(map(load_rule, explanations()))


@cache
def load_rule(explanation: Explanation) -> Rule:
    names = vars(import_module(f"deploykit.rules.{explanation.name.replace('-', '_')}"))
    return Rule(
        explanation,
        names.get("match"),
        names.get("inspect"),
        names.get("PHASE", Phase.MAIN),
        names.get("OPTIONAL", False),
        names.get("MAY_ROUND_WORSE", False),
        names.get("KERNELS"),
        names.get("BACKENDS", (DEFAULT_BACKEND,)),
        names.get("APPROXIMATE", False),
        names.get("PLANNED", False),
    )


def rules_for(backend: str) -> list[Rule]:
    """Lists what `check` reports. An optional rule counts only for its first backend."""
    return [
        rule
        for rule in all_rules()
        if rule.inspector_for(backend)
        or (rule.match and backend in rule.backends[: 1 if rule.optional else None])
    ]


def rules_of(recipe: Recipe, backend: str) -> list[Rule]:
    return [
        rule
        for rule in all_rules()
        if recipe.rewrite and (rule.match or rule.planned) and backend in rule.backends
        if rule.name not in recipe.without_rules
        if not rule.optional or rule.name in recipe.with_rules
    ]
