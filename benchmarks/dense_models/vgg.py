"""A VGG-style classifier for small pictures: seven dense 3x3 convolutions, with random weights."""

import torch
from torch import Tensor, nn


def build() -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    layers, inputs = list[nn.Module](), 3
    for widths in ((64, 64), (128, 128), (192, 192, 192)):
        for width in widths:
            layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()]
            nn.init.kaiming_normal_(layers[-2].weight)
            inputs = width
        layers.append(nn.MaxPool2d(2))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 100))
    return nn.Sequential(*layers, *head).eval(), torch.randn(1, 3, 64, 64)
