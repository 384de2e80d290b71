"""What a user should know about an artifact that has passed its floors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from deploykit.formats.config.target import Target
from deploykit.formats.manifest import FROM_NO_DATA, ON_NO_DATA, Manifest, SlowOp, TaskMetric
from deploykit.formats.number_format import AUTO, NumberFormat
from deploykit.formats.recipe import Recipe
from deploykit.verification.data import Data

_GIVE_DATA = "Give real samples with --calibration or calibration()."
_NAMED_OPS, _NAMED_SHARE = 3, 0.2  # A warning names the costliest op, and those that come near it.
_MOVE_IT = "Write it with ops that XNNPACK has, or run it on a smaller tensor or in the app."
_REMEDY_BY_OPS = {
    ("index", "index_put", "index_add", "gather", "scatter", "scatter_add", "flip"): (
        "Indexing becomes slices if its indices and sizes are constant; otherwise take whole rows "
        "with index_select."
    ),
    ("topk", "sort", "argsort", "argmax", "argmin", "max", "min", "amax", "amin", "mean"): (
        "Reduce or rank fewer values, and along the last axis."
    ),
    ("where", "masked_fill", "eq", "ne", "gt", "ge", "lt", "le"): (
        "Replace comparisons and where with clamp, maximum, or a product with a float mask."
    ),
    ("add", "sub", "mul", "div", "to", "permute", "cat"): (
        "XNNPACK takes this only in float32, with at most six axes."
    ),
    ("conv1d", "conv2d", "linear"): "XNNPACK takes a layer only with constant weights.",
}
_REMEDIES = {op: text for ops, text in _REMEDY_BY_OPS.items() for op in ops}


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
    if empty := next((it for it in manifest.verification.counted if not it.tolerances), None):
        name = manifest.outputs[empty.output].name
        yield ExportWarning(
            f"No row of {name} passed the threshold in any sample that steered the export, so only "
            "the layers before the threshold were verified. Give samples with something to detect.",
            f"no sample gave a row of {name}",
        )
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
    for method in dict.fromkeys(each.method for each in manifest.slow_ops):
        ops = [each for each in manifest.slow_ops if each.method == method]
        yield _mostly_outside(ops, f"{method}'s" if manifest.methods else "the")


def _mostly_outside(ops: Sequence[SlowOp], whose: str) -> ExportWarning:
    named = [each for each in ops[:_NAMED_OPS] if each.share >= _NAMED_SHARE * ops[0].share]
    listed = (
        f"{each.op}{f' at {each.place}' if each.place else ''} ({each.share:.0%})" for each in named
    )
    rest = f" and {len(ops) - len(named)} more" if len(ops) > len(named) else ""
    remedies = dict.fromkeys(_REMEDIES.get(each.op, _MOVE_IT) for each in named)
    return ExportWarning(
        f"An estimated {sum(each.share for each in ops):.0%} of {whose} time is spent outside the "
        f"delegate, in {', '.join(listed)}{rest}. {' '.join(remedies)} "
        "`deploykit check` on the artifact lists every such op."
    )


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
