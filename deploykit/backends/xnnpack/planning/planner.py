"""Chooses a number format for every unit, to minimize cost, conversions and a price on noise."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from heapq import nsmallest

from torch.fx import Graph, Node

from deploykit.backends.xnnpack.kernels.cost import Cpu
from deploykit.backends.xnnpack.kernels.support import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    channels_last_nodes,
    is_mean_of_squares,
)
from deploykit.backends.xnnpack.kernels.units import Kind, Unit
from deploykit.backends.xnnpack.kernels.work import delegated_work, outside_work
from deploykit.backends.xnnpack.planning.eligibility import find_choices
from deploykit.backends.xnnpack.planning.qparams import UnitFormats
from deploykit.backends.xnnpack.planning.sensitivity import Noise
from deploykit.backends.xnnpack.planning.storage import confusable_layers, layer_bytes
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.graph.memo import weight_digest
from deploykit.graph.nodes import elements, is_float, op_name, rank, variable_inputs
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
    before: "_Path | None" = None


class Planner:
    def __init__(
        self,
        graph: Graph,
        units: Sequence[Unit],
        ranges: Ranges,
        cpu: Cpu,
        formats: AllowedFormats,
        restrictions: Mapping[Node, Sequence[Restriction]],
    ) -> None:
        self.units, self.formats = units, formats
        self.choices = find_choices(self.units, ranges, formats.formats, restrictions)
        layers = [unit for unit in self.units if unit.kind is Kind.LINEAR_MAP]
        if NumberFormat.INT8 in formats:
            confusable = confusable_layers((unit.head for unit in layers), formats)
            for unit in (unit for unit in layers if unit.head in confusable):
                self._forbid(unit, NumberFormat.INT8)
        self._cpu = cpu
        self._channels_last = channels_last_nodes(graph)
        self._results = set(filter(is_float, variable_inputs(graph.output_node())))
        self._for_bytes = {
            (unit, precision): formats.byte_price * layer_bytes(unit.head, precision)
            for unit in self.units
            for precision in self.choices[unit].precisions
        }
        self.costs = {key: self._cost(*key) + extra for key, extra in self._for_bytes.items()}
        self._stored = {
            unit: formats.stored_bits(weight_digest(unit.head.all_input_nodes[1]))
            for unit in layers
        }
        self.possible = dict(self.choices)  # These include formats that would not pay.
        if formats.named is not NumberFormat.INT4:
            self._drop_needless_int4()
        self._penalties = {key: self._penalty(*key, formats.named) for key in self.costs}
        self._last_use = {source: unit for unit in self.units for source in unit.inputs}
        self._conversion = cache(self._conversion_cost)

    @cached_property
    def cheapest(self) -> UnitFormats:
        return self.plan()

    @property
    def scale(self) -> float:
        """The most that a plan can cost, as a yardstick for the price of noise."""
        return sum(
            self.costs[unit, NumberFormat.FP32] + self._penalties[unit, NumberFormat.FP32]
            for unit in self.units
        )

    def plan(self, noise: Noise | None = None, price: float = 0.0) -> UnitFormats:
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
        path, precisions = min(beam.values(), key=lambda path: path.total), []
        while path.before is not None:
            precisions.append(path.precision)
            path = path.before
        return dict(zip(self.units, reversed(precisions), strict=True))

    def restricted(self, formats: AllowedFormats) -> "Planner":
        """The planner that these of its formats would give."""
        other = copy.copy(self)
        vars(other).pop("cheapest", None)
        other.choices = {
            unit: replace(
                choices, precisions=tuple(filter(formats.__contains__, choices.precisions))
            )
            for unit, choices in self.choices.items()
        }
        other._penalties = {key: other._penalty(*key, formats.named) for key in self.costs}
        return other

    def cost(self, plan: UnitFormats) -> float:
        """What a plan costs with its conversions and its penalties, but without its bytes."""
        own = (
            self.costs[key] + self._penalties[key] - self._for_bytes[key] for key in plan.items()
        )
        return sum(own) + sum(self._conversion(*each) for each in self._conversions(plan))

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

    def _conversions(self, plan: UnitFormats) -> Iterator[tuple[Node, NumberFormat, NumberFormat]]:
        made_in = {unit.output: precision.activations for unit, precision in plan.items()}
        wanted = [(source, plan[unit].activations) for unit in plan for source in unit.inputs]
        wanted += [(result, NumberFormat.FP32) for result in self._results]
        for tensor, result in dict.fromkeys(wanted):
            if (source := made_in.get(tensor, NumberFormat.FP32)) is not result:
                yield tensor, source, result

    def _extensions(
        self, unit: Unit, live: list[Node], beam: dict[State, _Path], noise: Noise, price: float
    ) -> Iterator[tuple[list[Formats], _Path]]:
        positions = [live.index(source) for source in unit.inputs]
        for precision in self.choices[unit].precisions:
            activations = precision.activations
            own = self.costs[unit, precision] + self._penalties[unit, precision]
            own += price * noise.of_unit[unit, precision]
            if unit.output in self._results and activations is not NumberFormat.FP32:
                own += self._conversion(unit.output, activations, NumberFormat.FP32)
            for state, path in beam.items():
                formats, total = list(state), path.total + own
                for position in positions:
                    if activations not in formats[position]:
                        tensor = live[position]
                        total += self._conversion(tensor, formats[position][0], activations)
                        total += price * noise.of_tensor[tensor, activations]
                        formats[position] += (activations,)
                yield formats, _Path(total, precision, path)

    def _conversion_cost(self, tensor: Node, source: NumberFormat, result: NumberFormat) -> float:
        cost, sides = self._cpu.conversion(tensor, source, result), (source, result)
        leaves_delegate = NumberFormat.INT8 not in sides
        if leaves_delegate and tensor in self._channels_last and tensor not in self._results:
            cost += sum(self._cpu.stream("transpose", elements(tensor), side) for side in sides)
        return cost

    def _cost(self, unit: Unit, precision: NumberFormat) -> float:
        cpu, head = self._cpu, unit.head
        if unit.kind is Kind.OUTSIDE:
            return cpu.cost(outside_work(head)) + cpu.partition_cost
        if precision is NumberFormat.INT8 and unit.kind in (Kind.TABLE, Kind.GATED_TABLE):
            return cpu.stream("table", elements(head), precision)
        if precision is NumberFormat.FP32 and all(map(is_mean_of_squares, head.users)):
            return 0.0  # Fused into the mean.
        fuses_clamp = unit.kind is Kind.LINEAR_MAP or precision is NumberFormat.INT8
        kernels = (head,) if fuses_clamp else unit.nodes
        cost = sum(
            cpu.cost(delegated_work(node, channels_last=node in self._channels_last), precision)
            for node in kernels
        )
        if precision is NumberFormat.FP16 and is_mean_of_squares(head):
            cost += cpu.stream("clamp", elements(unit.inputs[0]), precision)
        if op_name(head) in (*CHANNELS_LAST, *CHANNELS_FIRST):
            wanted = op_name(head) in CHANNELS_LAST
            for source in unit.inputs:
                if rank(source) == 4 and (source in self._channels_last) != wanted:
                    cost += cpu.stream("transpose", elements(source), precision.activations)
        return cost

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
        in_fp32 = self.costs[unit, NumberFormat.FP32] + self._cpu.partition_cost
        return _DISOBEDIENCE * steps * in_fp32
