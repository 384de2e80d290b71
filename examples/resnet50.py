"""microsoft/resnet-50, as Hugging Face returns it: keyword inputs and a structured output.

Needs the `examples` extra, and downloads the model on first use.
"""

from collections.abc import Iterator

from photos import photos
from torch import Tensor, nn
from transformers import AutoModelForImageClassification


def build() -> tuple[nn.Module, dict[str, Tensor]]:
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model.eval(), next(calibration())


def calibration() -> Iterator[dict[str, Tensor]]:
    return ({"pixel_values": photo} for photo in photos())
