"""The changes to a recipe that are worth measuring, given where its time goes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from deploykit.artifact import Manifest
from deploykit.recipe import Format, Recipe
from deploykit.rulebook.rule import all_rules

_LEAST_SHARE = 0.01
_FORMAT_KERNELS: dict[Format, str] = {
    "fp16": "F16",
    "int8": r"QS8|QC8\)",
    "int8-dynamic": "QD8|QDU8|QP8",
}


@dataclass(frozen=True)
class Change:
    description: str
    recipe: Recipe
    added_rule: str | None = None


def promising_changes(
    recipe: Recipe, manifest: Manifest, profile: Mapping[str, float] | None
) -> list[Change]:
    """Those that touch the most time come first."""
    if profile is None or manifest.backend != "xnnpack":  # The patterns name XNNPACK's kernels.
        return [change for _, change in _changes(recipe, manifest)]

    def share(kernels: str) -> float:
        if not kernels:  # A change to everything at once is the least likely to win.
            return _LEAST_SHARE
        return sum(part for name, part in profile.items() if re.search(kernels, name))

    weighed = sorted(_changes(recipe, manifest), key=lambda it: -share(it[0]))
    return [change for kernels, change in weighed if share(kernels) >= _LEAST_SHARE]


def _changes(recipe: Recipe, manifest: Manifest) -> Iterator[tuple[str, Change]]:
    if recipe.precision == "auto" and manifest.backend == "qnnpack":
        for precision in ("int8-dynamic", "fp32"):
            yield "", Change(f"in {precision}", recipe.but(precision=precision))
    elif recipe.precision == "auto":
        for name, kernels in _FORMAT_KERNELS.items():
            yield kernels, Change(f"without {name}", recipe.but(avoid=(*recipe.avoid, name)))
        yield "", Change("in fp32", recipe.but(precision="fp32"))
        yield "F32", Change("in int8", recipe.but(precision="int8"))
    applied = {rewrite.rule for rewrite in manifest.rewrites}
    for rule in all_rules():
        if rule.kernels is None or not recipe.rewrite or manifest.backend not in rule.backends:
            continue
        if rule.optional and rule.name not in recipe.with_rules:
            yield (
                rule.kernels,
                Change(
                    f"with {rule.name}",
                    recipe.but(with_rules=(*recipe.with_rules, rule.name)),
                    rule.name,
                ),
            )
        elif not rule.optional and rule.name in applied:
            without = recipe.but(without_rules=(*recipe.without_rules, rule.name))
            yield rule.kernels, Change(f"without {rule.name}", without)
