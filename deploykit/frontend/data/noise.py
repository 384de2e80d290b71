"""Makes inputs that stand in for real ones, where there is only the example."""

import torch
from torch import Tensor

from deploykit.frontend.structure import Tensors

MASK_MAGNITUDE = 1e30  # An input's value of this size stands for infinity in a mask.


def noise_like(example: Tensors, gain: float = 1.0) -> list[Tensors]:
    """Returns two calls, with normal and with uniform noise `gain` times as large as the example.

    An example of zeros or ones hides most errors. Integers and masks stay as they are.
    """
    generator = torch.Generator().manual_seed(1234)  # Examples are often drawn with the seed 0.

    def like(tensor: Tensor, draw: str) -> Tensor:
        values = tensor.double() if tensor.is_floating_point() and tensor.numel() else None
        if values is None or not values.abs().max() < MASK_MAGNITUDE:
            return tensor
        size = values.square().mean().sqrt().item() or 1.0
        noise: Tensor = getattr(torch, draw)(tensor.shape, generator=generator) * size * gain
        return noise.to(tensor.dtype)

    return [tuple(like(tensor, draw) for tensor in example) for draw in ("randn", "rand")]
