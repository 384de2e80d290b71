"""facebook/dinov2-small, a vision transformer, from a picture to its tokens and its embedding.

Needs the `examples` extra, and downloads the model on first use.
"""

from collections.abc import Iterator

from photos import photos
from torch import Tensor, nn
from transformers import AutoModel


def build() -> tuple[nn.Module, dict[str, Tensor]]:
    return AutoModel.from_pretrained("facebook/dinov2-small").eval(), next(calibration())


def calibration() -> Iterator[dict[str, Tensor]]:
    return ({"pixel_values": photo} for photo in photos())
