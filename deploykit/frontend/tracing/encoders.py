"""Lets nn.TransformerEncoder trace to what it computes in eager inference.

Given a padding mask, the eager encoder packs its input into a nested tensor, and returns zeros at
the padded positions. Tracing skips that fast path, and would leave other values there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules import transformer


@contextmanager
def encoders_as_in_eager() -> Iterator[None]:
    stock = nn.TransformerEncoder.forward

    def forward(
        self: Any,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        if src_key_padding_mask is None or mask is not None or not _may_nest(self, src):
            return stock(self, src, mask, src_key_padding_mask, is_causal)
        return _with_zeroed_padding(self, src, src_key_padding_mask)

    with (
        patch.object(nn.TransformerEncoder, "forward", forward),
        # This reads a mask's values to see whether it is causal, which only chooses a kernel.
        patch.object(transformer, "_detect_is_causal_mask", _stated_causality),
    ):
        yield


def _stated_causality(mask: Tensor | None, is_causal: bool | None = None, size: Any = None) -> bool:
    return is_causal is True


def _may_nest(encoder: Any, src: Tensor) -> bool:
    """The conditions of the fast path that do not depend on the mask's values."""
    is_inference = not (encoder.layers[0].training or torch.is_grad_enabled())
    is_enabled = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
    is_wanted = getattr(encoder, "use_nested_tensor", False)
    return is_wanted and is_inference and is_enabled and src.dim() == 3


def _with_zeroed_padding(encoder: Any, src: Tensor, mask: Tensor) -> Tensor:
    """Eager takes the fast path only if the padding comes last in every row of the batch."""
    padded = mask if mask.dtype == torch.bool else mask != 0
    lengths = padded.logical_not().sum(1, keepdim=True)
    zeroed = torch.arange(src.shape[1]) >= lengths
    if getattr(encoder, "mask_check", True):
        zeroed = zeroed & (zeroed != padded).any().logical_not()
    else:
        padded = zeroed  # Unchecked, it keeps the beginning of each row, wherever the padding is.
    # A row of only padding attends to all of it, since zero times its NaN would not be zero.
    ignored = padded & (lengths > 0)
    scores = torch.zeros_like(ignored, dtype=src.dtype).masked_fill(ignored, -torch.inf)
    for layer in encoder.layers:
        src = layer(src, src_mask=None, is_causal=False, src_key_padding_mask=scores)
    src = src * zeroed.logical_not().unsqueeze(-1).to(src.dtype)
    return src if encoder.norm is None else encoder.norm(src)
