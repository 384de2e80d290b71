"""Decompositions that reduce groups of rows: embedding bags and scatters.

A bag starts with a plain lookup, so that its table is quantized like any other.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from deploykit.graph.decompositions.ordering import doublings, largest
from deploykit.graph.nodes import arguments, aten, constant, elements, is_static

OPS = (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
_SUM, _MEAN, _MAX = range(3)
# A product with a mask of bags runs in XNNPACK, but its work grows with the number of bags. From
# about this many on, the portable scatter does less.
_MOST_BAGS_IN_A_PRODUCT = 64


def has_equal_lengths(bag: Node) -> bool:
    """Whether the offsets are evenly spaced, as those are that torch makes for a 2-D input."""
    given = arguments(bag)
    indices, offsets = given["indices"], given["offsets"]
    if given["include_last_offset"] or (known := constant(offsets)) is None:
        return False
    length, rest = divmod(elements(indices), max(len(known), 1))
    is_whole = is_static(indices) and length > 0 and not rest
    return is_whole and known.tolist() == list(range(0, elements(indices), length))


def bags_of_equal_length(
    table: Tensor, indices: Tensor, offsets: Tensor, *settings: Any
) -> tuple[Tensor]:
    _, mode, _, weights, _, padding = settings
    indices = indices.reshape(offsets.shape[0], -1)
    rows = _rows(table, indices, mode, weights, padding)
    if padding < 0:
        return ((torch.sum, torch.mean, torch.amax)[mode](rows, 1),)
    counts = (indices != padding).to(rows.dtype).sum(1, keepdim=True)
    return (_finished(rows.amax(1) if mode == _MAX else rows.sum(1), counts, mode),)


def embedding_bag(table: Tensor, indices: Tensor, offsets: Tensor, *settings: Any) -> tuple[Tensor]:
    _, mode, _, weights, has_last_offset, padding = settings
    rows, length = _rows(table, indices, mode, weights, padding), indices.shape[0]
    numbers, offsets = torch.arange(offsets.shape[0] - has_last_offset), offsets.long()
    starts = offsets.index_select(0, numbers)
    following = torch.cat([offsets, torch.full((1,), length)]).index_select(0, numbers + 1)
    # A last offset may leave indices over. Eager mode then counts them as the last bag's, and
    # leaves them out only of a sum that has no padding index.
    ends = torch.where(numbers < numbers.shape[0] - 1, following, length)
    if padding < 0:
        counts = (ends - starts).unsqueeze(1).to(rows.dtype)
    else:
        counts = _sums((indices != padding).unsqueeze(1).to(rows.dtype), starts, ends)
    if mode == _MAX:
        return (_finished(_maxima(rows, starts, ends), counts, mode),)
    return (_finished(_sums(rows, starts, following if padding < 0 else ends), counts, mode),)


def _rows(
    table: Tensor, indices: Tensor, mode: int, weights: Tensor | None, padding: int
) -> Tensor:
    """Looks the rows up, and makes those of the padding index neutral."""
    rows = F.embedding(indices.long(), table)
    if weights is not None:
        rows = rows * weights.reshape(*indices.shape, 1)
    if padding < 0:
        return rows
    kept = (indices != padding).unsqueeze(-1).to(rows.dtype)
    return rows * kept + (1 - kept) * torch.finfo(rows.dtype).min if mode == _MAX else rows * kept


def _finished(reduced: Tensor, counts: Tensor, mode: int) -> Tensor:
    """An empty bag gives zeros."""
    if mode == _MEAN:
        return reduced / counts.clamp(min=1)
    return reduced * counts.clamp(max=1) if mode == _MAX else reduced


def _sums(rows: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    count, places = starts.shape[0], torch.arange(rows.shape[0])
    if largest(count) <= _MOST_BAGS_IN_A_PRODUCT:
        inside = (places >= starts.unsqueeze(1)) & (places < ends.unsqueeze(1))
        return inside.to(rows.dtype) @ rows
    bags = _bag_numbers(ends, rows.shape[0]).unsqueeze(1).expand(rows.shape)
    sums = rows.new_zeros(count + 1, rows.shape[1]).scatter_add(0, bags, rows)
    return sums.index_select(0, torch.arange(count))


def _maxima(rows: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """A running maximum that starts again with each bag has the result in the bag's last row."""
    places = torch.arange(rows.shape[0])
    firsts = starts.index_select(0, _bag_numbers(ends, rows.shape[0]))
    for reach in doublings(rows.shape[0]):
        rows = rows.maximum(rows.index_select(0, (places - reach).maximum(firsts)))
    return rows.index_select(0, (ends - 1).clamp(min=0))


def _bag_numbers(ends: Tensor, length: int) -> Tensor:
    """Counts for each row the bags that have ended before it."""
    ending = ends.new_zeros(length + 1).scatter_add(0, ends, torch.ones_like(ends))
    return ending.cumsum(0).index_select(0, torch.arange(length))


def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    """ExecuTorch can only add where it scatters, which serves for sums and means."""
    if reduce not in ("sum", "mean"):
        raise NotImplementedError
    counts = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(source))
    total = (x if include_self else torch.where(counts > 0, 0, x)).scatter_add(dim, index, source)
    counts = (counts + int(include_self)).clamp(min=1)
    if reduce == "sum":
        return total
    return total / counts if x.is_floating_point() else total // counts
