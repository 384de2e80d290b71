"""Exports a model's plans in order, from the fastest that keeps the floor to fp32."""

from collections.abc import Callable, Iterator
from itertools import count

from deploykit.formats.artifact import Artifact
from deploykit.formats.number_format import NumberFormat
from deploykit.formats.recipe import Recipe
from deploykit.support.errors import VerificationError
from deploykit.support.progress import log, step

# A metric moves most just above the floor, so the first steps are the finest.
_STEP_GROWTH = 1.25
_HIGHEST_FLOOR_DB = 90.0  # Only fp32 gets further.
_FLOATS = {NumberFormat.FP32.value, NumberFormat.FP16.value}

Rung = tuple[Recipe, Artifact]


def distinct_plans(
    start: Recipe, build: Callable[[Recipe], Artifact], step_db: float
) -> list[Rung]:
    """Each program appears once, with the first recipe that gave it."""
    found: dict[str, Rung] = {}
    for recipe, artifact in _climb(start, build, step_db):
        found.setdefault(artifact.manifest.sha256, (recipe, artifact))
    return list(found.values())


def _climb(start: Recipe, build: Callable[[Recipe], Artifact], step_db: float) -> Iterator[Rung]:
    """Each floor lies above what the plan before it reached, so that plan is not made again."""

    def attempt(recipe: Recipe, wording: str) -> Artifact | None:
        try:
            with step(f"Exporting {wording}"):
                return build(recipe)
        except VerificationError as error:
            log.warning("The plan %s is left out. %s", wording, error.message)
            return None

    with step("Exporting the fastest plan"):
        latest = build(start)
    yield start, latest
    floor_db = start.plan_sqnr or 0.0
    for number in count():
        reached_db = max(floor_db, latest.manifest.verification.sqnr_db)
        floor_db = round(reached_db + step_db * _STEP_GROWTH**number, 1)
        if latest.manifest.formats <= _FLOATS or floor_db > _HIGHEST_FLOOR_DB:
            break
        recipe = start.but(plan_sqnr=floor_db)
        if artifact := attempt(recipe, f"for {floor_db:g} dB"):
            yield recipe, (latest := artifact)
    exact = start.but(precision=NumberFormat.FP32.value, plan_sqnr=None)
    is_exact = latest.manifest.verification.sqnr_db > _HIGHEST_FLOOR_DB
    needless = is_exact and latest.manifest.formats <= {NumberFormat.FP32.value}
    if not needless and (artifact := attempt(exact, "in fp32")):
        yield exact, artifact
