"""The arithmetic of int8 weights, and of inputs that are quantized on each call."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deploykit.graph.linear_maps import LinearMap

ROUNDED = "deploykit_rounded"  # This key of a layer's meta may hold a Rounded.
_SMALLEST_WEIGHT_SCALE = 2.0**-30


@dataclass(frozen=True)
class Rounded:
    """What a layer has in int8, if not its nearest weights and its own bias."""

    weight: Tensor
    bias: Tensor


def weight_scales(layer: LinearMap) -> Tensor:
    """Returns the int8 scale of the weights for each output channel."""
    peaks = layer.weight.flatten(1).abs().amax(1)
    scales = (peaks.max().expand_as(peaks) if has_one_scale(layer) else peaks) / 127
    # The floor keeps a channel of near-zero weights from scaling its bias out of int32.
    return scales.clamp(min=max(_SMALLEST_WEIGHT_SCALE, scales.max().item() * 2.0**-10))


def has_one_scale(layer: LinearMap) -> bool:
    """No kernel for a grouped transposed convolution takes a scale for each channel."""
    return layer.transposed and layer.groups > 1


def dynamic_step(values: Tensor, *, per_row: bool) -> Tensor:
    """Kernels take a range for each row of a Linear's input, and each image of a convolution's."""
    axes = (-1,) if per_row else tuple(range(1, values.dim()))
    return (values.amax(axes, True).clamp(min=0) - values.amin(axes, True).clamp(max=0)) / 255


def rounded_dynamically(values: Tensor, *, per_row: bool) -> Tensor:
    step = dynamic_step(values, per_row=per_row).clamp(min=torch.finfo().tiny)
    return (values / step).round() * step
