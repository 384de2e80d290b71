"""Finds the cheapest mix of precisions that meets the accuracy floor."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice

import torch
from torch import Tensor
from torch.fx import GraphModule

from deploykit.backends.interface import Plan
from deploykit.backends.restrictions import find_restrictions
from deploykit.backends.xnnpack.cost import Cpu
from deploykit.backends.xnnpack.int4 import round_layers
from deploykit.backends.xnnpack.planner import Planner
from deploykit.backends.xnnpack.qparams import UnitFormats
from deploykit.backends.xnnpack.quantize import apply_plan, quantized
from deploykit.backends.xnnpack.ranges import calibrate, calibrate_sequence
from deploykit.backends.xnnpack.sensitivity import Noise, Weigh, estimate_noise
from deploykit.backends.xnnpack.simulate import Simulator
from deploykit.backends.xnnpack.storage import plan_bits, plan_bytes
from deploykit.backends.xnnpack.units import Kind, Unit
from deploykit.formats.manifest import FloatRegion, PlanSummary
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.frontend.collapse import MIN_SLICE_SQNR_DB, Collapse
from deploykit.frontend.judge import Judge
from deploykit.frontend.tally import Judgement
from deploykit.graph.linear_maps import multiply_add_shares
from deploykit.graph.nodes import FLOAT_ONLY, label
from deploykit.support.progress import Note, log, step

# The price of noise, as powers of ten of the model's cost, and how often that range is halved.
_PRICE_EXPONENTS, _HALVINGS = (-6.0, 4.0), 8
_FRAGILE_DB = 10.0  # A call that keeps this much less than every probed one is unlike them.
_CALLS_TO_FIND_MASKS = 3  # Where no tensor gets a fixed scale, ranges show only what is a mask.


class PrecisionSearch:
    def __init__(
        self, module: GraphModule, cpu: Cpu, formats: AllowedFormats, judge: Judge
    ) -> None:
        self._module, self._judge, self._formats = module, judge, formats
        with step("Calibrating"):
            how = calibrate_sequence if judge.schedule.sequence else calibrate
            samples = judge.schedule.calibration
            if formats.keeps_activations and not judge.schedule.sequence:
                self._ranges = calibrate(module, islice(samples(), _CALLS_TO_FIND_MASKS))
            else:
                self._ranges = judge.samples.calibrated.of(module, partial(how, module, samples()))
        restrictions = find_restrictions(module, formats, judge.schedule)
        self._planner = Planner(module, self._ranges, cpu, formats, restrictions)
        in_int4 = [unit.head for unit in self._planner.units_with(NumberFormat.INT4)]
        # Rounding that is fitted to a placeholder would be worse than none for real inputs.
        round_layers(
            module, in_int4, samples if judge.schedule.held_out else None, judge.schedule.rounded
        )
        self._cheapest = self._planner.plan()
        self._noise: Noise | None = None
        self._probes = list(judge.schedule.probes)
        self._judge_cheapest = cache(partial(self._simulate, self._cheapest))

    def cheapest_fails(self, margin_db: float) -> bool:
        return bool(self._judge_cheapest(margin_db).problem)

    def may_cost_less(self, cost: float, margin_db: float) -> bool:
        """Simulates only the most accurate plan below this cost, in place of a whole search."""
        planner, safest = self._planner, self._cheapest
        if planner.estimate(safest) >= cost or not self.cheapest_fails(margin_db):
            return planner.estimate(safest) < cost
        noise = self._first_noise(self._judge_cheapest(margin_db))
        low, high = _PRICE_EXPONENTS
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            if planner.estimate(plan := planner.plan(noise, planner.scale * 10**middle)) < cost:
                safest, low = plan, middle
            else:
                high = middle
        return not self._simulate(safest, margin_db, hasty=True).problem

    def plan(self, margin_db: float) -> Plan:
        plan, judgement, problem = self._cheapest, self._judge_cheapest(margin_db), None
        if judgement.problem:
            with step("Finding the layers that must stay in float") as note:
                plan, problem = self._cheapest_passing(margin_db, note)
        layers = {unit.head: plan[unit] for unit in plan if not unit.head.meta.get(FLOAT_ONLY)}
        summary = PlanSummary(
            layer_precisions=multiply_add_shares(layers),
            float_regions=self._float_regions(plan),
            cheaper_plan_problem=problem,
        )
        quantize = partial(apply_plan, self._module, plan, self._ranges)
        precisions = {unit.output: plan[unit] for unit in plan}
        return Plan(
            self._module,
            precisions,
            summary,
            quantize,
            self._planner.estimate(plan),
            weight_bytes=plan_bytes(self._module, plan, self._formats),
            weight_bits=plan_bits(plan, self._formats),
        )

    def _cheapest_passing(self, margin_db: float, note: Note) -> tuple[UnitFormats, str | None]:
        """Returns the plan, and the problem of the next cheaper one."""
        estimate, failure = self._planner.estimate, self._judge_cheapest(margin_db)
        verdicts = {tuple(self._cheapest.values()): failure}

        def judged(plan: UnitFormats) -> Judgement:
            if (key := tuple(plan.values())) not in verdicts:
                note(f"plan {len(verdicts)}")
                verdicts[key] = self._simulate(plan, margin_db, hasty=True)
            return verdicts[key]

        self._first_noise(failure)
        best, failure = self._bisect(self._planner, judged, failure)
        # The estimate knew nothing of the call that failed, and so may have given up far too much.
        if self._is_unusual(failure):
            self._probes.append(failure.worst_call)
            self._noise = self._estimate_noise(failure)
            again = self._bisect(self._planner, judged, failure)
            best, failure = min((best, failure), again, key=lambda found: estimate(found[0]))
        for planner in self._fixed_planners():
            if estimate(plan := planner.plan()) < estimate(best):
                plan = (
                    self._bisect(planner, judged, failure, best)[0]
                    if judged(plan).problem
                    else plan
                )
                best = min(best, plan, key=estimate)
        return best, failure.problem

    def _fixed_planners(self) -> Iterator[Planner]:
        """A price on noise can jump over the plan of a fixed precision, so those are tried too."""
        for named in () if self._formats.named else sorted(self._formats.formats):
            if named is NumberFormat.INT4 and not self._planner.units_with(named):
                continue
            wanted = {named, NumberFormat(named.fallback), NumberFormat.FP32}
            yield self._planner.restricted(AllowedFormats(self._formats.formats & wanted, named))

    def _first_noise(self, failure: Judgement) -> Noise:
        if not self._noise:
            self._probes += [failure.worst_call] if self._is_unusual(failure) else []
            self._noise = self._estimate_noise(failure)
        return self._noise

    def _is_unusual(self, failure: Judgement) -> bool:
        """Whether a plan failed on a call that is unlike those behind the estimate.

        That is one at another size, the example, or a far more fragile one, such as an input on
        which a classifier is undecided and whose logits are therefore tiny.
        """
        call, reached = failure.worst_call, failure.calls_db
        known = [reached[probe] for probe in self._probes if probe in reached]
        is_fragile = bool(known) and failure.sqnr_db < min(known) - _FRAGILE_DB
        return call not in self._probes and (call >= self._judge.schedule.first_extra or is_fragile)

    def _bisect(
        self,
        planner: Planner,
        judged: Callable[[UnitFormats], Judgement],
        failure: Judgement,
        to_beat: UnitFormats | None = None,
    ) -> tuple[UnitFormats, Judgement]:
        """Returns the cheapest plan that passes, and the failure of the costliest that does not."""
        best = to_beat or dict.fromkeys(planner.units, NumberFormat.FP32)
        low, high = _PRICE_EXPONENTS
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            plan = planner.plan(self._noise, planner.scale * 10**middle)
            if plan == best or (to_beat and planner.estimate(plan) >= planner.estimate(best)):
                high = middle
            elif (judgement := judged(plan)).problem:
                failure, low = judgement, middle
            else:
                best, high = plan, middle
        return best, failure

    def _simulate(self, plan: UnitFormats, margin_db: float, *, hasty: bool = False) -> Judgement:
        module = quantized(self._module, plan, self._ranges)
        judgement = self._judge.of_module(module, margin_db, run=Simulator(module).run, hasty=hasty)
        precisions = {precision.value: count for precision, count in Counter(plan.values()).items()}
        verdict = judgement.problem or "enough"
        log.debug("Simulated %s: %.1f dB, %s", precisions, judgement.sqnr_db, verdict)
        return judgement

    def _estimate_noise(self, judgement: Judgement) -> Noise:
        samples = [self._judge.schedule.standalone(number) for number in self._probes]
        weigh, units = self._weigher(judgement.collapses), self._planner.units
        return estimate_noise(self._module, units, self._ranges, samples, weigh, self._formats)

    def _weigher(self, collapses: Sequence[tuple[int, Collapse]], *, whole: bool = True) -> Weigh:
        """Weighs the errors of these slices, and with `whole` those of the whole outputs too."""

        def weigh(values: Tensor, output: int | None) -> Tensor:
            weights = torch.full_like(values, _inverse_allowance(values, self._judge.min_sqnr_db))
            weights *= whole
            lost = [collapse.index for index, collapse in collapses if index == output]
            for part in lost:
                weights[part] += _inverse_allowance(values[part], MIN_SLICE_SQNR_DB) / len(lost)
            for small in (each for each in self._judge.parts if each.output == output):
                weights[small.index] += _inverse_allowance(
                    values[small.index], self._judge.min_sqnr_db
                )
            return weights

        return weigh

    def _float_regions(self, plan: UnitFormats) -> tuple[FloatRegion, ...]:
        """Lists the layers that did not get their cheapest format, the most sensitive first."""
        found: dict[str, tuple[float, FloatRegion]] = {}
        for unit, precision in plan.items():
            name, reason = label(unit.head), self._reason(unit, precision)
            if reason and (unit.kind is Kind.LINEAR_MAP or name not in found):
                share, text = reason
                region = FloatRegion(module=name, precision=precision.value, reason=text)
                found[name] = (share, region)
        return tuple(region for _, region in sorted(found.values(), key=lambda entry: -entry[0]))

    def _reason(self, unit: Unit, precision: NumberFormat) -> tuple[float, str] | None:
        """Returns the share of the allowed error saved by leaving the cheapest format, and why."""
        restriction, wanted = self._planner.choices[unit].restriction, self._cheapest[unit]
        had_choice = unit.kind is Kind.LINEAR_MAP or not self._formats.keeps_activations
        if restriction and had_choice and unit.kind is not Kind.OUTSIDE:
            return 0.0, restriction
        demoted = precision not in (wanted, NumberFormat.INT8) and wanted is not NumberFormat.FP32
        is_layer = unit.kind is Kind.LINEAR_MAP and not unit.head.meta.get(FLOAT_ONLY)
        if not (is_layer and demoted and self._noise):
            return None
        noise, possible = self._noise, self._planner.choices[unit].precisions
        shares = {
            option: noise.of_unit[unit, option]
            + noise.of_tensor[unit.inputs[0], option.activations]
            for option in (wanted, NumberFormat.INT8_DYNAMIC)
            if option is not precision and option in possible
        }
        others = "".join(
            f", in {other} {shares[other]:,.0%}" for other in shares if other is not wanted
        )
        said = f"in {wanted} it would cause {shares[wanted]:,.0%} of the error allowed{others}"
        return shares[wanted], said


def _inverse_allowance(values: Tensor, floor_db: float) -> float:
    ordinary = values[values.abs() < torch.finfo().max / 2]
    energy = ordinary.double().square().sum().item()
    return min(1e30, 10 ** (min(floor_db, 200) / 10) / energy) if energy else 0.0
