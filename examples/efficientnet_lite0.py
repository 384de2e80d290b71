"""timm's EfficientNet-Lite0, with its ImageNet weights.

Needs timm and the `examples` extra, and downloads the model on first use.
"""

from collections.abc import Iterator

import timm
from photos import photos
from torch import Tensor, nn


def build() -> tuple[nn.Module, Tensor]:
    model = timm.create_model("efficientnet_lite0.ra_in1k", pretrained=True)
    return model.eval(), next(photos())


def calibration() -> Iterator[Tensor]:
    return photos()
