"""Lets an embedding bag trace that has a `max_norm`, or whose input is a dynamic matrix."""

from contextlib import AbstractContextManager
from inspect import signature
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F


def traceable_bags() -> AbstractContextManager[object]:
    stock = F.embedding_bag

    def embedding_bag(*args: Any, **kwargs: Any) -> Any:
        given = signature(stock).bind(*args, **kwargs).arguments
        if (limit := given.pop("max_norm", None)) is not None:
            # Eager mode shortens the rows in place as it meets them, so all can be shortened now.
            norms = given["weight"].norm(given.get("norm_type", 2), dim=1, keepdim=True)
            given["weight"] = given["weight"] * (limit / norms).clamp(max=1)
        indices, weights = given["input"], given.get("per_sample_weights")
        if indices.dim() != 2 or isinstance(indices.numel(), int):
            return stock(**given)
        # torch finds the number of bags by a division, and loses that it is the number of rows.
        flat = {
            "input": indices.flatten(),
            "offsets": torch.arange(indices.shape[0], dtype=indices.dtype) * indices.shape[1],
            "per_sample_weights": None if weights is None else weights.flatten(),
            "include_last_offset": False,
        }
        return stock(**given | flat)

    return patch.object(F, "embedding_bag", embedding_bag)
