"""Rounds weights so that their errors cancel on typical inputs, as GPTQ does.

The columns of a matrix are rounded one after another. The error of each is passed on to the
columns that follow, as far as their inputs can predict its own. Nothing here knows a number format.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Takes the index of a column and its wanted values, [groups, outputs], and rounds them.
Grid = Callable[[int, Tensor], Tensor]

_BLOCK = 64  # Errors are passed on to later blocks by one matrix product.


def round_with_feedback(weight: Tensor, covariance: Tensor, grid: Grid) -> Tensor:
    """`weight` is [groups, outputs, inputs]. `covariance` is [groups, inputs, inputs].

    A group whose covariance is not positive definite is rounded without feedback.
    """
    # The strongest inputs go first, while many columns are left to make up for their errors.
    order = covariance.diagonal(dim1=1, dim2=2).sum(0).argsort(descending=True, stable=True)
    feedback = _feedback(covariance, order)
    exact = weight.transpose(1, 2)[:, order].contiguous()
    wanted, rounded = exact.clone(), torch.empty_like(exact)
    for start in range(0, len(order), _BLOCK):
        stop = min(start + _BLOCK, len(order))
        for place, column in enumerate(order[start:stop].tolist(), start):
            rounded[:, place] = grid(column, wanted[:, place])
            error = exact[:, place, None] - rounded[:, place, None]
            wanted[:, place + 1 : stop].addcmul_(feedback[:, place + 1 : stop, place, None], error)
        errors = exact[:, start:stop] - rounded[:, start:stop]
        wanted[:, stop:] += feedback[:, stop:, start:stop] @ errors
    return rounded[:, order.argsort()].transpose(1, 2).contiguous()


def _feedback(covariance: Tensor, order: Tensor) -> Tensor:
    """Entry (j, k) is the share of the k-th column's error that the j-th column takes on."""
    backwards = order.flip(0)
    reordered = covariance.index_select(1, backwards).index_select(2, backwards)
    lower, failures = torch.linalg.cholesky_ex(reordered)
    if failures.any():
        lower[failures > 0] = torch.eye(len(order))
    factor: Tensor = lower.transpose(1, 2)
    return factor.div_(factor.diagonal(dim1=1, dim2=2).clone()[..., None]).flip(1, 2)
