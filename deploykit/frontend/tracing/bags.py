"""Lets an embedding bag trace when its input is a matrix of dynamic size."""

from contextlib import AbstractContextManager
from inspect import signature
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F


def bags_by_rows() -> AbstractContextManager[object]:
    """torch finds the number of bags by a division, and so loses that it is the number of rows."""
    stock = F.embedding_bag

    def embedding_bag(*args: Any, **kwargs: Any) -> Any:
        given = signature(stock).bind(*args, **kwargs).arguments
        indices, weights = given["input"], given.get("per_sample_weights")
        if indices.dim() != 2 or isinstance(indices.numel(), int):
            return stock(**given)
        flat = {
            "input": indices.flatten(),
            "offsets": torch.arange(indices.shape[0], dtype=indices.dtype) * indices.shape[1],
            "per_sample_weights": None if weights is None else weights.flatten(),
            "include_last_offset": False,
        }
        return stock(**given | flat)

    return patch.object(F, "embedding_bag", embedding_bag)
