"""The choices behind an export: what `tune` saves, and `export --recipe` replays."""

from pathlib import Path
from typing import Literal

from pydantic import PositiveInt, model_validator

from deploykit.artifact import RECIPE
from deploykit.catalog import explain
from deploykit.documents import Record, read_document
from deploykit.options import DEFAULT_MIN_SQNR_DB, Backend, ExportOptions, Precision

STOCK_PRECISIONS: tuple[Precision, ...] = ("int8", "fp32", "int8-dynamic")
TUNED_FOR = ("backend", "min_sqnr", "check_slices", "target", "threads")
Format = Literal["fp16", "int8", "int8-dynamic"]


class Recipe(Record):
    """The rules are named as changes to the defaults, so a recipe profits from later rules."""

    format: Literal[1] = 1
    flow: Literal["deploykit", "stock"] = "deploykit"
    precision: Precision = "auto"
    avoid: tuple[Format, ...] = ()  # What `auto` may not choose.
    rewrite: bool = True
    with_rules: tuple[str, ...] = ()
    without_rules: tuple[str, ...] = ()
    # What it was tuned for. The program is the same for any thread count.
    backend: Backend = "xnnpack"
    min_sqnr: float = DEFAULT_MIN_SQNR_DB
    check_slices: bool = True
    target: str | None = None
    threads: PositiveInt | None = None

    @classmethod
    def of(cls, options: ExportOptions) -> "Recipe":
        if options.recipe is None:
            return cls(precision=options.precision, rewrite=options.rewrite)
        path = Path(options.recipe)
        recipe = read_document(
            path / RECIPE if path.is_dir() else path, cls, "Run `deploykit tune` again."
        )
        return recipe.but(
            with_rules=tuple(explain(name).name for name in recipe.with_rules),
            without_rules=tuple(explain(name).name for name in recipe.without_rules),
        )

    @model_validator(mode="after")
    def _is_possible(self) -> "Recipe":
        if self.flow == "stock" and self.precision not in STOCK_PRECISIONS:
            raise ValueError(f"the stock flow has no precision {self.precision}")
        return self

    def but(self, **changes: object) -> "Recipe":
        return self.model_copy(update=changes)


def as_tuned(options: ExportOptions) -> ExportOptions:
    """With the backend and the floor of their recipe, where they name no other."""
    it = Recipe.of(options)
    tuned = ExportOptions(backend=it.backend, min_sqnr=it.min_sqnr, check_slices=it.check_slices)
    return options.over(tuned)
