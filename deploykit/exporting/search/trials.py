"""Brackets the cheapest program that keeps every limit, within one budget.

Simulation proposes a plan for each method, and a trial then lowers and checks them. A trial that
is too inexact shows how much more its simulation must reach. One that is too large shows what a
file holds beside its weights. Neither is an error, only a row that moves the next proposal.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Generic, Protocol, TypeVar

from deploykit.exporting.search.ladders import Plan, cheapest_passing
from deploykit.support.progress import Note, log, step

# These are cycles for each byte of the file. At the last, only size counts.
BYTE_PRICES = (0.0, 0.3, 5.0, 100.0, 1e7)
_SIZE_SCATTER = 1.1  # By chance, a lower price can give a plan that is this much smaller.
# A miss of known size needs little more than that size. A metric does not say by how much it
# missed, so its error is first halved. Each further miss makes the stride longer.
_FIRST_STRIDE_DB, _BLIND_STRIDE_DB, _STRIDE_GROWTH = 1.0, 6.0, 2.5
_JUST_ABOVE_DB = 1e-6


class Outcome(Protocol):
    @property
    def size_bytes(self) -> int: ...
    @property
    def problem(self) -> str | None: ...
    @property
    def misses(self) -> Mapping[str, float | None]:
        """The methods to blame for `problem`, with the decibels that they lack, if known."""


Trial = TypeVar("Trial", bound=Outcome)
# Takes a method, the headroom that it needs, the price of a byte, and the earlier methods' plans.
# Returns the ladders of each form of the method's graph.
Ladders = Callable[[str, float, float, Mapping[str, Plan]], Iterable[Iterable[Sequence[Plan]]]]


@dataclass
class Budget:
    """What a search may still spend. It counts steps, so no result depends on the clock."""

    trials: int = 7  # This brackets a metric's floor within 2 dB, even 30 dB above the start.
    simulations: int = 48  # For each method. One ladder takes up to nine.
    tolerance: float = 0.015  # A share of the cost that is worth no further simulation.
    least_gain: float = 0.03  # One that is worth no further trial, as costs are only estimates.
    resolution_db: float = 2.0  # Nor is a trial spent on telling apart needs that are closer.


class Search(Generic[Plan, Trial]):
    def __init__(
        self,
        methods: Sequence[str],
        ladders: Ladders[Plan],
        check: Callable[[Mapping[str, Plan], float], Trial],
        budget: Budget,
    ) -> None:
        """`check` gets a size in bytes too. It need not verify a file that is larger."""
        self._methods, self._ladders, self._check, self._budget = methods, ladders, check, budget
        self.simulated: dict[str, dict[str, Plan]] = {name: {} for name in methods}
        self.failures: dict[str, str] = {}  # By method, the latest problem that was blamed on it.
        self.need_db: dict[str, float] = {}  # What the returned trial's plans were chosen for.
        self._tried: set[tuple[str, ...]] = set()
        self._other_bytes, self._number = 0.0, 0

    def run(self, need_db: float, max_bytes: float = math.inf) -> Trial:
        """Returns the cheapest valid trial that it finds.

        If there is none, it returns the smallest that is exact enough, or else the last.
        """
        self._low = dict.fromkeys(self._methods, need_db)  # No plan with less headroom can pass.
        self._stride = dict.fromkeys(self._methods, 0.0)
        if max_bytes == math.inf:
            found = self._bracket(BYTE_PRICES[:1], max_bytes, 0, "the cheapest plan")
        else:
            found = self._bracket(BYTE_PRICES, max_bytes, 1, "the cheapest plan that may fit")
            if not found or found.problem or found.size_bytes > max_bytes:
                self._tried.clear()
                found = self._bracket(BYTE_PRICES[-1:], math.inf, 0, "the smallest plan") or found
        assert found is not None
        return found

    def _bracket(
        self, prices: Sequence[float], max_bytes: float, spared: int, why: str
    ) -> Trial | None:
        """Leaves `spared` trials of the budget. Returns the best trial, or else the last."""
        trial, best, best_cost = None, None, math.inf
        while self._budget.trials > spared:
            if not (
                aims := list(self._aims(bool(best), is_last=self._budget.trials == spared + 1))
            ):
                break
            with step("Choosing the number formats") as note:
                proposals = ((aim, self._proposal(aim, prices, max_bytes, note)) for aim in aims)
                limit = best_cost * (1 - self._budget.least_gain)
                worthy = ((aim, it) for aim, it in proposals if it and _cost(it) < limit)
                aim, plans = next(worthy, ({}, None))
            if plans is None:
                break
            self._budget.trials, self._number = self._budget.trials - 1, self._number + 1
            log.info("Trial %d, with at most %d more: %s", self._number, self._budget.trials, why)
            self._tried.add(_key(plans))
            trial = self._check(plans, max_bytes)
            self._other_bytes = trial.size_bytes - _bytes(plans)
            if trial.size_bytes > max_bytes:
                why = f"a smaller plan, as the last takes {trial.size_bytes / 1e6:.2f} MB"
            elif trial.problem:
                why = f"a more exact plan, as {trial.problem}"
                self.failures |= dict.fromkeys(trial.misses or plans, trial.problem)
                self._learn(plans, trial.misses)
            else:
                best, best_cost, self.need_db = trial, _cost(plans), dict(aim)
                why = "a cheaper plan, between the last that passed and the last that failed"
        return best or trial

    def _aims(self, has_best: bool, *, is_last: bool) -> Iterator[Mapping[str, float]]:
        """Yields the headroom to plan for. The later ones serve if the first gives nothing."""
        spans = self._stride
        if has_best:  # The open range is halved.
            spans = {name: self._open_db(name) / 2 for name in self._methods}
            if 2 * max(spans.values()) <= self._budget.resolution_db:
                return
        elif is_last and self._number:
            yield dict.fromkeys(self._methods, math.inf)
        for share in (1, 0.5, 0) if any(spans.values()) else (0,):
            yield {name: low + share * spans[name] for name, low in self._low.items()}

    def _open_db(self, method: str) -> float:
        low, high = self._low[method], self.need_db[method]
        return max(0.0, high - low) if math.isfinite(low + high) else 0.0

    def _learn(self, plans: Mapping[str, Plan], misses: Mapping[str, float | None]) -> None:
        """Corrects the simulation of the methods at fault, and of no others."""
        for name, missed_db in misses.items():
            self._low[name] = plans[name].headroom_db + max(missed_db or 0, _JUST_ABOVE_DB)
            least_db = _BLIND_STRIDE_DB if missed_db is None else _FIRST_STRIDE_DB
            self._stride[name] = max(least_db, _STRIDE_GROWTH * self._stride[name])

    def _proposal(
        self, aim: Mapping[str, float], prices: Sequence[float], max_bytes: float, note: Note
    ) -> dict[str, Plan] | None:
        """Returns the plans of the lowest price at which they may fit, unless they were tried."""
        room = max_bytes - self._other_bytes

        def at(price: float, most_bytes: float) -> dict[str, Plan] | None:
            # A plan only grows on its way up a ladder, so the first ones can rule a price out.
            if most_bytes < math.inf and _bytes(self._plans(aim, price, None)) > most_bytes:
                return None
            plans = self._plans(aim, price, note)
            return plans if _bytes(plans) <= most_bytes else None

        for number, price in enumerate(prices):
            if number == 1 and not at(prices[-1], room * _SIZE_SCATTER):
                break
            if (plans := at(price, room)) and _key(plans) not in self._tried:
                return plans
        return None

    def _plans(self, aim: Mapping[str, float], price: float, note: Note | None) -> dict[str, Plan]:
        """Plans the methods in turn. Without `note`, each gets its cheapest plan unsimulated."""
        plans: dict[str, Plan] = {}
        for name in self._methods:
            graphs = self._ladders(name, aim[name], price, plans)
            if note is None:
                plans[name] = next(chain.from_iterable(graphs))[0]
                continue
            plans[name] = cheapest_passing(
                graphs,
                lambda plan, name=name: self._passes(name, plan, aim[name], note),  # type: ignore[misc]
                lambda plan: plan.cost + price * plan.weight_bytes,
                self._budget.tolerance,
            )
        return plans

    def _passes(self, method: str, plan: Plan, need_db: float, note: Note) -> bool:
        known, most = self.simulated[method], self._budget.simulations
        if not plan.is_exact and plan.key not in known:
            if len(known) >= most:
                return False
            known[plan.key] = plan
            note(f"simulation {len(known)} of at most {most} for {method}")
        return plan.headroom_db >= need_db


def _key(plans: Mapping[str, Plan]) -> tuple[str, ...]:
    return tuple(plan.key for plan in plans.values())


def _cost(plans: Mapping[str, Plan]) -> float:
    return sum(plan.cost for plan in plans.values())


def _bytes(plans: Mapping[str, Plan]) -> float:
    return sum(plan.weight_bytes for plan in plans.values())
