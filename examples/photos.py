"""Real pictures for calibration: crops of the photographs that scikit-image ships."""

from collections.abc import Iterator

import torch
from skimage import data
from torch import Tensor, nn

SIZE = 224
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
NAMES = (
    "astronaut",
    "coffee",
    "camera",
    "hubble_deep_field",
    "coins",
    "immunohistochemistry",
    "chelsea",
    "rocket",
)


def photos() -> Iterator[Tensor]:
    """Each photograph whole, then two of its corners, as an ImageNet model expects them."""
    for name in NAMES:
        pixels = torch.from_numpy(getattr(data, name)()) / 255
        picture = pixels.expand(3, -1, -1) if pixels.ndim == 2 else pixels.permute(2, 0, 1)
        side = min(picture.shape[1:]) * 2 // 3
        for crop in (picture, picture[:, :side, :side], picture[:, -side:, -side:]):
            small = nn.functional.interpolate(crop[None], SIZE, mode="bilinear", antialias=True)
            yield ((small - IMAGENET_MEAN) / IMAGENET_STD).contiguous()
