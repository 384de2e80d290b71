"""Finds int8 weights and biases whose errors cancel on the calibration samples."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.frontend.structure import Tensors
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import FLOAT_ONLY
from deploykit.quantization.int8 import ROUNDED, Rounded, weight_scales
from deploykit.quantization.moments import Moments, layer_moments
from deploykit.quantization.rounding.gptq import Grid, round_with_feedback
from deploykit.support.progress import Note, unshown

_LARGEST_LEVEL = 127


def compensated_layers(
    module: GraphModule, samples: Callable[[], Iterable[Tensors]], note: Note = unshown
) -> dict[Node, Rounded]:
    """Leaves out the layers that are rounded already."""
    layers = {
        node: layer
        for node in module.graph.nodes
        if (layer := LinearMap.of(node)) and not (layer.transposed or node.meta.get(FLOAT_ONLY))
        if ROUNDED not in node.meta
    }
    found: dict[Node, Rounded] = {}
    for node, moments in layer_moments(module, layers, samples, note):
        note(f"layer {len(found) + 1} of {len(layers)}")
        if moments and layers[node].weight.isfinite().all():
            found[node] = _rounded(layers[node], moments)
    return found


def _rounded(layer: LinearMap, moments: Moments) -> Rounded:
    weight = layer.weight.reshape(layer.groups, layer.outputs // layer.groups, -1)
    steps = weight_scales(layer).view(layer.groups, -1, 1)
    levels = weight / steps
    rounded = round_with_feedback(levels, moments.covariance(), _int8_grid(levels)) * steps
    # The bias takes on what the errors add up to for the mean input.
    shift = ((weight - rounded) * moments.mean[:, None]).sum(2).flatten()
    return Rounded(rounded.view_as(layer.weight), layer.bias_or_zeros() + shift)


def _int8_grid(levels: Tensor) -> Grid:
    """A channel's largest weight is not moved, as the channel's scale is later read from it."""
    peaks = levels.abs().argmax(2)
    nearest = levels.gather(2, peaks[..., None])[..., 0].round()

    def grid(column: int, values: Tensor) -> Tensor:
        rounded = values.round().clamp_(-_LARGEST_LEVEL, _LARGEST_LEVEL)
        return torch.where(peaks == column, nearest, rounded)

    return grid
