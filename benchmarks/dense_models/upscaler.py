"""An EDSR-style upscaler with 64 channels, on a picture with odd sides, with random weights."""

import torch
from torch import Tensor, nn

WIDTH = 64


def convolution(inputs: int = WIDTH, outputs: int = WIDTH) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class Upscaler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head, self.tail = convolution(inputs=3), convolution(outputs=12)
        self.blocks = nn.ModuleList(
            nn.Sequential(convolution(), nn.ReLU(), convolution()) for _ in range(4)
        )

    def forward(self, picture: Tensor) -> Tensor:
        x = self.head(picture)
        for block in self.blocks:
            x = x + block(x)
        return nn.functional.pixel_shuffle(self.tail(x), 2)


def build() -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    return Upscaler().eval(), torch.randn(1, 3, 47, 45)
