"""Seeded random networks as training leaves them: pruned, and with parallel branches."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from tests.support.models import Function, randomized

WIDTHS = (8, 16, 24, 32)
ACTIVATIONS = (nn.ReLU, nn.ReLU, nn.ReLU6, nn.SiLU, nn.Sigmoid, nn.Hardswish, nn.Identity)


def unit(inputs, outputs, kernel=3, stride=1, groups=1, dilation=1, activation=nn.ReLU):
    sides = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = tuple(dilation * (side // 2) for side in sides)
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def parallel(*parts, join=sum):
    return Function(lambda x: join([part(x) for part in parts]), *parts)


def prune_filters(module, pick):
    """Masks filters or input channels of most layers, and sometimes the norm that follows."""
    parts = list(module.modules())
    for layer, following in zip(parts, [*parts[1:], None], strict=True):
        if (
            not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear)
            or pick.random() < 0.15
        ):
            continue
        axis = pick.choice((0, 0, 0, 1))
        prune.random_structured(layer, "weight", pick.choice((0.25, 0.5, 0.5, 0.8)), axis)
        if isinstance(following, nn.BatchNorm2d) and axis == 0 and pick.random() < 0.4:
            for name in ("weight", "bias"):
                prune.custom_from_mask(following, name, layer.weight_mask.flatten(1).any(1))
        if pick.random() < 0.5:
            prune.remove(layer, "weight")
    return module


def random_network(seed, *, pruned, branched, any_size=False):
    torch.manual_seed(seed)
    pick = random.Random(seed)
    width = pick.choice(WIDTHS)
    blocks = [unit(3, width)]
    for number in range(pick.randint(2, 4)):
        make = _branches if branched and (number == 0 or pick.random() < 0.6) else _block
        block, width = make(pick, width)
        blocks.append(block)
    heads = [
        nn.Conv2d(width, 4, 3, padding=1),
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4)),
    ]
    if not any_size:
        heads.append(nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 4)))
    body = randomized(nn.Sequential(*blocks))
    return nn.Sequential(prune_filters(body, pick) if pruned else body, pick.choice(heads)).eval()


def _block(pick, width):
    """Returns a block and the width of its result."""
    other, activation = pick.choice(WIDTHS), pick.choice(ACTIVATIONS)

    def layer(inputs, outputs, kernel=3, **more):
        return unit(inputs, outputs, kernel, activation=activation, **more)

    def residual(*layers):
        return nn.Sequential(parallel(nn.Identity(), nn.Sequential(*layers)), nn.ReLU())

    def joined(*parts):
        return parallel(*parts, join=lambda results: torch.cat(results, 1))

    def on_one_half(x):
        kept, changed = x.chunk(2, 1)
        return torch.cat([kept, half(changed)], 1)

    gate = nn.Sequential(
        nn.AdaptiveAvgPool2d(1), layer(width, 8, 1), nn.Conv2d(8, width, 1), nn.Sigmoid()
    )
    inverted = (layer(width, other, 1), layer(other, other, groups=other), layer(other, width, 1))
    padded = nn.Sequential(nn.ZeroPad2d((0, 2, 1, 1)), nn.Conv2d(width, other, 3), nn.PReLU(other))
    enlarge = nn.Upsample(scale_factor=2.0, mode="bilinear")
    half, mask = layer(width // 2, other), (torch.rand(width, 1, 1) < 0.5).float()
    options = (
        (layer(width, other), other),
        (layer(width, other, 1), other),
        (layer(width, other, groups=pick.choice((2, 4))), other),
        (layer(width, 2 * width, groups=width), 2 * width),
        (residual(layer(width, other), layer(other, width)), width),
        (residual(*inverted), width),
        (joined(layer(width, other), layer(width, 8, 1), nn.Identity()), width + other + 8),
        (Function(lambda x: x * gate(x), gate), width),
        (Function(on_one_half, half), width // 2 + other),
        (Function(lambda x: F.channel_shuffle(x, 2)), width),
        (Function(lambda x: x.relu() * mask), width),
        (padded, other),
        (nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(width, other, 3)), other),
        (nn.Sequential(nn.ConvTranspose2d(width, other, 3, padding=1), activation()), other),
        (pick.choice((nn.MaxPool2d, nn.AvgPool2d))(3, 1, 1), width),
        (nn.Sequential(enlarge, layer(width, other, stride=2)), other),
    )
    return pick.choice(options)


def _branches(pick, width):
    outputs, stride = pick.choice((width, width, pick.choice(WIDTHS))), pick.choice((1, 1, 2))
    groups = pick.choice([1, 1, 2, *[width] * (outputs == width)])

    def layer(kernel, inputs=width, outputs=outputs, stride=stride, **more):
        return unit(inputs, outputs, kernel, stride, activation=nn.Identity, **more)

    scale = torch.randn(outputs, 1, 1)
    options = [
        layer(3, groups=groups),
        layer(1, groups=groups),
        layer(1),
        layer((1, 3), groups=groups),
        layer(3, groups=groups, dilation=2),
        nn.Sequential(layer(3, outputs=4), layer(1, inputs=4, stride=1)),
        nn.Sequential(layer(1, outputs=4, stride=1), layer(3, inputs=4)),
        nn.Sequential(nn.Conv2d(width, 4, 1, bias=False), layer(3, inputs=4)),
        nn.Sequential(layer(1, groups=groups), Function(lambda x: 1 - x * scale / 3)),
        nn.Sequential(layer(3, groups=groups), nn.ReLU()),
    ]
    if outputs == width:
        options.append(nn.AvgPool2d(3, stride, 1, count_include_pad=pick.random() < 0.7))
        options += [nn.BatchNorm2d(width), nn.Identity()] * (stride == 1)
    twins = [layer(3, groups=groups), layer(pick.choice((1, 3)), groups=groups)]
    parts = [*twins, *pick.sample(options, pick.randint(0, 4))]
    join = pick.choice((sum, sum, lambda results: results[0] - 0.5 * sum(results[1:])))
    return nn.Sequential(parallel(*parts, join=join), pick.choice(ACTIVATIONS)()), outputs
