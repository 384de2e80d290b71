"""Finds one method's cheapest plan that passes in simulation, by bisecting ladders of plans."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar


class Rung(Protocol):
    """What the search knows about a plan. Only `headroom_db` takes time, as it is simulated."""

    @property
    def key(self) -> str: ...
    @property
    def cost(self) -> float: ...
    @property
    def weight_bytes(self) -> float: ...
    @property
    def is_exact(self) -> bool: ...
    @property
    def headroom_db(self) -> float: ...


Plan = TypeVar("Plan", bound=Rung)


def cheapest_passing(
    graphs: Iterable[Iterable[Sequence[Plan]]],
    passes: Callable[[Plan], bool],
    price: Callable[[Plan], float],
    tolerance: float,
) -> Plan:
    """Takes the ladders of each form of the graph. On a ladder, price and accuracy both rise.

    The first plan of a graph is its cheapest, and that of the first graph the cheapest of all.

    A gain of less than the share `tolerance` is not looked for, and no later ladder is asked for
    once none is possible. Of the plans that passed within that share, the most exact is taken.
    """
    passed: list[Plan] = []
    best: Plan | None = None

    def gains(plan: Plan) -> bool:
        return best is None or price(plan) < price(best) * (1 - tolerance)

    def tried(plan: Plan) -> bool:
        passed.extend([plan] if passes(plan) else [])
        return bool(passed) and passed[-1] is plan

    def promising() -> Iterator[Sequence[Plan]]:
        cheapest: list[Plan] = []
        for ladders in graphs:
            for number, ladder in enumerate(ladders):
                cheapest += [] if number else [ladder[0]]
                yield ladder
                if not gains(cheapest[-1]):
                    break
            if not gains(cheapest[0]):
                return

    for ladder in promising():
        low, high = 0, len(ladder)
        if gains(ladder[0]) and tried(ladder[0]):
            best = ladder[0]
        elif best and gains(ladder[0]):
            # One simulation, of its most exact plan that would gain, can rule out a whole ladder.
            high = bisect_left(ladder, True, lo=1, key=lambda plan: not gains(plan)) - 1
            if not (high and tried(ladder[high])):
                continue
            best = ladder[high]
        while high - low > 1 and gains(ladder[low]):
            middle = (low + high) // 2
            if not tried(ladder[middle]):
                low = middle
                continue
            high, best = middle, min(filter(None, (ladder[middle], best)), key=price)
    assert best is not None  # One of the ladders ends in an exact plan.
    close = (plan for plan in passed if price(plan) <= price(best) * (1 + tolerance))
    return max(close, key=lambda plan: plan.headroom_db)
