"""timm's MobileNetV3-Small, with its ImageNet weights.

Needs timm and the `examples` extra, and downloads the model on first use.
"""

from collections.abc import Iterator

import timm
from photos import photos
from torch import Tensor, nn


def build() -> tuple[nn.Module, Tensor]:
    model = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True)
    return model.eval(), next(photos())


def calibration() -> Iterator[Tensor]:
    return photos()
