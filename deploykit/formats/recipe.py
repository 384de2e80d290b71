"""The choices behind an export: what every artifact stores, and `export --recipe` replays."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt, model_validator

from deploykit.formats.catalog import explain
from deploykit.formats.config.options import ExportOptions
from deploykit.formats.number_format import STOCK_FORMATS, NumberFormat
from deploykit.formats.plan import StoredPlan
from deploykit.support.documents import Record, read_document

RECIPE = "recipe.json"
# These say what to search among. The other keys hold the search's limits and its result.
CHOICES = {"flow", "precision", "avoid", "rewrite", "with_rules", "without_rules", "plan_sqnr"}
# deploykit writes all of these, and a recipe from a user's hand leaves some out.
_ALWAYS_WRITTEN = {"format", "backend", "flow", "avoid", "with_rules", "target", "threads"}


class Recipe(ExportOptions.table("recipe", Record)):  # type: ignore[misc]
    """The rules are named as changes to the defaults, so a recipe profits from later rules."""

    migrations: ClassVar = {1: lambda content, _: content}  # Format 2 only added keys.

    format: Literal[2] = 2
    flow: Literal["deploykit", "stock"] = "deploykit"
    avoid: tuple[NumberFormat, ...] = ()  # What `auto` may not choose.
    with_rules: tuple[str, ...] = ()
    without_rules: tuple[str, ...] = ()
    plan_sqnr: float | None = None  # A higher floor to plan for, which the metric needed.
    target: str | None = None
    threads: PositiveInt | None = None  # The program is the same for any thread count.
    plan: StoredPlan | None = None  # Without one, export searches.

    @classmethod
    def of(cls, options: ExportOptions) -> "Recipe":
        if options.recipe is None:
            return cls(precision=options.precision, rewrite=options.rewrite)
        path = Path(options.recipe)
        remedy = "Pass a recipe that deploykit wrote, such as an artifact's recipe.json."
        recipe = read_document(path / RECIPE if path.is_dir() else path, cls, remedy)
        return recipe.but(
            with_rules=tuple(explain(name).name for name in recipe.with_rules),
            without_rules=tuple(explain(name).name for name in recipe.without_rules),
            plan=None if options.replan else recipe.plan,
        )

    @model_validator(mode="after")
    def _is_possible(self) -> "Recipe":
        if self.flow == "stock" and self.precision not in STOCK_FORMATS:
            raise ValueError(f"the stock flow has no precision {self.precision}")
        return self

    @property
    def is_complete(self) -> bool:
        """Whether deploykit wrote the file that it was read from."""
        return bool(self.model_fields_set >= _ALWAYS_WRITTEN)

    def to_json(self) -> str:
        """Leaves out the settings that nobody gave, since a stored one would count as given."""
        written = self.model_fields_set | _ALWAYS_WRITTEN | CHOICES
        return str(self.model_dump_json(indent=2, include=written))

    def but(self, **changes: Any) -> "Recipe":
        return Recipe(**{name: getattr(self, name) for name in self.model_fields_set} | changes)

    def without(self, rules: tuple[str, ...]) -> "Recipe":
        return self.but(without_rules=(*self.without_rules, *rules))

    def made_with(self, options: ExportOptions, target: str) -> "Recipe":
        """Adds the backend, the floors and the other settings that were given."""
        names = (Recipe.model_fields.keys() & options.given.keys()) - CHOICES
        return self.but(**{name: getattr(options, name) for name in names}, target=target)


def as_tuned(options: ExportOptions) -> ExportOptions:
    """Adds the backend and the floors of the options' recipe, where they give no others."""
    return options.over(ExportOptions.stored(Recipe.of(options))) if options.recipe else options
