"""Chooses a number format for every unit, to minimize cost, conversions and a price on noise."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from heapq import nsmallest

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.units import Kind, Unit
from deploykit.backends.xnnpack.planning.eligibility import find_choices
from deploykit.backends.xnnpack.planning.prices import Prices
from deploykit.backends.xnnpack.planning.sensitivity import Noise
from deploykit.backends.xnnpack.planning.storage import confusable_layers, layer_bytes
from deploykit.backends.xnnpack.planning.tile_offers import Offers, TileOffers
from deploykit.backends.xnnpack.planning.tilings import Kernels, Tiling
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.graph.memo import weight_digest
from deploykit.quantization.calibration import Ranges
from deploykit.quantization.restrictions import Restriction

_BEAM = 40  # So many mixes of formats for the live tensors are followed at once.
# A precision that the user named is kept wherever accuracy allows, even where it is slower.
_DISOBEDIENCE = 100
_LEAST_INT4_GAIN = 0.03

# The formats that a tensor exists in. The first is its producer's.
Formats = tuple[NumberFormat, ...]
State = tuple[Formats, ...]  # It has one entry for each live tensor.


@dataclass(frozen=True)
class _Path:
    total: float
    precision: NumberFormat = NumberFormat.FP32
    tiling: Tiling | None = None
    before: "_Path | None" = None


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
        """Without `tiles`, no layer takes Winograd's form."""
        self.units, self.formats = units, formats
        self.choices = find_choices(self.units, ranges, formats.formats, restrictions)
        layers = [unit for unit in self.units if unit.kind is Kind.LINEAR_MAP]
        if NumberFormat.INT8 in formats:
            confusable = confusable_layers((unit.head for unit in layers), formats)
            for unit in (unit for unit in layers if unit.head in confusable):
                self._forbid(unit, NumberFormat.INT8)
        self._prices, self._tiles = prices, tiles
        self.costs = {
            (unit, precision): prices.unit(unit, precision)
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
        self._last_use = {source: unit for unit in self.units for source in unit.inputs}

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
        """Runs a beam search in program order, whose state is the formats of the live tensors."""
        noise = noise or Noise()
        live: list[Node] = []
        beam: dict[State, _Path] = {(): _Path(0.0)}
        for unit in self.units:
            # The model's inputs and state are in fp32, and become live at their first use.
            arriving = [source for source in unit.inputs if source not in live]
            live += arriving
            in_fp32 = ((NumberFormat.FP32,),) * len(arriving)
            beam = {state + in_fp32: path for state, path in beam.items()}
            kept = [
                index for index, tensor in enumerate(live) if self._last_use[tensor] is not unit
            ]
            lives_on = unit.output in self._last_use
            best: dict[State, _Path] = {}
            for formats, path in self._extensions(unit, live, beam, noise, price):
                state = tuple(formats[index] for index in kept)
                state += ((path.precision.activations,),) if lives_on else ()
                if state not in best or path.total < best[state].total:
                    best[state] = path
            beam = dict(nsmallest(_BEAM, best.items(), key=lambda item: item[1].total))
            live = [live[index] for index in kept] + ([unit.output] if lives_on else [])
        path, backwards = min(beam.values(), key=lambda path: path.total), []
        while path.before is not None:
            backwards.append(path)
            path = path.before
        steps = dict(zip(self.units, reversed(backwards), strict=True))
        return Kernels(
            {unit: step.precision for unit, step in steps.items()},
            {unit: step.tiling for unit, step in steps.items() if step.tiling},
        )

    def restricted(self, formats: AllowedFormats) -> "Planner":
        """The planner that these of its formats would give."""
        other = copy.copy(self)
        vars(other).pop("cheapest", None)
        other.offers = {
            unit: {tiling: extra for tiling, extra in offers.items() if tiling.products in formats}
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
        own = (self._cost(unit, it, plan.tilings.get(unit)) for unit, it in plan.formats.items())
        growth = (self.offers.get(unit, {}).get(it, 0.0) for unit, it in plan.tilings.items())
        return sum(own) + sum(growth) + self._prices.conversions(plan.formats)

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

    def _extensions(
        self, unit: Unit, live: list[Node], beam: dict[State, _Path], noise: Noise, price: float
    ) -> Iterator[tuple[list[Formats], _Path]]:
        positions = [live.index(source) for source in unit.inputs]
        conversion = self._prices.conversion
        for precision in self.choices[unit].precisions:
            activations = precision.activations
            own, tiling = min(self._forms(unit, precision, noise, price), key=lambda it: it[0])
            if unit.output in self._prices.results and activations is not NumberFormat.FP32:
                own += conversion(unit.output, activations, NumberFormat.FP32)
            for state, path in beam.items():
                formats, total = list(state), path.total + own
                for position in positions:
                    if activations not in formats[position]:
                        tensor = live[position]
                        total += conversion(tensor, formats[position][0], activations)
                        total += price * noise.of_tensor[tensor, activations]
                        formats[position] += (activations,)
                yield formats, _Path(total, precision, tiling, path)

    def _forms(
        self, unit: Unit, precision: NumberFormat, noise: Noise, price: float
    ) -> Iterator[tuple[float, Tiling | None]]:
        """Yields the ways to run a unit that look alike to its neighbours, with their prices."""
        own = self.costs[unit, precision] + self._penalties[unit, precision]
        yield own + price * noise.of_unit[unit, precision], None
        for tiling, for_growth in self.offers.get(unit, {}).items():
            if tiling.transforms is precision:
                own = self._cost(unit, precision, tiling) + for_growth
                own += self.formats.byte_price * tiling.bytes
                yield own + price * noise.of_tiling[tiling], tiling

    def _cost(self, unit: Unit, precision: NumberFormat, tiling: Tiling | None) -> float:
        if tiling is None:
            return self._prices.unit(unit, precision) + self._penalties[unit, precision]
        own = tiling.cost + self._prices.transposes(unit, precision)
        return own + self._penalties[unit, tiling.products]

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
