"""Mobile architectures of timm and torchvision with random weights, as one model file.

`--model-arg name=timm/ghostnet_050` chooses one. Any name that either library knows works.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

USUAL_SIZE = 96
TIMM = (
    "edgenext_xx_small", "convnextv2_atto", "mobilevit_xxs", "fastvit_t8", "ghostnet_050",
    "mobilevitv2_050", "efficientvit_b0", "swiftformer_xs", "efficientformerv2_s0",
    "xcit_nano_12_p16_224", "pvt_v2_b0", "shvit_s1", "levit_128s", "poolformerv2_s12",
    "ghostnetv2_100", "inception_next_atto", "fasternet_t0", "starnet_s050", "rexnet_100",
    "mixnet_s", "repvit_m0_9", "mobilenetv4_conv_small_050", "tf_efficientnetv2_b0", "lcnet_050",
    "ese_vovnet19b_dw",
)  # fmt: skip
TORCHVISION = (
    "lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large", "shufflenet_v2_x0_5",
    "squeezenet1_1", "mnasnet0_5", "mobilenet_v3_small", "regnet_y_400mf",
)  # fmt: skip
NAMES = (*(f"timm/{it}" for it in TIMM), *(f"torchvision/{it}" for it in TORCHVISION))
# These have tables of positions, which are made for one size of image.
_TOLD_THE_SIZE = ("efficientformerv2", "levit")
_CLOSED_GAIN, _OPEN_GAIN = 1e-3, 0.2
_size = USUAL_SIZE


class Scores(nn.Module):
    """Returns the main output of one of torchvision's segmentation models."""

    def __init__(self, segmenter: Callable[[Tensor], dict[str, Tensor]]) -> None:
        super().__init__()
        self.segmenter = segmenter

    def forward(self, image: Tensor) -> Tensor:
        return self.segmenter(image)["out"]


def build(name: str, size: int = USUAL_SIZE) -> tuple[nn.Module, Tensor]:
    global _size
    _size = size
    torch.manual_seed(0)
    library, _, architecture = name.partition("/")
    model = {"timm": _from_timm, "torchvision": _from_torchvision}[library](architecture)
    images = calibration()
    _condition(model, torch.cat(images))
    return model.eval(), images[0]


def calibration() -> list[Tensor]:
    generator = torch.Generator().manual_seed(1)
    return list(torch.randn(6, 1, 3, _size, _size, generator=generator))


def _from_timm(name: str) -> nn.Module:
    import timm

    options: dict[str, Any] = {"img_size": _size} if name.startswith(_TOLD_THE_SIZE) else {}
    return timm.create_model(name, **options)


def _from_torchvision(name: str) -> nn.Module:
    from torchvision import models

    if name in models.list_models(models.segmentation):
        return Scores(models.get_model(name, weights_backbone=None))
    return models.get_model(name)


@torch.no_grad()
def _condition(model: nn.Module, images: Tensor) -> None:
    """Makes every block count, and keeps rounding errors from growing in each of them."""
    for path, gain in model.named_parameters():
        if "bias" not in path and gain.abs().max() < _CLOSED_GAIN:
            gain.copy_(_OPEN_GAIN * (torch.randn_like(gain) if gain.squeeze().dim() > 1 else 1))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0  # One batch then sets the statistics.
            layer.bias.fill_(1.0)  # Most values then pass a ReLU, so errors grow slowly.
    model.train()(images)
