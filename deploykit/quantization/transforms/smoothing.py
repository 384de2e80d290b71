"""Centres, scales and rotates the channels that enter a Linear, so that int8 loses less.

Trained transformers have a few channels far larger than the rest, which leave the others only a
few int8 steps. Scaling each channel, as SmoothQuant does, helps where the same channels are always
large, and a bias can carry the part that all tokens share. After a LayerNorm, both cost nothing.
Rotating blocks of channels, as QuaRot does, also spreads the outliers of single tokens. What costs
time is offered with its price.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.frontend.structure import Tensors
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.norms import is_plain_layer_norm
from deploykit.graph.running import run_watched
from deploykit.quantization.importance import draw_rows, importance
from deploykit.quantization.int8 import dynamic_step
from deploykit.quantization.transforms.bases import (
    Basis,
    Equalized,
    linear_readers,
    may_rotate,
    rebased,
)

_SAMPLES, _ROWS_PER_SAMPLE = 32, 96
_LEFT_BY_COMPENSATION = 0.4  # Of the weights' error, if there are far more rows than inputs.
_LEAST_GAIN = 1.1  # A smaller gain on these few rows may be chance.
_LEAST_ROWS = 32  # Fewer show too little of each channel's range.


@dataclass(frozen=True)
class Offer:
    basis: Basis
    cost: float
    error: float  # What is left of the error that the tensor's readers make in dynamic int8.


def centre_norms(
    module: GraphModule, samples: Iterable[Tensors], *, compensated: bool
) -> Equalized:
    """Changes each LayerNorm that only Linear layers read, where that lessens their error.

    `compensated` says whether the weights will be rounded so that their errors cancel.
    """
    readers = {
        source: layers
        for source, layers in linear_readers(module).items()
        if is_plain_layer_norm(source) and layers.keys() == source.users.keys()
        if len(source.all_input_nodes) == 3  # It has a weight and a bias to take the change.
    }
    bases = {}
    for source, product in _products(module, readers, samples, compensated):
        best, error = min(product.tried(rotates=False), key=lambda pair: pair[1])
        if _LEAST_GAIN * error < 1:
            bases[source] = replace(best, in_norm=True)
    return rebased(module, bases)


def find_offers(
    module: GraphModule,
    samples: Iterable[Tensors],
    cost: Callable[[Node, Basis], float],
    *,
    compensated: bool,
) -> dict[Node, list[Offer]]:
    """The changes of basis that cost something, by the tensor that they would apply to."""
    offers = {}
    for source, product in _products(module, linear_readers(module), samples, compensated):
        tried = product.tried(rotates=may_rotate(source))
        offers[source] = [Offer(basis, cost(source, basis), error) for basis, error in tried]
    return offers


def best_offers(
    offers: Mapping[Node, list[Offer]], worth: Mapping[Node, float]
) -> dict[Node, Basis]:
    """`worth` is the cost that a plan would save if a tensor's readers made no error."""
    bases = {}
    for source, choices in offers.items():
        useful = [offer for offer in choices if _LEAST_GAIN * offer.error < 1]
        gains = [worth.get(source, 0) * (1 - offer.error) - offer.cost for offer in useful]
        if max(gains, default=0) > 0:
            bases[source] = useful[gains.index(max(gains))].basis
    return bases


@dataclass(frozen=True)
class _Product:
    """Some rows of a tensor, and the weights of all the layers that read it."""

    rows: Tensor
    shares: Tensor  # How much each row counts. They add up to one.
    weight: Tensor
    # How much of the weights' error compensation is expected to leave. Without it, this is None.
    weights_share: float | None

    def tried(self, *, rotates: bool) -> list[tuple[Basis, float]]:
        """Returns each basis with the share of the error that it leaves.

        That share is taken on half of the rows, for a basis that is fitted to the other half.
        """
        fitting, judging = (
            replace(self, rows=self.rows[half], shares=self.shares[half] / self.shares[half].sum())
            for half in (slice(0, None, 2), slice(1, None, 2))
        )
        errors = [judging._error(basis) for basis in (*fitting._bases(rotates), Basis(None))]
        return [
            (basis, error / errors[-1])
            for basis, error in zip(self._bases(rotates), errors, strict=False)
        ]

    def _bases(self, rotates: bool) -> list[Basis]:
        """Scales that even out the energies or the peaks, each with and without centring."""
        found, weights = [], _floored(self.weight.square().mean(0))
        for shift in (self.shares @ self.rows, None):
            squares = Basis(None, shift=shift).of_rows(self.rows).square()
            energies = _floored(self.shares @ squares)
            peaks = _floored(squares.amax(0)) / _floored(self.weight.square().amax(0))
            scales = (
                (energies / weights) ** 0.25,
                peaks**0.25,
                (energies / weights * peaks) ** 0.125,
            )
            found += [Basis(scale / scale.median(), shift=shift) for scale in scales]
            # A rotation deals with the peaks. A milder scale suits outliers that change channels.
            mild = ((energies + energies.median()) / weights) ** 0.25
            found += [Basis(mild / mild.median(), True, shift)] * rotates
        return found + [Basis(None, rotates=True)] * rotates

    def _error(self, basis: Basis) -> float:
        """The expected squared error of the results, from rounding the rows and the weights."""
        rows, weight = basis.of_rows(self.rows), basis.of_weight(self.weight)
        steps = self.shares @ dynamic_step(rows, per_row=True).square()
        of_inputs = steps * weight.square().sum()
        # With compensation, a bias makes up for the error that the mean row gets.
        centred = rows if self.weights_share is None else rows - self.shares @ rows
        variance = self.shares @ centred.square().sum(1)
        of_weights = variance * (weight.abs().amax(1) / 127).square().sum()
        return float(of_inputs + (self.weights_share or 1) * of_weights) + 1e-30


def _products(
    module: GraphModule,
    readers: dict[Node, dict[Node, LinearMap]],
    samples: Iterable[Tensors],
    compensated: bool,
) -> Iterator[tuple[Node, _Product]]:
    kept: dict[Node, list[tuple[Tensor, Tensor]]] = {source: [] for source in sorted(readers)}
    seen = dict.fromkeys(readers, 0)

    def keep(source: Node, value: Tensor) -> None:
        rows = value.reshape(-1, value.shape[-1])
        weights = importance(readers[source], len(kept[source]))
        chosen, weights = draw_rows(len(rows), weights, _ROWS_PER_SAMPLE)
        kept[source].append((rows[chosen], weights))
        seen[source] += len(rows)

    run_watched(module, islice(samples, _SAMPLES if kept else 0), keep, kept)
    for source, parts in kept.items():
        rows, weights = map(torch.cat, zip(*parts, strict=True))
        if len(rows) >= _LEAST_ROWS and rows.isfinite().all():
            weight = torch.cat([layer.weight for layer in readers[source].values()])
            scarcity = rows.shape[1] / (rows.shape[1] + seen[source])
            left = _LEFT_BY_COMPENSATION + (1 - _LEFT_BY_COMPENSATION) * scarcity
            yield (
                source,
                _Product(rows, weights / weights.sum(), weight, left if compensated else None),
            )


def _floored(energies: Tensor) -> Tensor:
    """A channel that is silent here may not always be, and a pruned one must not be scaled away."""
    return energies + energies.median() / 4 + energies.mean() / 1e3 + 1e-18
