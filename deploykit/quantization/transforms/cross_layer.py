"""Evens out the channels between layers, as cross-layer equalization does. It costs nothing.

ReLU, pooling and sums commute with a positive scale for each channel. So the layers that write a
tensor can divide by such scales, if all the layers that read it multiply by them again. Weights
have an int8 scale for each output, so only the readers' rounding changes.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from networkx.utils import UnionFind
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.frontend.structure import Tensors
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    FLOAT_ONLY,
    arguments,
    is_float,
    label,
    op_name,
    rank,
    shape,
)
from deploykit.graph.running import run_watched
from deploykit.quantization.transforms.bases import Equalized, with_layers

_STRENGTH, _SMALLEST_SCALE = 0.8, 1e-3
_NEGLIGIBLE = 0.5  # A channel's rounding error, relative to that of a typical channel.
_POOLS = ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "upsample_bilinear2d")


@dataclass(frozen=True)
class _Stream:
    """Tensors that must share their scales, and the layers around them."""

    tensors: list[Node]
    writers: dict[Node, LinearMap]
    readers: dict[Node, LinearMap]


def balance(module: GraphModule, samples: Iterable[Tensors]) -> Equalized:
    streams = _streams(module)
    peaks = _peaks(module, [node for stream in streams for node in stream.tensors], samples)
    layers: dict[Node, LinearMap] = {}
    changed = []
    for stream in streams:
        scale = _scale(stream, peaks)
        if not scale.isfinite().all():
            continue
        zeros = torch.zeros_like(scale)
        for node, layer in stream.writers.items():
            layers[node] = layers.get(node, layer).then_affine(1 / scale, zeros)
        for node, layer in stream.readers.items():
            layers[node] = layers.get(node, layer).after_affine(scale, zeros)
            changed.append(node)
    return Equalized(with_layers(module, layers), tuple(map(label, sorted(changed))))


def _streams(module: GraphModule) -> list[_Stream]:
    joined = UnionFind()
    for node in module.graph.nodes:
        if _convolution(node):
            joined.union(node)
        elif _commutes(node):
            joined.union(node, *node.all_input_nodes)
    streams = []
    for members in sorted(map(sorted, joined.to_sets())):
        sources = [node for node in members if not _commutes(node)]
        users = [user for node in members for user in node.users if not _commutes(user)]
        writers = {node: layer for node in sources if (layer := _convolution(node))}
        readers = {node: layer for node in users if (layer := _convolution(node))}
        if readers and writers.keys() == set(sources) and readers.keys() == set(users):
            # Before a ReLU, a tensor is not stored, and its negative values do not matter.
            stored = [node for node in members if set(map(op_name, node.users)) != {"relu"}]
            streams.append(_Stream(stored, writers, readers))
    return streams


def _convolution(node: Node) -> LinearMap | None:
    layer = None if node.meta.get(FLOAT_ONLY) else LinearMap.of(node)
    return layer if layer and layer.kernel else None


def _commutes(node: Node) -> bool:
    """Whether scaling each channel of the node's inputs scales those of its result alike."""
    if node.op != "call_function" or not is_float(node) or rank(node) < 3:
        return False
    name = op_name(node)
    if name in ("add", "sub"):
        return all(
            isinstance(side, Node) and rank(side) == rank(node) and shape(side)[1] == shape(node)[1]
            for side in node.args
        )
    if name == "constant_pad_nd":
        given = arguments(node)
        return not given["value"] and not any(given["pad"][2 * (rank(node) - 2) :])
    return name in ("relu", "leaky_relu") or (name in _POOLS and rank(node) == 4)


def _peaks(
    module: GraphModule, nodes: list[Node], samples: Iterable[Tensors]
) -> dict[Node, Tensor]:
    peaks = {node: torch.zeros(shape(node)[1]) for node in nodes}

    def watch(node: Node, value: Tensor) -> None:
        if value.numel():
            peaks[node] = peaks[node].maximum(value.abs().flatten(2).amax(2).amax(0))

    run_watched(module, samples if nodes else (), watch, peaks)
    return peaks


def _scale(stream: _Stream, peaks: dict[Node, Tensor]) -> Tensor:
    """A small channel is magnified only as far as its rounding matters to the readers.

    That leaves room in a channel that is silent here, and may not always be.
    """
    shares = torch.stack([peaks[node] / (peaks[node].max() + 1e-30) for node in stream.tensors])
    share = shares.amax(0)
    energies = [_input_energies(layer) for layer in stream.readers.values()]
    gain = torch.stack([each / (each * share.square()).mean() for each in energies]).mean(0).sqrt()
    return (share**_STRENGTH).maximum(_NEGLIGIBLE / gain).clamp(_SMALLEST_SCALE, 1)


def _input_energies(layer: LinearMap) -> Tensor:
    by_pair = layer.weight.square().flatten(2).sum(2)
    return by_pair.view(layer.groups, -1, by_pair.shape[1]).sum(1).flatten()
