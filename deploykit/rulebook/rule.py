"""What a rule's file defines, and what it is given.

A file of deploykit/rules has a docstring, and `match(node, context)` if it rewrites a pattern or
`inspect(survey)` if it only reports. It may set `PHASE`; `KERNELS`, a pattern for the names in a
profile where its effect shows, if tune is to measure whether it pays; and `OPTIONAL`, if only tune
is to apply it. `BACKENDS` names those that it serves, if not XNNPACK alone; `inspect` gets the
survey of the first.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from importlib import import_module
from typing import Any

from torch.fx import Node

from deploykit.backends.xnnpack.cost import Cpu
from deploykit.backends.xnnpack.modes import Mode
from deploykit.catalog import Explanation, explanations
from deploykit.findings import Severity
from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import FLOAT_ONLY, Origin, elements
from deploykit.recipe import Recipe
from deploykit.target import load_target

# The cost model is good to about this, so a smaller gain is no reason to change a model.
WORTHWHILE = 0.93


class Phase(IntEnum):
    """A later phase starts once the earlier ones find nothing, as it hides their patterns."""

    EARLY = 0
    MAIN = 1
    LATE = 2


@dataclass(frozen=True)
class Context:
    cpu: Cpu
    layer_modes: Collection[Mode]  # What a layer with weights may end up in.
    float_mode: Mode  # What the ops between layers will most likely run in.

    @classmethod
    def of(cls, cpu: Cpu, modes: Collection[Mode], named: Mode | None) -> "Context":
        # Dynamic int8 is left out unless it is named: few kinds of layer have a kernel for it.
        layers = (
            [named] if named else [it for it in (Mode.INT8, Mode.FP16, Mode.FP32) if it in modes]
        )
        return cls(cpu, layers, Mode.FP16 if Mode.FP16 in modes else Mode.FP32)

    @classmethod
    def for_qnnpack(cls, precision: str) -> "Context":
        """Its kernels are plain NEON on any CPU, so layers compare as on a Cortex-A53."""
        mode = Mode.INT8 if precision == "auto" else Mode(precision)
        return cls(Cpu.of(load_target("arm64-baseline")), [mode], Mode.FP32)

    def cost(self, layer: LinearMap, like: Node) -> float:
        """Of a layer that makes as many positions as the layer `like`."""
        current = LinearMap.of(like)
        assert current is not None
        pixels = elements(like) // current.outputs
        modes = [self.float_mode] if like.meta.get(FLOAT_ONLY) else self.layer_modes
        return min(self.cpu.linear_map(layer, pixels, mode) for mode in modes)

    @property
    def quantizes(self) -> bool:
        return Mode.INT8 in self.layer_modes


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
    kernels: str | None
    backends: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.explanation.name

    def inspector_for(self, backend: str) -> Callable[[Any], Iterable[Observation]] | None:
        return self.inspect if backend == self.backends[0] else None


@cache
def all_rules() -> tuple[Rule, ...]:
    modules = [
        (it, vars(import_module(f"deploykit.rules.{it.name.replace('-', '_')}")))
        for it in explanations()
    ]
    return tuple(
        Rule(
            it,
            names.get("match"),
            names.get("inspect"),
            names.get("PHASE", Phase.MAIN),
            names.get("OPTIONAL", False),
            names.get("KERNELS"),
            names.get("BACKENDS", ("xnnpack",)),
        )
        for it, names in modules
    )


def rules_of(recipe: Recipe, backend: str = "xnnpack") -> list[Rule]:
    usable = [
        it
        for it in all_rules()
        if recipe.rewrite
        and it.match
        and backend in it.backends
        and it.name not in recipe.without_rules
    ]
    return [rule for rule in usable if not rule.optional or rule.name in recipe.with_rules]
