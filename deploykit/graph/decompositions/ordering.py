"""Decompositions that depend on the order of values along an axis: sorting, ranks and scans."""

from collections.abc import Callable

import torch
from torch import Tensor

Indexed = tuple[Tensor, Tensor]  # Values, and where each was along the axis.
Combine = Callable[[Tensor, Tensor], Tensor]


def sort(x: Tensor, dim: int, descending: bool = False, *, stable: bool = True) -> Indexed:
    """topk leaves equal values in any order, so a second one sorts their indices.

    That is left out only for floats that need not be stable, as they seldom tie.
    """
    if x.dim() == 0:
        return x, torch.zeros_like(x, dtype=torch.long)
    length, keys = x.shape[dim], x.int() if x.dtype is torch.bool else x
    values, indices = keys.topk(length, dim, largest=descending)
    if not stable and x.is_floating_point():
        return values, indices
    offsets = _run_numbers(values, dim) * length
    return values.to(x.dtype), (indices + offsets).topk(length, dim, largest=False)[0] - offsets


def _run_numbers(values: Tensor, dim: int) -> Tensor:
    """Numbers the runs of equal values from zero. NaNs count as equal, as they do in sorting."""
    previous = _shifted(values, dim, 1)
    return ((values != previous) & ~(values.isnan() & previous.isnan())).long().cumsum(dim)


def kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> Indexed:
    return _at_rank(x, dim, keepdim, lambda values: torch.full_like(_count(values, dim), k - 1))


def median(x: Tensor, dim: int, keepdim: bool) -> Indexed:
    """The median of values with a NaN is their first NaN, which sorts after all the numbers."""

    def rank(values: Tensor) -> Tensor:
        count = _count(values, dim)
        return torch.where(count < x.shape[dim], count, (count - 1) // 2)

    return _at_rank(x, dim, keepdim, rank)


def nanmedian(x: Tensor, dim: int, keepdim: bool) -> Indexed:
    return _at_rank(x, dim, keepdim, lambda values: (_count(values, dim) - 1).clamp(min=0) // 2)


def mode(x: Tensor, dim: int, keepdim: bool) -> Indexed:
    def rank(values: Tensor) -> Tensor:
        runs = _run_numbers(values, dim)
        lengths = torch.zeros_like(runs).scatter_add(dim, runs, torch.ones_like(runs))
        return lengths.cumsum(dim).gather(dim, lengths.argmax(dim, keepdim=True)) - 1

    return _at_rank(x, dim, keepdim, rank)


def _count(values: Tensor, dim: int) -> Tensor:
    """Counts the values that are not NaN."""
    return (values == values).long().sum(dim, keepdim=True)


def _at_rank(x: Tensor, dim: int, keepdim: bool, rank: Callable[[Tensor], Tensor]) -> Indexed:
    """Picks from each sorted row at the place that `rank` finds in it."""
    if x.dim() == 0:
        return sort(x, dim)
    values, indices = sort(x, dim)
    place = rank(values)
    values, indices = values.gather(dim, place), indices.gather(dim, place)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def searchsorted(
    edges: Tensor, x: Tensor, as_int32: bool, right: bool, side: str | None = None, *_: Tensor
) -> Tensor:
    """Counts the edges that lie before each value, so their order does not matter."""
    edges, column = edges if edges.dim() == 1 else edges.unsqueeze(-2), x.unsqueeze(-1)
    lies_after = edges > column if right or side == "right" else edges >= column
    return (~lies_after).long().sum(-1).to(torch.int32 if as_int32 else torch.long)


def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return scan(torch.mul, x.to(dtype or (x.dtype if x.is_floating_point() else torch.long)), dim)


def running_extreme(combine: Combine, x: Tensor, dim: int) -> Indexed:
    if x.dim() == 0:
        return sort(x, dim)
    values = scan(combine, x, dim)
    records = torch.where((x == values) | x.isnan(), _positions(x, dim), 0)
    return values, scan(torch.maximum, records, dim)


def scan(combine: Combine, x: Tensor, dim: int) -> Tensor:
    """Combines each value with all before it. Each step doubles the reach (Hillis and Steele)."""
    for reach in doublings(x.shape[dim] if x.dim() else 1):
        x = torch.where(_positions(x, dim) >= reach, combine(_shifted(x, dim, reach), x), x)
    return x


def doublings(length: int) -> list[int]:
    """The powers of two that are smaller than the largest value that a size may take."""
    return [2**power for power in range((largest(length) - 1).bit_length())]


def largest(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    return int(size.node.shape_env.bound_sympy(size.node.expr).upper)


def _positions(x: Tensor, dim: int) -> Tensor:
    along_dim = [-1 if axis == dim % x.dim() else 1 for axis in range(x.dim())]
    return torch.arange(x.shape[dim]).reshape(along_dim)


def _shifted(x: Tensor, dim: int, steps: int) -> Tensor:
    """Moves the values towards the end, and repeats the first one in the gap."""
    return x.index_select(dim, (torch.arange(x.shape[dim]) - steps).clamp(min=0))
