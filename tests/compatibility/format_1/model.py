"""The model behind these files."""

import torch
from torch import nn


def build():
    layer, norm = nn.Linear(4, 3), nn.LayerNorm(3)
    layer.weight.data = torch.arange(12.0).reshape(3, 4).sin()
    layer.bias.data = torch.arange(3.0)
    return nn.Sequential(layer, norm).eval(), (torch.arange(8.0).reshape(2, 4),)


def evaluate(run):
    return run(torch.ones(2, 4))[0, 0]
