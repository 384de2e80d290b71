"""Decompositions of element-wise functions and of products."""

import math
from collections.abc import Callable, Sequence
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor


def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    per_channel = [-1 if axis == 1 else 1 for axis in range(x.dim())]
    return x.relu() + x.clamp(max=0) * slopes.reshape(per_channel)


def rrelu(
    x: Tensor, noise: Tensor, lower: float, upper: float, training: bool, _: Any
) -> tuple[Tensor, Tensor]:
    if training:
        raise NotImplementedError
    return torch.nn.functional.leaky_relu(x, (lower + upper) / 2), noise


def round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    """Only a positive power of ten is exact in binary, and so keeps ties as they are."""
    power = 10.0 ** abs(decimals)
    return (x * power).round() / power if decimals >= 0 else (x / power).round() * power


def ignoring_nan(choose: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    return choose(torch.where(x.isnan(), y, x), torch.where(y.isnan(), x, y))


def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0)  # The reciprocal shows the sign of a zero.


def copysign(x: Tensor, sign: Tensor) -> Tensor:
    magnitude = x.abs() if x.is_floating_point() else x.abs().to(torch.result_type(sign, 1.0))
    return torch.where(signbit(sign), -magnitude, magnitude)


def angle(x: Tensor) -> Tensor:
    return (x < 0).to(torch.result_type(x, 1.0)) * math.pi


def erfc(x: Tensor) -> Tensor:
    """In float32 the difference would lose the small values that erfc is used for."""
    return (1 - x.double().erf()).to(torch.result_type(x, 1.0))


def addbmm(x: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    total = torch.bmm(left, right).sum(0) * alpha
    return total + x * beta if beta else total


def trilinear(first: Tensor, second: Tensor, third: Tensor, *axes: Sequence[int]) -> Tensor:
    """This is nn.Bilinear. `axes` are those that each operand lacks, and then those to sum."""
    letters = ascii_lowercase[: first.dim() + len(axes[0])]
    *operands, result = (
        "".join(letter for axis, letter in enumerate(letters) if axis not in absent)
        for absent in axes[:4]
    )
    return torch.einsum(f"{','.join(operands)}->{result}", first, second, third)
