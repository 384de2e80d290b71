"""What a user should know about an artifact that has passed its floors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from deploykit.formats.config.target import Target
from deploykit.formats.manifest import FROM_NO_DATA, ON_NO_DATA, Manifest, TaskMetric
from deploykit.formats.number_format import AUTO, NumberFormat
from deploykit.formats.recipe import Recipe
from deploykit.verification.data import Data

_GIVE_DATA = "Give real samples with --calibration or calibration()."


@dataclass(frozen=True)
class ExportWarning:
    text: str
    unjudged: str | None = None  # What it leaves open, as a clause for the verdict of a run.


def export_warnings(
    manifest: Manifest, recipe: Recipe, target: Target, samples: Data
) -> Iterator[ExportWarning]:
    yield from map(ExportWarning, samples.range_warnings())
    if not samples.held_out:
        yield _without_data(manifest, is_provided=samples.provided)
    if "for the example input" in (manifest.cheaper_plan_problem or ""):
        yield ExportWarning(
            "A faster plan failed on the example input. If that is only a placeholder, have "
            "build() return a real sample."
        )
    if manifest.precision != recipe.precision and not manifest.warnings:
        yield ExportWarning(
            f"The artifact is {manifest.precision}: no layer both has a kernel in "
            f"{recipe.precision} and stays within the floors in it."
        )
    if recipe.target not in (None, target.name):
        yield ExportWarning(f"The recipe was made for {recipe.target}, not for {target.name}.")


def _without_data(manifest: Manifest, *, is_provided: bool) -> ExportWarning:
    if manifest.verification.timing_only:
        return ExportWarning(
            "Verified on only the example input, from which the int8 ranges come too. This "
            f"artifact is for timing only, and handoff refuses it. {_GIVE_DATA}",
            FROM_NO_DATA,
        )
    source = "one calibration sample and the example" if is_provided else "the example input"
    is_auto = manifest.precision == AUTO
    slower = " Without data, auto avoids the fastest formats." if is_auto else ""
    return ExportWarning(
        f"Verified on only {source}, and on no unseen real one.{slower} {_GIVE_DATA}",
        ON_NO_DATA if manifest.formats - {NumberFormat.FP32} else None,
    )


def metric_warnings(metrics: Mapping[str, TaskMetric]) -> Iterator[ExportWarning]:
    """These are for an export whose metrics had no floor."""
    for name, metric in metrics.items():
        if metric.drop > metric.usual_allowance:
            change = f"{name} goes from {metric.eager:.4g} to {metric.exported:.4g}"
            yield ExportWarning(
                f"In the export, {change}. Set a floor with --max-drop. "
                "`deploykit accuracy` shows which layers lose it.",
                f"{change}, which no --max-drop allowed",
            )
