"""How the pixels of a photograph become the values that a model was trained on."""

import math
from dataclasses import dataclass

from deploykit.support.errors import BadInputError


@dataclass(frozen=True)
class Normalization:
    """Pixels from 0 to 1 become (pixel - mean) / std. Each has one value, or one for a channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


RAW_PIXELS = "0..255"
NAMED = {
    "imagenet": Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "clip": Normalization(
        (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    ),
    "0..1": Normalization((0.0,), (1.0,)),
    "-1..1": Normalization((0.5,), (0.5,)),
    RAW_PIXELS: Normalization((0.0,), (1 / 255,)),
}
CHOICES = f"{', '.join(NAMED)}, or MEAN/STD such as 0.5,0.4,0.4/0.2,0.2,0.2"


def parse_normalization(text: str) -> Normalization:
    if text in NAMED:
        return NAMED[text]
    problem = f"--image-normalize cannot be {text}."
    try:
        mean, std = (tuple(map(float, part.split(","))) for part in text.split("/"))
    except ValueError:
        raise BadInputError(problem, f"Use {CHOICES}.") from None
    if not {len(mean), len(std)} <= {1, 3}:
        raise BadInputError(problem, "Give one value or three, for the mean and for the std.")
    if not (all(0 <= value <= 1 for value in mean) and all(0 < value < math.inf for value in std)):
        raise BadInputError(
            problem,
            "The mean and the std are for pixels from 0 to 1, and the std is above 0. "
            "If yours are for pixels up to 255, divide them by 255.",
        )
    return Normalization(mean, std)
