"""The plans for one calibrated graph: ladders on which the price of error rises."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from torch.fx import GraphModule, Node

from deploykit.backends.interface import Ladder, Plan
from deploykit.backends.xnnpack.kernels.cost import Cpu
from deploykit.backends.xnnpack.kernels.units import Unit, find_units
from deploykit.backends.xnnpack.lowering.quantize import apply_plan
from deploykit.backends.xnnpack.planning.kernels import Kernel, Kernels
from deploykit.backends.xnnpack.planning.planner import Planner
from deploykit.backends.xnnpack.planning.prices import Prices
from deploykit.backends.xnnpack.planning.regions import float_regions
from deploykit.backends.xnnpack.planning.sensitivity import Noise, estimate_noise
from deploykit.backends.xnnpack.planning.simulator import Simulator
from deploykit.backends.xnnpack.planning.storage import plan_bits, plan_bytes
from deploykit.backends.xnnpack.planning.tile_offers import TileOffers
from deploykit.formats.manifest import PlanSummary
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.formats.plan import MethodPlan, PlanMismatchError
from deploykit.graph.linear_maps import multiply_add_shares, multiply_adds
from deploykit.graph.nodes import FLOAT_ONLY, stable_names
from deploykit.quantization.calibration import Ranges, calibrate, calibrate_sequence
from deploykit.quantization.embeddings import Embeddings
from deploykit.quantization.passes import GPTQ, Passes
from deploykit.quantization.restrictions import ON_ARM, Restriction, find_restrictions
from deploykit.quantization.rounding.int4 import round_layers
from deploykit.quantization.transforms.bases import Equalized
from deploykit.support.progress import step
from deploykit.verification.directions import error_directions
from deploykit.verification.judge import Judge
from deploykit.verification.judgement import Judgement

# The price of error goes from a millionth of the model's cost, where no plan changes, to 10,000
# times that cost, where all is fp32. From one rung to the next it grows by a tenth.
_LOWEST_EXPONENT, _EXPONENTS, _RUNGS = -6, 10, 256
_CALLS_TO_FIND_MASKS = 3  # Where no tensor gets a fixed scale, ranges show only what is a mask.
# Each probed call takes two backward passes. A call with a long input averages over its own parts,
# so fewer are probed as they grow, beyond the size of ResNet-50's.
_PROBED_CALLS, _PROBED_MULTIPLY_ADDS = 3, 1.5e10


@dataclass(frozen=True)
class Setting:
    """What all the variants of one method's graph have in common."""

    cpu: Cpu
    judge: Judge
    is_thorough: bool
    with_winograd: bool  # Whether layers may take Winograd's form.
    barred_from_fp16: set[str] = field(default_factory=set)  # By the names of the kernels.


