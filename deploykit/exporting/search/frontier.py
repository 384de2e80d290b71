"""Exports a model's plans in order, from the fastest that keeps the floor to fp32."""

from collections.abc import Callable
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


def frontier(
    start: Recipe, build: Callable[[Recipe], Artifact], floor_db: float, step_db: float
) -> list[Artifact]:
    """Each search asks for more than the plan before it reached. No program appears twice."""
    with step("Exporting the fastest plan"):
        found = [build(start)]
    exact, need_db = start.but(precision=NumberFormat.FP32.value, plan_sqnr=None), 0.0
    for number in count():
        latest, stored = found[-1].manifest, found[-1].recipe().plan
        if not stored or stored.headroom_db is None or latest.formats <= _FLOATS:
            break
        need_db = max(need_db, stored.headroom_db) + step_db * _STEP_GROWTH**number
        if (plan_sqnr := round(floor_db + need_db, 1)) > _HIGHEST_FLOOR_DB:
            break
        found += _attempt(build, start.but(plan_sqnr=plan_sqnr), f"for {need_db:.1f} dB more")
    last = found[-1].manifest
    if last.formats - {NumberFormat.FP32.value} or last.verification.sqnr_db <= _HIGHEST_FLOOR_DB:
        found += _attempt(build, exact, "in fp32")
    return list({each.manifest.sha256: each for each in found}.values())


def _attempt(build: Callable[[Recipe], Artifact], recipe: Recipe, wording: str) -> list[Artifact]:
    try:
        with step(f"Exporting {wording}"):
            return [build(recipe)]
    except VerificationError as error:
        log.warning("The plan %s is left out. %s", wording, error.message)
        return []
