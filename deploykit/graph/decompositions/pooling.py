"""Decompositions of max pooling. The maximum of a box is taken over each axis in turn."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from deploykit.graph.decompositions.ordering import Indexed


def adaptive_max_pool(x: Tensor, sizes: Sequence[int]) -> Indexed:
    lengths = x.shape[-len(sizes) :]
    windows = []
    for length, size in zip(lengths, sizes, strict=True):
        (starts, ends), places = _adaptive_bounds(length, size), torch.arange(length)
        windows.append((places >= starts) & (places < ends))
    values, indices = _over_windows(x, windows)
    if all(isinstance(length, int) for length in lengths):
        values = _by_plain_pooling(x, sizes)
    elif all(size == 1 for size in sizes):
        values = x.amax(list(range(-len(sizes), 0)), keepdim=True)
    return values, indices


def _adaptive_bounds(length: int, size: int) -> tuple[Tensor, Tensor]:
    """Returns two columns: where each window starts, and where it ends."""
    numbers = torch.arange(size).unsqueeze(1)
    return numbers * length // size, ((numbers + 1) * length + (size - 1)) // size


def _by_plain_pooling(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Uses the 2-D kernel that XNNPACK has, first for the image and then for any depth."""
    leading, (*depth, height, width) = x.shape[: -len(sizes)], x.shape[-len(sizes) :]
    x = x.reshape(-1, leading[-1], *depth, height, width)
    if not depth:
        return _pooled_image(x, sizes).reshape(*leading, *sizes)
    frames = _pooled_image(x.transpose(1, 2).flatten(0, 1), sizes[1:])
    columns = frames.reshape(-1, *depth, leading[-1], sizes[1] * sizes[2]).transpose(1, 2)
    return _pooled_image(columns, [sizes[0], columns.shape[3]]).reshape(*leading, *sizes)


def _pooled_image(x: Tensor, sizes: Sequence[int]) -> Tensor:
    kernel, stride = [], []
    for axis, size in enumerate(sizes, start=2):
        length = x.shape[axis]
        bounds = [(at * length // size, -(-(at + 1) * length // size)) for at in range(size)]
        longest = max(end - start for start, end in bounds)
        step = max(1, bounds[1][0]) if size > 1 else longest
        if bounds != [(at * step, at * step + longest) for at in range(size)]:
            # Uneven windows are laid side by side, and the short ones repeat their last value.
            (starts, ends), step = _adaptive_bounds(length, size), longest
            x = x.index_select(axis, (starts + torch.arange(longest)).minimum(ends - 1).flatten())
        kernel.append(longest)
        stride.append(step)
    return x if kernel == [1, 1] else F.max_pool2d(x, kernel, stride)


def max_pool3d_with_indices(
    x: Tensor,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Indexed:
    sizes = F.max_pool3d(x, kernel, stride, padding, dilation, ceil_mode).shape[-3:]
    geometry = (each * (3 // len(each)) for each in (kernel, stride or kernel, padding, dilation))
    windows = []
    for length, size, taps, step, margin, gap in zip(x.shape[-3:], sizes, *geometry, strict=True):
        distance = torch.arange(length) - (torch.arange(size).unsqueeze(1) * step - margin)
        windows.append((distance >= 0) & (distance < taps * gap) & (distance % gap == 0))
    return _over_windows(x, windows)


def _over_windows(x: Tensor, windows: Sequence[Tensor]) -> Indexed:
    """Each of the last axes has a mask, whose rows mark the places that a window covers.

    The last axis goes first, so that of equal values the first one wins, as in eager mode.
    """
    lengths = x.shape[-len(windows) :]
    indices = torch.arange(math.prod(lengths)).reshape(lengths).expand(x.shape)
    for axis in range(-1, -len(windows) - 1, -1):
        covered = windows[axis].reshape(*windows[axis].shape, *[1] * (-1 - axis))
        x, places = torch.where(covered, x.unsqueeze(axis - 1), -math.inf).max(axis)
        indices = indices.gather(axis, places)
    return x, indices
