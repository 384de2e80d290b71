"""Fourier transforms as layers: stft and istft as convolutions, and short FFTs as Linear."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.complex_math import Pair
from deploykit.graph.nodes import (
    arguments,
    aten,
    constant,
    dynamic_axes,
    first_input,
    is_op,
    is_static,
    op_name,
    rank,
    shape,
)

_LONGEST = 4096  # The weights grow with the square of the length, and here reach 67 MB in fp32.
_NORMS = ("backward", "ortho", "forward")  # By ATen's number: divided by 1, by sqrt(n) and by n.
_END = 2**62


def stft(build: Builder, node: Node, signal: Node) -> Pair | None:
    """The transform of a real signal, which torch.stft has already padded if it is centred."""
    given = arguments(node)
    window, size = _window(given), given["n_fft"]
    if window is None or given.get("center") or given.get("align_to_window"):
        return None
    build, hop = build.in_float, given["hop_length"] or size // 4
    transform = torch.fft.fft if given["onesided"] is False else torch.fft.rfft
    basis = transform(torch.diag(window), norm="ortho" if given["normalized"] else "backward").T
    signal = _mirrored_by_layers(build, signal)
    *batch, length = build.sizes(signal)
    if isinstance(length, int) and hop <= size:
        # With one hop of samples as the channels, the kernel is a dense matrix product.
        taps = math.ceil(size / hop)
        rows = (length - size) // hop + taps
        signal = build.pad(signal, {rank(signal) - 1: (0, rows * hop - length)})
        x = build.permute(build.view(signal, [*(batch or [1]), rows, hop]), (0, 2, 1))
        weight = F.pad(basis, (0, taps * hop - size)).unflatten(1, (taps, hop)).transpose(1, 2)
        stride = 1
    else:
        x, weight, stride = build.view(signal, [*(batch or [1]), 1, length]), basis[:, None], hop
    parts = [build.conv(x, part.float(), stride=stride) for part in (weight.real, weight.imag)]
    return Pair(*(part if batch else build.view(part, build.sizes(part)[1:]) for part in parts))


def istft(build: Builder, node: Node, spectrum: Pair) -> Node | None:
    """Inverts and overlaps the frames in one convolution, whose channels are one hop of samples."""
    given = arguments(node)
    window, size = _window(given), given["n_fft"]
    if window is None or given["return_complex"]:
        return None
    build, hop = build.in_float, given["hop_length"] or size // 4
    *batch, bins, frames = build.sizes(spectrum.real)
    if not isinstance(bins, int):
        return None
    taps, norm = math.ceil(size / hop), "ortho" if given["normalized"] else "backward"

    def overlapped(x: Node, basis: Tensor) -> Node:
        weight = F.pad(basis, (0, taps * hop - size)).unflatten(1, (taps, hop)).flip(1)
        channels = build.conv(x, weight.permute(2, 0, 1).float(), padding=taps - 1)
        rows = build.permute(channels, (0, 2, 1))
        samples = build.view(rows, [build.sizes(x)[0], -1])
        start = size // 2 if given["center"] else 0
        end = taps * hop - size + (start if given["length"] is None else 0)
        samples = build(aten.slice.Tensor, samples, 1, start, -end or _END)
        return build(aten.slice.Tensor, samples, 1, 0, given["length"] or _END)

    units = torch.eye(bins, dtype=torch.complex128)[:, : size // 2 + 1]
    basis = torch.fft.irfft(torch.cat([units, units * 1j]), size, norm=norm) * window
    parts = [build.view(part, [*(batch or [1]), bins, frames]) for part in spectrum]
    ones = build(aten.full.default, [1, 1, frames], 1.0, dtype=torch.float32)
    envelope = overlapped(ones, window.square()[None])
    signal = build(aten.div.Tensor, overlapped(build.cat(parts, 1), basis), envelope)
    if isinstance(given["length"], int) and not dynamic_axes(envelope):
        signal = build.pad(signal, {1: (0, given["length"] - shape(signal)[1])})
    return signal if batch else build.view(signal, [-1])


def fft(build: Builder, node: Node, x: Pair | Node) -> Pair | Node | None:
    """One of ATen's three FFT ops, as matrix products along each of its axes."""
    given, name = arguments(node), op_name(node)
    source, axes = given["self"], [axis % rank(node) for axis in given["dim"]]
    lengths = [max(shape(source)[axis], shape(node)[axis]) for axis in axes]
    is_dynamic = set(axes) & {*dynamic_axes(source), *dynamic_axes(node)}
    if is_dynamic or max(lengths, default=0) > _LONGEST:
        return None
    forward = given.get("forward", name == "fft_r2c")
    norm = _NORMS[given["normalization"] if forward else 2 - given["normalization"]]
    # A real signal is transformed along its last axis first, and restored along it last.
    for axis in reversed(axes) if forward else axes:
        units = torch.eye(shape(source)[axis], dtype=torch.complex128)
        if name == "fft_c2r" and axis == axes[-1]:
            rows = [torch.fft.irfft(units * unit, shape(node)[axis], norm=norm) for unit in (1, 1j)]
            assert isinstance(x, Pair)
            return _combined(build, x, rows, axis)
        matrix = (torch.fft.fft if forward else torch.fft.ifft)(units, norm=norm)
        matrix = matrix[:, : shape(node)[axis]]
        x = Pair(
            _combined(build, x, [matrix.real, -matrix.imag], axis),
            _combined(build, x, [matrix.imag, matrix.real], axis),
        )
    return x


def _combined(build: Builder, x: Pair | Node, matrices: list[Tensor], axis: int) -> Node:
    """Multiplies each part of `x` by its matrix along `axis`, and adds the products."""
    build, parts = build.in_float, list(x) if isinstance(x, Pair) else [x]
    order = list(range(rank(parts[0])))
    order[axis], order[-1] = order[-1], order[axis]
    joined = build.cat([build.permute(part, order) for part in parts], len(order) - 1)
    return build.permute(build.linear(joined, torch.cat(matrices[: len(parts)]).T.float()), order)


def _mirrored_by_layers(build: Builder, signal: Node) -> Node:
    """Rebuilds the padding of a centred transform, which would be lowered as a slow gather."""
    padded = first_input(signal) if is_op(signal, aten.reshape.default) else signal
    if not is_op(padded, aten.reflection_pad1d.default) or not is_static(padded):
        return signal
    x, (before, after) = first_input(padded), arguments(padded)["padding"]
    if not 0 < before == after <= _LONGEST:
        return signal
    last, mirror = shape(x)[-1] - 1, torch.eye(before).flip(0)
    head, tail = (
        build.linear(build.slice(x, -1, start, start + before), mirror)
        for start in (1, last - after)
    )
    return build.reshape(build.cat([head, x, tail], rank(x) - 1), shape(signal))


def _window(given: dict[str, Any]) -> Tensor | None:
    """The window, padded to the size of a frame. Returns None if no layer can stand for it."""
    size, lengths = given["n_fft"], (given[name] for name in ("n_fft", "hop_length", "win_length"))
    if any(isinstance(length, Node) for length in lengths) or size > _LONGEST:
        return None
    named = given["window"]
    window = torch.ones(given["win_length"] or size) if named is None else constant(named)
    if window is None or window.is_complex():
        return None
    margin = size - len(window)
    return F.pad(window.detach().double(), (margin // 2, margin - margin // 2))
