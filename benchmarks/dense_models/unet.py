"""A U-Net with 32 to 128 channels and transposed convolutions, with random weights."""

import torch
from torch import Tensor, nn


def block(inputs: int, outputs: int) -> nn.Module:
    convolutions = [nn.Conv2d(each, outputs, 3, padding=1) for each in (inputs, outputs)]
    for convolution in convolutions:
        nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolutions[0], nn.ReLU(), convolutions[1], nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([block(3, 32), block(32, 64)])
        self.middle = block(64, 128)
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * it, it, 2, stride=2) for it in (64, 32))
        self.up = nn.ModuleList(block(2 * it, it) for it in (64, 32))
        self.head = nn.Conv2d(32, 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat([widen(x), skips.pop()], 1))
        return self.head(x)


def build() -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    return UNet().eval(), torch.randn(1, 3, 64, 64)
