"""What stops a model from being exported, worded so that one refusal can name all of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from deploykit.support.grouping import group_by

_MOST_PLACES = 3  # Of one obstacle. A refusal should fit on a screen.


@dataclass(frozen=True)
class Obstacle:
    cause: str  # A sentence without its full stop, which the place follows.
    place: str  # As in "at model.py:12". It is empty if unknown.
    remedy: str


def worded(model: str, obstacles: Sequence[Obstacle]) -> tuple[str, str]:
    """Returns the message and the remedy of a refusal. Each cause is said once, with its places."""
    found = []
    for (cause, remedy), same in group_by(obstacles, lambda it: (it.cause, it.remedy)).items():
        places = list(dict.fromkeys(it.place for it in same if it.place))
        more = [f"and at {len(places) - _MOST_PLACES} more"] * (len(places) > _MOST_PLACES)
        found.append(
            (f"{cause} {', '.join([*places[:_MOST_PLACES], *more])}".strip() + ".", remedy)
        )
    if len(found) == 1:
        return found[0]
    items = (f"{at}. {said}\n   {remedy}" for at, (said, remedy) in enumerate(found, start=1))
    return f"{model} cannot be exported, for {len(found)} reasons.", "\n".join(items)