class Variant:
    def __init__(
        self, graph: Equalized, tables: Embeddings, made_by: MethodPlan, setting: Setting
    ) -> None:
        """`made_by` says which passes gave this graph."""
        self.graph, self.tables, self.made_by, self._setting = graph, tables, made_by, setting
        self._module, self._judge = graph.module, setting.judge
        self._units = find_units(self._module.graph)
        self.names = stable_names(unit.head for unit in self._units)
        self._ranges: Ranges = {}
        self._prices = Prices(self._module.graph, setting.cpu)
        passes = Passes((), self._judge.schedule.distinct_calibration, setting.is_thorough)
        self._tiles = TileOffers(
            self._module,
            self._prices,
            self._ranges,
            passes.samples,
            with_winograd=setting.with_winograd,
        )
        self._ladders: dict[object, tuple[Planner, list[Ladder]]] = {}
        self._noises: dict[object, Noise] = {}
        self._judgements: dict[object, Judgement] = {}
        self._kernels: dict[str, Kernels] = {}  # By the key of their plan.

    def ladders(self, formats: AllowedFormats) -> list[Ladder]:
        return self._planned(formats)[1]

    def worth_of_exact_inputs(self, formats: AllowedFormats, need_db: float) -> dict[Node, float]:
        """Estimates the cost that would be saved if quantizing each tensor caused no error."""
        planner, (ladder, *_) = self._planned(formats)
        passing = (rung for rung, plan in ladder.made.items() if self._passed(plan, need_db))
        price, worth = _price(planner, min(passing, default=_RUNGS - 1)), dict[Node, float]()
        for (unit, precision), share in self._noise(planner).of_unit.items() if price else ():
            if precision is NumberFormat.INT8_DYNAMIC and unit.inputs:
                worth[unit.inputs[0]] = worth.get(unit.inputs[0], 0) + price * share
        return worth

    def replay(self, formats: AllowedFormats) -> Plan:
        """Returns the plan that `made_by` holds."""
        stored = self.made_by.formats
        if differing := sorted(stored.keys() ^ set(self.names.values())):
            raise PlanMismatchError(f"only one of the two has the kernel {differing[0]}")
        planner = self._planner(formats, None)
        plan = {unit: stored[self.names[unit.head]] for unit in self._units}
        for unit, precision in plan.items():
            if precision not in (choices := planner.possible[unit]).precisions:
                reason = choices.restriction or "its weights or its values do not suit that format"
                raise PlanMismatchError(
                    f"{self.names[unit.head]} cannot be {precision}, as {reason}"
                )
        named = {self.names[unit.head]: unit for unit in self._units}
        forms = {named[name]: form for name, form in self.made_by.forms.items() if name in named}
        tiled = self._tiles.replayed(planner.possible, forms)
        if unfit := [name for name in self.made_by.forms if named.get(name) not in tiled]:
            raise PlanMismatchError(f"{unfit[0]} cannot take that form")
        return self._plan(Kernels({it: Kernel.plain(plan[it]) for it in plan} | tiled), planner)

    def _planned(self, formats: AllowedFormats) -> tuple[Planner, list[Ladder]]:
        barred = frozenset(self._setting.barred_from_fp16)
        if (formats, barred) not in self._ladders:
            planner = self._planner(formats, self._tiles)
            ladders = [
                Ladder(_RUNGS + 1, partial(self._rung, each, planner))
                for each in (planner, *_fixed_planners(planner))
            ]
            self._ladders[formats, barred] = planner, ladders
        return self._ladders[formats, barred]

    def _planner(self, formats: AllowedFormats, tiles: TileOffers | None) -> Planner:
        if not self._ranges:
            self._ranges.update(self._calibrated(formats))
        restrictions = self._restrictions(formats, self._setting.barred_from_fp16)
        return Planner(self._units, self._ranges, self._prices, formats, restrictions, tiles)

    def _calibrated(self, formats: AllowedFormats) -> Ranges:
        schedule = self._judge.schedule
        with step("Calibrating"):
            if schedule.sequence:
                return calibrate_sequence(self._module, schedule.calibration())
            most = _CALLS_TO_FIND_MASKS if formats.keeps_activations else None
            return calibrate(self._module, islice(schedule.calibration(), most))

    def _restrictions(
        self, formats: AllowedFormats, barred: Collection[str]
    ) -> dict[Node, list[Restriction]]:
        found = find_restrictions(self._module, formats, self._judge.schedule)
        for node in (node for node, name in self.names.items() if name in barred):
            found.setdefault(node, []).append(ON_ARM)
        return found

    def _rung(self, own: Planner, planner: Planner, rung: int) -> Plan:
        """`own` makes the plan, and `planner`, which may know more formats, says what it costs."""
        if rung == _RUNGS:
            return self._plan(Kernels.in_fp32(self._units), planner)
        price = _price(own, rung)
        return self._plan(own.plan(self._noise(planner), price) if rung else own.cheapest, planner)

    def _plan(self, plan: Kernels, planner: Planner) -> Plan:
        formats, names = plan.formats, self.names

        def quantize() -> GraphModule:
            self._round_to_4_bits([unit for unit in formats if formats[unit] is NumberFormat.INT4])
            # Weights that several methods share must stay whole in all of them.
            pieces = (lambda _: 1) if planner.formats.shared else self._setting.cpu.pieces
            return apply_plan(*plan.expanded(self._module, self._ranges), pieces)

        chosen = {
            "formats": {names[unit.head]: precision for unit, precision in formats.items()},
            "forms": {names[unit.head]: kernel.form for unit, kernel in plan.tiled.items()},
        }
        is_exact = set(formats.values()) <= {NumberFormat.FP32} and not plan.tiled
        sizes = self._prices.bytes
        growth = (
            sizes(unit, it) - sizes(unit, it._replace(tiling=None))
            for unit, it in plan.tiled.items()
        )
        made = Plan(
            self._module,
            {unit.output: precision for unit, precision in formats.items()},
            self.made_by.model_copy(update=chosen),
            partial(self._summary, plan, planner),
            quantize,
            None if is_exact else partial(self._simulated, plan, planner),
            planner.cost(plan),
            plan_bytes(self._module, formats, planner.formats) + sum(growth),
            {**plan_bits(formats, planner.formats), **self.tables.bits},
            in_fp16=[unit.output for unit, kernel in plan.of.items() if kernel.computes_in_fp16],
        )
        self._kernels[made.key] = plan
        return made

    def _simulated(self, plan: Kernels, planner: Planner) -> Judgement:
        """The cheapest plan gets every call, which shows the calls that are most fragile."""
        if plan.key not in self._judgements:
            if NumberFormat.INT4 in plan.formats.values():
                self._round_to_4_bits(planner.units_with(NumberFormat.INT4))
            run, hasty = Simulator(self._module, plan, self._ranges).run, plan != planner.cheapest
            self._judgements[plan.key] = self._judge.simulated(self._module, run, hasty=hasty)
        return self._judgements[plan.key]

    def _passed(self, plan: Plan, need_db: float) -> bool:
        known = self._judgements.get(self._kernels[plan.key].key)
        return plan.is_exact or (known is not None and known.headroom_db >= need_db)

    def _noise(self, planner: Planner) -> Noise:
        if (key := _optional_kernels(planner)) not in self._noises:
            self._round_to_4_bits(planner.units_with(NumberFormat.INT4))
            cheapest = self._simulated(planner.cheapest, planner)
            probes = map(self._judge.schedule.standalone, self._probes(cheapest.fragile_calls))
            with step("Estimating what each rounding does to the outputs"):
                self._noises[key] = estimate_noise(
                    self._module,
                    self._units,
                    planner.offers,
                    self._ranges,
                    list(probes),
                    error_directions(self._judge, cheapest.collapses),
                    planner.formats,
                    coherent=GPTQ in self.made_by.passes,
                )
        return self._noises[key]

    def _probes(self, fragile_first: tuple[int, ...]) -> list[int]:
        """Takes the calls that are nearest to a floor, and a typical one."""
        count = min(_PROBED_CALLS, _PROBED_MULTIPLY_ADDS / (multiply_adds(self._module) + 1))
        count = max(1, int(count))
        calls = list(fragile_first or (0,))
        if 1 < count < len(calls):
            calls.insert(0, calls.pop(max(len(calls) // 2, count - 1)))
        return sorted(calls[:count])

    def _round_to_4_bits(self, units: Collection[Unit]) -> None:
        # Rounding that is fitted to a placeholder would be worse than none for real inputs.
        schedule = self._judge.schedule
        samples = schedule.calibration if schedule.held_out else None
        round_layers(self._module, [unit.head for unit in units], samples, schedule.rounded)

    def _summary(self, plan: Kernels, planner: Planner) -> PlanSummary:
        units = (unit for unit in plan.formats if not unit.head.meta.get(FLOAT_ONLY))
        layers = {unit.head: plan.formats[unit] for unit in units}
        noise = self._noises.get(_optional_kernels(planner))
        return PlanSummary(
            layer_precisions=multiply_add_shares(layers),
            embedding_precisions=self.tables.precisions,
            float_regions=float_regions(plan, planner, noise),
            equalized=self.graph.layers,
        )


def _optional_kernels(planner: Planner) -> frozenset[object]:
    """Noise is estimated only for the 4-bit layers and the Winograd forms that are on offer."""
    return frozenset(planner.units_with(NumberFormat.INT4)).union(*planner.offers.values())


def _price(planner: Planner, rung: int) -> float:
    return planner.scale * 10 ** (_LOWEST_EXPONENT + _EXPONENTS * rung / _RUNGS) if rung else 0.0


def _fixed_planners(planner: Planner) -> Iterator[Planner]:
    """A price on error can jump over the plan of a fixed precision, so those are offered too."""
    formats = planner.formats
    for named in () if formats.named else sorted(formats.formats - {NumberFormat.FP32}):
        if planner.units_with(named):
            wanted = {named, NumberFormat(named.fallback), NumberFormat.FP32}
            yield planner.restricted(AllowedFormats(formats.formats & wanted, named))
