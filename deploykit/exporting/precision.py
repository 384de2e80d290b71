"""Finds the cheapest mix of precisions that meets the accuracy floor."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule

from deploykit.artifact import FloatRegion
from deploykit.backends.xnnpack.grids import Plan
from deploykit.backends.xnnpack.modes import Mode
from deploykit.backends.xnnpack.planner import Planner
from deploykit.backends.xnnpack.quantize import apply_plan, quantized
from deploykit.backends.xnnpack.ranges import Ranges
from deploykit.backends.xnnpack.sensitivity import Noise, estimate_noise
from deploykit.backends.xnnpack.simulate import Simulator
from deploykit.backends.xnnpack.units import Kind, Unit
from deploykit.exporting.collapse import MIN_SLICE_SQNR_DB
from deploykit.exporting.judge import Judge, Judgement
from deploykit.graph.linear_maps import multiply_add_shares
from deploykit.graph.nodes import FLOAT_ONLY, label
from deploykit.progress import Note, log, step

# The price of noise, as powers of ten of the model's cost, and how often that range is halved.
_PRICE_EXPONENTS, _HALVINGS = (-6.0, 4.0), 8
_SENSITIVITY_SAMPLES = 3


@dataclass(frozen=True)
class Choice:
    module: GraphModule  # Ready to be lowered.
    plan: Plan
    float_regions: tuple[FloatRegion, ...]
    cheaper_plan_problem: str | None

    def layer_precisions(self) -> dict[str, float]:
        weighted = (it for it in self.plan if not it.head.meta.get(FLOAT_ONLY))
        return multiply_add_shares({it.head: self.plan[it].value for it in weighted})


class PrecisionSearch:
    def __init__(self, module: GraphModule, ranges: Ranges, planner: Planner, judge: Judge) -> None:
        self._module, self._ranges, self._planner, self._judge = module, ranges, planner, judge
        self._cheapest = planner.plan()
        self._noise: Noise | None = None
        self._judgements: dict[float, Judgement] = {}

    def judge_cheapest(self, margin_db: float) -> Judgement:
        if margin_db not in self._judgements:
            self._judgements[margin_db] = self._simulate(self._cheapest, margin_db)
        return self._judgements[margin_db]

    def choose(self, margin_db: float) -> Choice:
        """The margin covers what differs between this simulation, the device and unseen inputs."""
        plan, judgement, problem = self._cheapest, self.judge_cheapest(margin_db), None
        if judgement.problem:
            with step("Finding the layers that must stay in float") as note:
                self._noise = self._noise or self._estimate_noise(judgement)
                plan, problem = self._bisect(self._noise, margin_db, note)
        module = apply_plan(self._module, plan, self._ranges)
        return Choice(module, plan, self._float_regions(plan), problem)

    def _bisect(self, noise: Noise, margin_db: float, note: Note) -> tuple[Plan, str | None]:
        """The cheapest plan that passes, and the problem of the dearest one that does not."""
        best: Plan = dict.fromkeys(self._planner.units, Mode.FP32)
        nearest = self.judge_cheapest(margin_db).problem
        problems = {tuple(self._cheapest.values()): nearest, tuple(best.values()): None}
        low, high = _PRICE_EXPONENTS
        for done in range(_HALVINGS):
            note(f"plan {done + 1} of {_HALVINGS}")
            middle = (low + high) / 2
            plan = self._planner.plan(noise, self._planner.scale * 10**middle)
            modes = tuple(plan.values())
            if modes not in problems:
                problems[modes] = self._simulate(plan, margin_db, hasty=True).problem
            if problems[modes]:
                nearest, low = problems[modes], middle
            else:
                best, high = plan, middle
        return best, nearest

    def _simulate(self, plan: Plan, margin_db: float, *, hasty: bool = False) -> Judgement:
        module = quantized(self._module, plan, self._ranges)
        judgement = self._judge.of_module(module, margin_db, run=Simulator(module).run, hasty=hasty)
        modes = {mode.value: count for mode, count in Counter(plan.values()).items()}
        log.debug(
            "Simulated %s: %.1f dB, %s", modes, judgement.sqnr_db, judgement.problem or "enough"
        )
        return judgement

    def _estimate_noise(self, judgement: Judgement) -> Noise:
        def weigh(values: Tensor, output: int | None) -> Tensor:
            weights = torch.full_like(values, _inverse_allowance(values, self._judge.min_sqnr_db))
            lost = [it for index, it in judgement.collapses if index == output]
            for it in lost:
                weights[it.index] += _inverse_allowance(values[it.index], MIN_SLICE_SQNR_DB) / len(
                    lost
                )
            return weights

        samples = self._judge.calls[: min(_SENSITIVITY_SAMPLES, self._judge.distinct_calls)]
        return estimate_noise(self._module, self._planner.units, self._ranges, samples, weigh)

    def _float_regions(self, plan: Plan) -> tuple[FloatRegion, ...]:
        """The most sensitive layers first."""
        found: dict[str, tuple[float, FloatRegion]] = {}
        for unit, mode in plan.items():
            name, reason = label(unit.head), self._reason(unit, mode)
            if reason and (unit.kind is Kind.LINEAR_MAP or name not in found):
                share, text = reason
                found[name] = share, FloatRegion(module=name, precision=mode.value, reason=text)
        return tuple(region for _, region in sorted(found.values(), key=lambda it: -it[0]))

    def _reason(self, unit: Unit, mode: Mode) -> tuple[float, str] | None:
        """With the share of the allowed error that is avoided."""
        restriction, wanted = self._planner.choices[unit].restriction, self._cheapest[unit]
        if restriction and unit.kind is not Kind.OUTSIDE:
            return 0.0, restriction
        demoted = mode is not wanted and mode is not Mode.INT8 and wanted is not Mode.FP32
        if (
            unit.kind is not Kind.LINEAR_MAP
            or not demoted
            or unit.head.meta.get(FLOAT_ONLY)
            or self._noise is None
        ):
            return None
        noise, possible = self._noise, self._planner.choices[unit].modes
        shares = {
            it: noise.of_unit[unit, it] + noise.of_tensor[unit.inputs[0], it.storage]
            for it in (wanted, Mode.DYNAMIC)
            if it is not mode and it in possible
        }
        others = "".join(f", in {it} {shares[it]:.0%}" for it in shares if it is not wanted)
        said = f"in {wanted} it would cause {shares[wanted]:.0%} of the error allowed{others}"
        return shares[wanted], said


def _inverse_allowance(values: Tensor, floor_db: float) -> float:
    ordinary = values[values.abs() < torch.finfo().max / 2]
    energy = ordinary.double().square().sum().item()
    return min(1e30, 10 ** (min(floor_db, 200) / 10) / energy) if energy else 0.0
