"""Rounds weights to 4 bits, with one scale for each group of 32 inputs."""

from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.frontend.structure import Tensors
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.memo import weight_digest
from deploykit.graph.quantized import QuantizedWeight
from deploykit.quantization.moments import Moments, layer_moments
from deploykit.quantization.rounding.gptq import round_with_feedback
from deploykit.support.progress import step

GROUP_SIZE = 32  # XNNPACK takes multiples of this, and the smallest is the most exact.
LOWEST, HIGHEST = -8, 7
IN_INT4 = "deploykit_in_int4"  # This key of a layer's meta holds its Int4Layer.
# A scale is tried at these multiples of the one that just covers its group.
_SCALE_FACTORS = (1.08, 1.04, 1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75)
_VALUES_AT_ONCE = 1 << 18  # So many stay in the CPU's cache while all scales are tried.


@dataclass(frozen=True)
class Int4Layer:
    weight: QuantizedWeight
    shift: Tensor | None  # Added to the bias, it cancels the errors for the mean input.

    def bias_of(self, layer: LinearMap) -> Tensor | None:
        return layer.bias if self.shift is None else layer.bias_or_zeros() + self.shift


def has_int4_kernel(layer: LinearMap) -> bool:
    fits = not layer.kernel and layer.inputs % GROUP_SIZE == 0
    return fits and bool(layer.weight.isfinite().all())


def round_layers(
    module: GraphModule,
    nodes: Sequence[Node],
    samples: Callable[[], Iterable[Tensors]] | None,
    known: MutableMapping[str, Int4Layer],
) -> None:
    """Notes each layer's Int4Layer in its meta. `known` has those of earlier graphs, by weight.

    Without samples, each weight goes to its nearest level.
    """
    digests = {node: weight_digest(node.all_input_nodes[1]) for node in nodes}
    missing = {digest: node for node, digest in digests.items() if digest not in known}
    layers = {node: layer for node in missing.values() if (layer := LinearMap.of(node))}
    if layers:
        with step("Rounding the weights to 4 bits") as note:
            unknown = dict.fromkeys(layers).items()
            found = layer_moments(module, layers, samples, note) if samples else unknown
            for done, (node, moments) in enumerate(found):
                note(f"layer {done + 1} of {len(layers)}")
                known[digests[node]] = _rounded(layers[node].weight.detach(), moments)
    for node, digest in digests.items():
        node.meta[IN_INT4] = known[digest]


def group_scales(
    weight: Tensor, dtype: torch.dtype, importance: Tensor | None = None, *, signed: bool = False
) -> Tensor:
    """Returns the scales with the least squared error, as [rows, groups] values of `dtype`.

    `importance` weighs each column's error. A negative scale lets a group's peak use the level -8.
    """
    weights = 1.0 if importance is None else importance.view(-1, GROUP_SIZE)
    smallest = max(torch.finfo(dtype).tiny, 2.0**-60)

    def best_scales(rows: Tensor) -> Tensor:
        groups = rows.reshape(len(rows), -1, GROUP_SIZE)
        low, high = groups.aminmax(dim=2, keepdim=True)
        signs = torch.where(high > -low, -1.0, 1.0) if signed else torch.ones(())
        low, high = (groups * signs).aminmax(dim=2, keepdim=True)
        covering = torch.maximum(low / LOWEST, high / HIGHEST)
        tried = [
            (covering * factor).clamp(min=smallest).to(dtype).float() * signs
            for factor in _SCALE_FACTORS
        ]
        errors = [
            nearest_levels(groups, scales).mul_(scales).sub_(groups).square_().mul_(weights).sum(2)
            for scales in tried
        ]
        best = torch.stack(errors, 2).argmin(2, keepdim=True)
        return torch.cat(tried, 2).gather(2, best)[..., 0]

    rows_at_once = max(1, _VALUES_AT_ONCE // weight.shape[1])
    return torch.cat([best_scales(rows) for rows in weight.split(rows_at_once)])


def nearest_levels(values: Tensor, scales: Tensor) -> Tensor:
    return (values / scales).round_().clamp_(LOWEST, HIGHEST)


def _rounded(weight: Tensor, moments: Moments | None) -> Int4Layer:
    covariance = moments.covariance() if moments else None
    importance = None if covariance is None else covariance[0].diagonal().contiguous()
    scales = group_scales(weight, torch.bfloat16, importance)  # The delegate stores them so.
    rounded, by_group = weight, scales.t().contiguous()

    def grid(column: int, values: Tensor) -> Tensor:
        steps = by_group[column // GROUP_SIZE]
        return nearest_levels(values, steps).mul_(steps)

    if covariance is not None:
        rounded = round_with_feedback(weight[None], covariance, grid)[0]
    levels = nearest_levels(rounded.reshape(*scales.shape, -1), scales[..., None])
    integers = levels.reshape(weight.shape).to(torch.int8)
    stored = QuantizedWeight(integers, scales, torch.zeros(()).expand_as(scales))
    return Int4Layer(stored, (weight - rounded) @ moments.mean[0] if moments else None)
