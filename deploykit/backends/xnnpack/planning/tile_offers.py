"""Finds the Winograd forms that are worth offering to the planner, by their cycles and bytes."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache

from torch.fx import GraphModule

from deploykit.backends.xnnpack.kernels.units import Kind, Unit
from deploykit.backends.xnnpack.planning.eligibility import Choices, scales_are_in_reach
from deploykit.backends.xnnpack.planning.prices import Prices
from deploykit.backends.xnnpack.planning.storage import layer_bytes
from deploykit.backends.xnnpack.planning.tilings import Expansion, Tiling, calibrate_products
from deploykit.formats.number_format import NumberFormat
from deploykit.formats.plan import WinogradForm
from deploykit.frontend.structure import Tensors
from deploykit.graph import winograd
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import FLOAT_ONLY, generic_shape, shape
from deploykit.quantization.calibration import Ranges
from deploykit.quantization.restrictions import FP16_PEAK

# Each amplifies rounding errors more than the one before it. Tiles of six were never the cheapest.
_TILES = ((2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (4, 4))
# A form must cost at most this share of every more exact one, as costs are only estimates.
_WORTHWHILE = 0.93
# Transformed weights are larger. The file may grow by this many percent for each percent of time
# that this saves. So that small files may grow more, each counts as this much larger than it is.
_GROWTH_FOR_TIME, _FREE_BYTES = 8, 2e6
# With several threads, every op wakes the others and waits for them. This is that cost, in
# entries into a partition.
_HANDOVER = 3

Offers = Mapping[Unit, Mapping[Tiling, float]]  # Each has the price of the bytes that it adds.
_Pair = tuple[NumberFormat, NumberFormat]  # The formats of the transforms and of the products.


def may_be_tiled(unit: Unit) -> bool:
    layer = LinearMap.of(unit.head) if unit.kind is Kind.LINEAR_MAP else None
    return bool(layer and not unit.head.meta.get(FLOAT_ONLY) and _tiles(layer))


def _tiles(layer: LinearMap) -> list[winograd.Tile]:
    """Tiles along the width need more copies, so they serve only where the height cannot."""
    fitting = [tile for tile in _TILES if winograd.fits(layer, tile)]
    return [tile for tile in fitting if tile[0] > 1 or tile[::-1] not in fitting]


class TileOffers:
    def __init__(
        self,
        module: GraphModule,
        prices: Prices,
        ranges: Ranges,
        samples: Callable[[], Iterable[Tensors]],
    ) -> None:
        self._module, self._prices, self._ranges, self._samples = module, prices, ranges, samples
        self._tilings: dict[tuple[Unit, winograd.Tile, _Pair], Tiling] = {}

    def offers(self, choices: Mapping[Unit, Choices], units: Collection[Unit]) -> Offers:
        """Layers that are alike in their sizes get the same forms, which are compared only once."""
        byte_price = cache(lambda precision: self._byte_price(choices, precision))
        best: dict[object, dict[tuple[winograd.Tile, _Pair], float]] = {}
        offers: dict[Unit, dict[Tiling, float]] = {}
        for unit in filter(may_be_tiled, units):
            precisions, source = choices[unit].precisions, unit.inputs[0]
            sizes = (shape(source), generic_shape(source), shape(unit.head.all_input_nodes[1]))
            if (key := repr((sizes, unit.head.args[3:], len(unit.nodes), precisions))) not in best:
                best[key] = dict(self._worthwhile(unit, precisions, byte_price))
            offers[unit] = {self._tiling(unit, *form): extra for form, extra in best[key].items()}
        usable = self._usable([tiling for found in offers.values() for tiling in found])
        return {unit: {it: of[it] for it in of if it in usable} for unit, of in offers.items()}

    def replayed(
        self,
        choices: Mapping[Unit, Choices],
        forms: Mapping[Unit, tuple[NumberFormat, WinogradForm]],
    ) -> dict[Unit, Tiling]:
        """Takes each layer's format and stored form. Leaves out those that no longer fit."""
        tilings = {
            unit: self._tiling(unit, form.tile, (precision, form.products))
            for unit, (precision, form) in forms.items()
            if may_be_tiled(unit) and form.tile in _tiles(_layer(unit))
            if (precision, form.products) in _pairs(choices[unit].precisions)
        }
        usable = self._usable(tilings.values())
        return {unit: tiling for unit, tiling in tilings.items() if tiling in usable}

    def _tiling(self, unit: Unit, tile: winograd.Tile, pair: _Pair) -> Tiling:
        if (key := (unit, tile, pair)) not in self._tilings:
            alike = (it.expansion for known, it in self._tilings.items() if known[:2] == key[:2])
            expansion = next(alike, None) or Expansion(unit, _layer(unit), tile, self._prices.cpu)
            self._tilings[key] = Tiling(expansion, *pair)
        return self._tilings[key]

    def _worthwhile(
        self,
        unit: Unit,
        precisions: Collection[NumberFormat],
        byte_price: Callable[[NumberFormat], float],
    ) -> Iterator[tuple[tuple[winograd.Tile, _Pair], float]]:
        layer, prices = _layer(unit), self._prices
        direct = {it: prices.unit(unit, it) - prices.transposes(unit, it) for it in precisions}
        expansion = cache(lambda tile: Expansion(unit, layer, tile, prices.cpu))
        handover = _HANDOVER * prices.cpu.partition_cost
        for pair in _pairs(precisions):
            found, limit = [], direct[pair[1]]
            # With both axes tiled, int8 is too inexact, and one scale would serve all groups.
            for tile in (it for it in _tiles(layer) if 1 in it or pair[1] is not NumberFormat.INT8):
                if limit < 2 * handover * sum(tile):  # This spares building what cannot pay.
                    continue
                tiling = Tiling(expansion(tile), *pair)
                if tiling.cost + 2 * handover * len(tiling.formats) > direct[pair[1]]:
                    continue  # It would be slower on two threads.
                slower = (each for each, cost in direct.items() if cost > tiling.cost)
                displaced = min(slower, key=lambda each: layer_bytes(unit.head, each))
                added = max(0.0, tiling.bytes - layer_bytes(unit.head, displaced))
                extra = added * byte_price(displaced)
                if tiling.cost + extra < _WORTHWHILE * limit:
                    found.append(((tile, pair), extra))
                    limit = tiling.cost + extra
            yield from found[-1:] if pair[1] is NumberFormat.FP32 else found

    def _byte_price(self, choices: Mapping[Unit, Choices], wanted: NumberFormat) -> float:
        """What a byte is worth in a plan that has the `wanted` format wherever it can."""
        cost, size = 0.0, _FREE_BYTES
        for unit, own in choices.items():
            precision = wanted if wanted in own.precisions else NumberFormat.FP32
            cost += self._prices.unit(unit, precision)
            size += layer_bytes(unit.head, precision)
        return cost / size / _GROWTH_FOR_TIME

    def _usable(self, tilings: Collection[Tiling]) -> set[Tiling]:
        calibrate_products(self._module, tilings, self._samples())
        return set(filter(self._is_in_range, tilings))

    def _is_in_range(self, tiling: Tiling) -> bool:
        expansion, unit = tiling.expansion, tiling.expansion.unit
        peak = max(self._ranges[node].peak for node in (*unit.inputs, unit.head))
        peak *= winograd.largest_gain(_layer(unit), expansion.tile)
        # A mask's infinity would spread over its whole tile, and become NaN there.
        if not peak < (FP16_PEAK if tiling.transforms is NumberFormat.FP16 else math.inf):
            return False
        in_int8 = (it for it, precision in tiling.formats.items() if precision is NumberFormat.INT8)
        return all(scales_are_in_reach(it, expansion.ranges) for it in in_int8)


def _layer(unit: Unit) -> LinearMap:
    layer = LinearMap.of(unit.head)
    assert layer is not None
    return layer


def _pairs(precisions: Collection[NumberFormat]) -> list[_Pair]:
    """Transforms are never in int8, whose sums are no faster than those in float."""
    floats = [each for each in (NumberFormat.FP32, NumberFormat.FP16) if each in precisions]
    in_int8 = [(floats[-1], NumberFormat.INT8)] if NumberFormat.INT8 in precisions else []
    return [*zip(floats, floats, strict=True), *in_int8]
