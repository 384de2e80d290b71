"""Decides which stored plan an export replays, and keeps a folder of them up to date."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from deploykit.formats.artifact import Artifact
from deploykit.formats.config.options import ExportOptions
from deploykit.formats.plan import PlanMismatchError
from deploykit.formats.recipe import Recipe
from deploykit.support.errors import BadInputError
from deploykit.support.files import combined_digest, write_atomically
from deploykit.support.outputs import writing_to
from deploykit.support.progress import log
from deploykit.support.versions import own_version

if TYPE_CHECKING:
    from deploykit.exporting.exporter import Exporter

Result = TypeVar("Result")


def by_recipe(exporter: "Exporter", recipe: Recipe, build: Callable[[Recipe], Result]) -> Result:
    """Calls `build` with the recipe, which gets the plan from --recipes if that has one for it.

    A plan that is the user's explicit choice is replayed or refused. Any other gives way to a
    search once it no longer fits: one from the folder, for another target, or of another release.
    """
    if recipe.target not in (None, exporter.target.name):
        recipe = recipe.but(plan=None)
    is_binding = recipe.plan and recipe.plan.deploykit_version == own_version()
    if (path := _kept_path(exporter)) and path.exists():
        kept = Recipe.of(ExportOptions(recipe=path, replan=exporter.given.replan))
        if not kept.is_complete:
            raise BadInputError(f"{path} is your own file.", "Move it, or name it with --recipe.")
        wanted = recipe.made_with(exporter.given, exporter.target.name)
        has_same_settings = kept.but(plan=None).model_dump() == wanted.model_dump()
        if has_same_settings and kept.plan and kept.plan.made_for == exporter.made_for:
            recipe = recipe.but(plan=kept.plan)
    try:
        return build(recipe)
    except PlanMismatchError as error:
        if is_binding:
            raise
        log.warning("The stored plan no longer fits, as %s. Planning again.", error.cause)
        return build(recipe.but(plan=None))


def export_by_recipe(exporter: "Exporter", recipe: Recipe, folder: Path) -> Artifact:
    """Also writes the recipe into the folder of --recipes, if that lacks its plan."""

    def export(chosen: Recipe) -> Artifact:
        artifact = exporter.export(chosen, folder)
        if (path := _kept_path(exporter)) and not chosen.plan:
            stored = exporter.candidate(chosen, keeps_metric=True).recipe()
            with writing_to(path.parent):
                text = stored.made_with(exporter.given, exporter.target.name).to_json()
                write_atomically(path, text)
            log.info("Wrote the plan to %s. Commit it, so that every computer replays it.", path)
        return artifact

    return by_recipe(exporter, recipe, export)


def _kept_path(exporter: "Exporter") -> Path | None:
    """The name tells apart everything that one project can export from one model file."""
    options = exporter.given
    if options.recipe or not options.recipes:
        return None
    parts = [exporter.methods.name, exporter.target.name, options.backend]
    if options.model_args:
        parts.append(combined_digest({"arguments": repr(sorted(options.model_args.items()))})[:8])
    return Path(options.recipes) / (re.sub(r"[^\w.-]", "_", "-".join(parts)) + ".json")
