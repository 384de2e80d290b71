"""A closer search for a plan, which knows what each rounding does to each verifying call."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property

from torch.fx import Node

from deploykit.backends.interface import Plan
from deploykit.backends.xnnpack.qparams import UnitFormats
from deploykit.backends.xnnpack.search import PrecisionSearch
from deploykit.backends.xnnpack.sensitivity import Noise, Weigh, estimate_noise
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.tally import Judgement
from deploykit.graph.linear_maps import multiply_adds
from deploykit.support.progress import Note

_MOST_CALLS, _FORECASTS, _MOST_TRIALS = 12, 8, 12
_MOST_REPEATS, _MULTIPLY_ADDS_PER_CALL = 4, 2e9
# Prices are powers of ten of the model's cost, and move in steps of that exponent.
_FIRST_EXPONENT, _FIRST_STEP, _LAST_STEP = -1.5, 0.4, 0.04
_LEAST_SHARE, _AFTER_FAILURE = 0.2, 1.5

Prices = dict[Noise, float]  # What a plan pays for each estimate of its error.


class WorstCallSearch(PrecisionSearch):
    """Each call has a price of its own on its error, and so have slices that collapse.

    A few fragile tokens may depend on the first layers alone. One price for all errors would keep
    the later layers in float too.
    """

    price = 0.0  # The sum of the latest plan's prices. It is zero if the cheapest plan passed.

    def plan(self, margin_db: float) -> Plan:
        self.price = 0.0
        return super().plan(margin_db)

    def worth_of_exact_readers(self) -> dict[Node, float]:
        """What the latest plan would pay, as a cost, if a tensor's dynamic readers were exact."""
        worth = defaultdict[Node, float](float)
        for (unit, precision), share in (self._noise or Noise()).of_unit.items():
            if precision is NumberFormat.INT8_DYNAMIC and unit.inputs and self.price:
                worth[unit.inputs[0]] += self.price * share
        return worth

    def _cheapest_passing(self, margin_db: float, note: Note) -> tuple[UnitFormats, str | None]:
        estimate, failure = self._planner.estimate, self._judge_cheapest(margin_db)
        trials = {tuple(self._cheapest.values()): (estimate(self._cheapest), failure)}
        best: UnitFormats = dict.fromkeys(self._planner.units, NumberFormat.FP32)

        def problem_of(plan: UnitFormats) -> Judgement | None:
            """A plan that costs no less than the best is not tried, and counts as passing."""
            nonlocal best
            if estimate(plan) >= estimate(best):
                return None
            if (key := tuple(plan.values())) not in trials:
                note(f"plan {len(trials)}")
                trials[key] = estimate(plan), self._simulate(plan, margin_db, hasty=True)
            if (judgement := trials[key][1]).problem:
                return judgement
            best = plan
            return None

        by_call = self._noise_by_call(note)
        prices, floor_db = self._forecast(by_call, margin_db), self._judge.min_sqnr_db + margin_db
        for failed in self._walk(prices, {}, problem_of):
            if failed.collapses and failed.sqnr_db >= floor_db:
                note("the slices that collapse")
                of_slices = self._estimate(
                    failed.last_call, self._weigher(failed.collapses, whole=False)
                )
                spare = 10 ** (min(failed.sqnr_db - floor_db, 10) / 10)
                fixed = {noise: price / spare for noise, price in prices.items()}
                moving = self._forecast({failed.last_call: of_slices}, margin_db)
                # Should these slices mislead, a high enough price still ends in fp32.
                moving |= {noise: price / 100 for noise, price in fixed.items()}
                list(self._walk(moving, fixed, problem_of))
                break
            if failed.worst_call in by_call:
                prices[by_call[failed.worst_call]] *= _AFTER_FAILURE
        for planner in self._fixed_planners():
            problem_of(planner.plan())
        cheaper = (trial for trial in trials.values() if trial[0] < estimate(best))
        return best, max(cheaper, key=lambda trial: trial[0], default=(0, failure))[1].problem

    def _walk(
        self, moving: Prices, fixed: Prices, problem_of: Callable[[UnitFormats], Judgement | None]
    ) -> Iterator[Judgement]:
        """Raises the moving prices after a failure, which it yields, and lowers them otherwise."""
        step, directions = _FIRST_STEP, list[int]()
        while step > _LAST_STEP and len(directions) < _MOST_TRIALS:
            if failed := problem_of(self._plan_at(moving, fixed)):
                yield failed
            directions.append(1 if failed else -1)
            # The steps grow until a passing and a failing plan are known, and then shrink.
            step *= 1.5 if len(set(directions)) == 1 else 0.5
            for noise in moving:
                moving[noise] *= 10 ** (directions[-1] * step)

    def _forecast(self, by_call: dict[int, Noise], margin_db: float) -> Prices:
        """Returns the prices at which these estimates all just stay within what is allowed."""
        exponent, shares = _FIRST_EXPONENT, dict.fromkeys(by_call.values(), 1.0)

        def prices() -> Prices:
            unit = self._planner.scale * 10**exponent / sum(shares.values())
            return {noise: unit * share for noise, share in shares.items()}

        for turn in range(_FORECASTS):
            plan = self._plan_at(prices())
            errors = {noise: self._planner.noise(plan, noise) + 1e-9 for noise in shares}
            shares = {noise: share * math.sqrt(errors[noise]) for noise, share in shares.items()}
            most = max(shares.values())
            shares = {noise: max(share / most, _LEAST_SHARE) for noise, share in shares.items()}
            excess = math.log10(max(errors.values())) + margin_db / 10
            exponent += max(-1.0, min(1.0, excess)) * (1.5 if turn < _FORECASTS / 2 else 0.75)
        return prices()

    def _plan_at(self, *prices: Prices) -> UnitFormats:
        pairs = [pair for each in prices for pair in each.items()]
        self._noise, self.price = Noise(), sum(price for _, price in pairs)
        for noise, price in pairs:
            self._noise.add(noise, price / self.price)
        return self._planner.plan(self._noise, self.price)

    def _noise_by_call(self, note: Note) -> dict[int, Noise]:
        """Covers the first samples, the other sizes, and the example, which is the last call."""
        schedule, found = self._judge.schedule, self._known_calls
        extra = [*range(schedule.first_extra, schedule.distinct), len(schedule.inputs) - 1]
        numbers = sorted({*range(min(schedule.first_extra, _MOST_CALLS - len(extra))), *extra})
        for number in numbers[len(found) :]:
            note(f"call {len(found) + 1} of {len(numbers)}")
            found[number] = self._estimate(number, self._weigher(()))
        return found

    @cached_property
    def _known_calls(self) -> dict[int, Noise]:
        return {}

    def _estimate(self, number: int, weigh: Weigh) -> Noise:
        """Each repeat draws other directions, which steadies the estimate of a small model."""
        units = self._planner.units
        work = multiply_adds(self._module)
        repeats = max(1, min(_MOST_REPEATS, int(_MULTIPLY_ADDS_PER_CALL / (work + 1))))
        calls = [self._judge.schedule.standalone(number)] * repeats
        return estimate_noise(
            self._module,
            units,
            self._ranges,
            calls,
            weigh,
            self._formats,
            coherent=True,
            seed=number,
        )
