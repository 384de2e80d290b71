"""Chooses a number format for every unit, to minimize cost, conversions and a price on noise."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.units import Kind, Unit
from deploykit.backends.xnnpack.planning.beam import cheapest_kernels
from deploykit.backends.xnnpack.planning.eligibility import find_choices
from deploykit.backends.xnnpack.planning.kernels import Kernel, Kernels
from deploykit.backends.xnnpack.planning.prices import Prices
from deploykit.backends.xnnpack.planning.sensitivity import Noise
from deploykit.backends.xnnpack.planning.storage import confusable_layers, layer_bytes
from deploykit.backends.xnnpack.planning.tile_offers import Offers, TileOffers, growth_price
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.memo import weight_digest
from deploykit.quantization.calibration import Ranges
from deploykit.quantization.restrictions import Restriction

# A precision that the user named is kept wherever accuracy allows, even where it is slower.
_DISOBEDIENCE = 100
_LEAST_INT4_GAIN = 0.03


class Planner:
    def __init__(
        self,
        units: Sequence[Unit],
        ranges: Ranges,
        prices: Prices,
        formats: AllowedFormats,
        restrictions: Mapping[Node, Sequence[Restriction]],
        tiles: TileOffers | None,
    ) -> None:
        """Without `tiles`, every layer keeps its own form."""
        self.units, self.formats = units, formats
        self.choices = find_choices(self.units, ranges, formats.formats, restrictions)
        layers = [unit for unit in self.units if unit.kind is Kind.LINEAR_MAP]
        if NumberFormat.INT8 in formats:
            confusable = confusable_layers((unit.head for unit in layers), formats)
            for unit in (unit for unit in layers if unit.head in confusable):
                self._forbid(unit, NumberFormat.INT8)
        self._prices, self._tiles = prices, tiles
        self.costs = {
            (unit, precision): prices.cost(unit, Kernel.plain(precision))
            + formats.byte_price * layer_bytes(unit.head, precision)
            for unit in self.units
            for precision in self.choices[unit].precisions
        }
        self._stored = {
            unit: formats.stored_bits(weight_digest(unit.head.all_input_nodes[1]))
            for unit in layers
        }
        self.possible = dict(self.choices)  # These include formats that would not pay.
        if formats.named is not NumberFormat.INT4:
            self._drop_needless_int4()
        self._penalties = {key: self._penalty(*key, formats.named) for key in self.costs}

    @cached_property
    def cheapest(self) -> Kernels:
        return self.plan()

    @cached_property
    def offers(self) -> Offers:
        """Weights that several methods share must stay alike, so they get no Winograd form."""
        shared = dict(self.formats.shared)
        own = [it for it in self._stored if weight_digest(it.head.all_input_nodes[1]) not in shared]
        return self._tiles.offers(self.choices, own) if self._tiles else {}

    @property
    def scale(self) -> float:
        """The most that a plan can cost, as a yardstick for the price of noise."""
        return sum(
            self.costs[unit, NumberFormat.FP32] + self._penalties[unit, NumberFormat.FP32]
            for unit in self.units
        )

    def plan(self, noise: Noise | None = None, price: float = 0.0) -> Kernels:
        """Winograd forms pay for the bytes that they add to the plan that has none of them."""
        noise, prices = noise or Noise(), self._prices

        def conversion(tensor: Node, source: NumberFormat, result: NumberFormat) -> float:
            return (
                prices.conversion(tensor, source, result) + price * noise.of_tensor[tensor, result]
            )

        options = {
            unit: {
                it: self._price(unit, it) + price * noise.of(unit, it) for it in self._direct(unit)
            }
            for unit in self.units
        }
        direct = Kernels(cheapest_kernels(options, conversion))
        if not any(self.offers.values()):
            return direct
        byte_price, charges = growth_price(prices, direct), dict[Kernel, float]()
        for unit, offers in self.offers.items():
            for it in offers:
                added = prices.bytes(unit, it) - prices.bytes(unit, direct.of[unit])
                charges[it] = byte_price * max(0.0, added)
                options[unit][it] = self._price(unit, it) + price * noise.of(unit, it) + charges[it]
        chosen = cheapest_kernels(options, conversion)
        return Kernels(chosen, sum(charges.get(kernel, 0.0) for kernel in chosen.values()))

    def restricted(self, formats: AllowedFormats) -> "Planner":
        """The planner that these of its formats would give."""
        other = copy.copy(self)
        vars(other).pop("cheapest", None)
        other.offers = {
            unit: [it for it in offers if it.precision in formats and it.activations in formats]
            for unit, offers in self.offers.items()
        }
        other.choices = {
            unit: replace(
                choices, precisions=tuple(filter(formats.__contains__, choices.precisions))
            )
            for unit, choices in self.choices.items()
        }
        other._penalties = {key: other._penalty(*key, formats.named) for key in self.costs}
        return other

    def cost(self, plan: Kernels) -> float:
        """What a plan costs, with its penalties and the price of the growth of tiled layers."""
        penalties = sum(self._penalty_of(*each) for each in plan.of.items())
        return self._prices.total(plan) + penalties + plan.for_growth

    def _drop_needless_int4(self) -> None:
        """Four bits take long to round and are seldom exact enough, so they must promise a gain."""
        gains, total = {}, 0.0
        for unit, choices in self.choices.items():
            costs = {precision: self.costs[unit, precision] for precision in choices.precisions}
            in_int4 = costs.pop(NumberFormat.INT4, math.inf)
            gains[unit], total = max(0, min(costs.values()) - in_int4), total + min(costs.values())
        pays = sum(gains.values()) >= _LEAST_INT4_GAIN * total
        for unit in self.units:
            is_stored = self._stored.get(unit) == NumberFormat.INT4.weight_bits
            if not (is_stored or (pays and gains[unit])):
                self._forbid(unit, NumberFormat.INT4)

    def _forbid(self, unit: Unit, precision: NumberFormat) -> None:
        others = tuple(each for each in self.choices[unit].precisions if each is not precision)
        self.choices[unit] = replace(self.choices[unit], precisions=others)

    def units_with(self, precision: NumberFormat) -> list[Unit]:
        return [unit for unit in self.units if precision in self.choices[unit].precisions]

    def _direct(self, unit: Unit) -> Iterator[Kernel]:
        precisions = self.choices[unit].precisions
        yield from map(Kernel.plain, precisions)
        has_both = {NumberFormat.INT8_DYNAMIC, NumberFormat.FP16} <= set(precisions)
        if has_both and (layer := LinearMap.of(unit.head)) and not layer.is_pointwise:
            yield Kernel(NumberFormat.INT8_DYNAMIC, NumberFormat.FP16)

    def _price(self, unit: Unit, kernel: Kernel) -> float:
        """Includes the conversion of a result of the model, but not the kernel's noise."""
        prices, activations = self._prices, kernel.activations
        price = prices.cost(unit, kernel) + self._penalty_of(unit, kernel)
        if unit.output in prices.results and activations is not NumberFormat.FP32:
            price += prices.conversion(unit.output, activations, NumberFormat.FP32)
        return price + self.formats.byte_price * prices.bytes(unit, kernel)

    def _penalty_of(self, unit: Unit, kernel: Kernel) -> float:
        """Winograd's int8 products are always dynamic, and serve a user who named static int8."""
        kinds = [kernel.precision]
        if kernel.is_winograd and kernel.precision.quantizes_weights:
            kinds += [it for it in self.choices[unit].precisions if it is NumberFormat.INT8]
        return min(self._penalties[unit, kind] for kind in kinds)

    def _penalty(self, unit: Unit, precision: NumberFormat, named: NumberFormat | None) -> float:
        weighted = unit.kind is Kind.LINEAR_MAP or (
            named is NumberFormat.FP16 and unit.kind is not Kind.OUTSIDE
        )
        if bits := self._stored.get(unit):  # In other bits, the file would hold the weights twice.
            steps = 0 if precision.weight_bits == bits else 3
        elif weighted and precision is not named and named in self.choices[unit].precisions:
            steps = 1 if precision.quantizes_weights else 3
        else:
            return 0.0
        in_fp32 = self.costs[unit, NumberFormat.FP32] + self._prices.cpu.partition_cost
        return _DISOBEDIENCE * steps * in_fp32
