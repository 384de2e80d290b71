"""Gives each attention head the basis in which its rounding errors are least. It costs nothing.

Queries and keys meet only in their product, and values only reach the output layer. So one layer
of each pair can take any invertible matrix for each head, if the other takes its inverse.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.frontend.structure import Tensors
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import first_input, label
from deploykit.quantization.transforms.bases import Equalized, sample_rows, with_layers
from deploykit.quantization.transforms.heads import HeadPair, key_query_pairs, value_output_pairs

_DAMPING = 0.05  # A direction that is silent here may not always be.


def rebase_heads(module: GraphModule, samples: Iterable[Tensors]) -> Equalized:
    scored, mixed = list(key_query_pairs(module.graph)), list(value_output_pairs(module.graph))
    watched = {node for pair in scored for node in (pair.first, pair.second)}
    rows = sample_rows(module, watched | {first_input(pair.second) for pair in mixed}, samples)
    layers: dict[Node, LinearMap] = {}

    def current(node: Node) -> LinearMap:
        layer = layers.get(node) or LinearMap.of(node)
        assert layer is not None
        return layer

    for pair in scored:
        if found := _basis(pair, rows[pair.first], rows[pair.second]):
            shift, matrix = found
            layers[pair.first] = _then(current(pair.first), shift, matrix)
            layers[pair.second] = _then(current(pair.second), 0 * shift, matrix.inverse().T)
    for pair in mixed:
        output = current(pair.second)
        if found := _basis(pair, rows[output.input], output.weight):
            shift, matrix = found
            layers[pair.first] = _then(current(pair.first), shift, matrix)
            output = output.after_affine(torch.ones_like(shift), shift)
            weight = (output.weight.double() @ matrix.inverse()).float()
            layers[pair.second] = replace(output, weight=weight)
    return Equalized(with_layers(module, layers), tuple(map(label, sorted(layers))))


def _then(layer: LinearMap, shift: Tensor, matrix: Tensor) -> LinearMap:
    """The layer whose result has `shift` subtracted, and is then multiplied by `matrix`."""
    weight, bias = matrix @ layer.weight.double(), matrix @ (layer.bias_or_zeros() - shift).double()
    return replace(layer, weight=weight.float(), bias=bias.float())


def _basis(pair: HeadPair, rows: Tensor, partners: Tensor) -> tuple[Tensor, Tensor] | None:
    """Returns a shift and a matrix for `rows`, which get multiplied by each row of `partners`.

    The error follows the product of both sides' energies, which is least when they have the same
    second moments. A fixed rotation then spreads the energy over the head's channels.
    """
    shift = rows.mean(0) if pair.may_shift else torch.zeros(rows.shape[1])
    own, other = (_moments(side, pair.width) for side in (rows - shift, partners))
    if not (own.isfinite().all() and other.isfinite().all()):
        return None
    root, inverse_root = _power(own, 0.5), _power(own, -0.5)
    matrices = _power(inverse_root @ _power(root @ other @ root, 0.5) @ inverse_root, 0.5)
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(pair.width, pair.width, generator=generator).double()).Q
    return shift, torch.block_diag(*(rotation @ matrices))


def _moments(rows: Tensor, width: int) -> Tensor:
    """Returns [heads, width, width] with a mean diagonal of one, or NaN if there is no signal."""
    heads = rows.double().unflatten(1, (-1, width)).transpose(0, 1)
    moments = heads.transpose(1, 2) @ heads
    energies = moments.diagonal(dim1=1, dim2=2).mean(1)
    floors = _DAMPING * (energies + _DAMPING * energies.mean())
    result: Tensor = (moments + floors[:, None, None] * torch.eye(width)) / energies.mean()
    return result


def _power(matrices: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices)
    result: Tensor = (vectors * values[:, None] ** exponent) @ vectors.transpose(1, 2)
    return result
