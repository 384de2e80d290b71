"""A detector that thresholds its scores, and suppresses overlapping boxes class by class."""

import torch
from torch import nn

from tests.support.detectors import nms


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 32, 3, 4, 1), nn.ReLU(), nn.Conv2d(32, 7, 3, 1, 1))
        steps = torch.arange(16.0) * 40 + 20
        self.register_buffer("centres", torch.cartesian_prod(steps, steps))

    def forward(self, image):
        raw = self.body(image)[0].flatten(1).t()
        reach, scores = 40 + raw[:, :4].sigmoid() * 80, (raw[:, 4:] * 12 - 3).sigmoid()
        rows = torch.cat([self.centres - reach[:, :2], self.centres + reach[:, 2:], scores], 1)
        rows = rows[rows[:, 4:].amax(1) > 0.5]
        boxes, (scores, labels) = rows[:, :4], rows[:, 4:].max(1)
        keep = nms(boxes + labels[:, None] * 1000, scores, 0.45)
        return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}


def _sample():
    return (torch.randn(1, 3, 64, 64),)


def build():
    torch.manual_seed(0)
    return Net().eval(), _sample()


def calibration():
    torch.manual_seed(1)
    return [_sample() for _ in range(16)]


def unseen_inputs():
    torch.manual_seed(2)
    return [*(_sample() for _ in range(8)), (torch.zeros(1, 3, 64, 64),)]
