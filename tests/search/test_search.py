"""The search, on made-up tables of plans, against looking at every row."""

import math
import random
from dataclasses import dataclass, field, replace

import pytest

from deploykit.exporting.search.trials import BYTE_PRICES, Budget, Search

OTHER_BYTES = 1234


def exhaustive():
    return Budget(trials=200, simulations=10_000, tolerance=0, least_gain=0, resolution_db=0)


@dataclass(frozen=True)
class Plan:
    key: str
    cost: float
    weight_bytes: float
    simulated_db: float
    simulations: set = field(default_factory=set, compare=False)

    @property
    def is_exact(self):
        return self.simulated_db == math.inf

    @property
    def headroom_db(self):
        self.simulations.update([] if self.is_exact else [self.key])
        return self.simulated_db


@dataclass(frozen=True)
class Trial:
    plans: dict
    size_bytes: float
    problem: str | None = None
    misses: dict = field(default_factory=dict)


@dataclass
class Table:
    """A file has `offsets_db` less headroom than its simulation, and a metric needs `metric_db`."""

    ladders: dict  # By method and by the price of a byte.
    offsets_db: dict
    metric_db: float = -math.inf
    checked: list = field(default_factory=list)

    def verdict(self, plans):
        trial = Trial(dict(plans), OTHER_BYTES + sum(it.weight_bytes for it in plans.values()))
        lacking = {name: self.offsets_db[name] - it.simulated_db for name, it in plans.items()}
        if misses := {name: db for name, db in lacking.items() if db > 0}:
            return replace(trial, problem="it is inexact", misses=misses)
        if any(plan.simulated_db < self.metric_db for plan in plans.values()):
            return replace(trial, problem="the metric drops", misses=dict.fromkeys(plans))
        return trial

    def search(self, budget, need_db=0.0, max_bytes=math.inf):
        def check(plans, limit):
            self.checked.append(dict(plans))
            trial = self.verdict(plans)
            return Trial(trial.plans, trial.size_bytes) if trial.size_bytes > limit else trial

        def ladders(method, need_db, price, earlier):
            return [self.ladders[method][price]]

        return Search(list(self.ladders), ladders, check, budget).run(need_db, max_bytes)

    def valid(self, need_db):
        rows = (it for ladders in self.ladders["m"].values() for each in ladders for it in each)
        passing = (plan for plan in rows if plan.simulated_db >= need_db)
        return [it for plan in passing if not (it := self.verdict({"m": plan})).problem]


def rising(draw, count, start, step):
    values = [start]
    for _ in range(count - 1):
        values.append(values[-1] + draw.uniform(step / 100, step))
    return values


def random_ladders(draw, name, simulations, with_sizes):
    """A higher price on bytes buys, at each level of accuracy, a smaller and costlier plan."""
    found = {price: [] for price in BYTE_PRICES}
    for number in range(1 if with_sizes else draw.randint(1, 4)):
        count = draw.randint(2, 60)
        costs = rising(draw, count, 100 + number * draw.uniform(0, 30), 10)
        decibels = [*rising(draw, count - 1, draw.uniform(-20, 5), 3), math.inf]
        sizes = rising(draw, count, 10_000, 500)
        for level, price in enumerate(BYTE_PRICES):
            rows = enumerate(zip(costs, sizes, decibels, strict=True))
            found[price].append(
                [
                    Plan(
                        f"{name} {number} {level} {at}",
                        cost * (1 + level),
                        size / (1 + level),
                        db,
                        simulations,
                    )
                    for at, (cost, size, db) in rows
                ]
            )
    return found


def random_case(seed):
    draw, simulations = random.Random(seed), set()
    with_sizes = draw.random() < 0.5
    table = Table(
        {"m": random_ladders(draw, "m", simulations, with_sizes)},
        {"m": draw.choice((0, draw.uniform(0, 12)))},
        draw.choice((-math.inf, draw.uniform(0, 30))),
    )
    limits = (
        draw.choice((0, draw.uniform(0, 10))),
        draw.uniform(2500, 16_000) if with_sizes else math.inf,
    )
    return table, limits, simulations


def cost(trial):
    return sum(plan.cost for plan in trial.plans.values())


@pytest.mark.parametrize("seed", range(0, 600, 100))
def test_it_finds_the_cheapest_valid_trial_or_else_the_smallest_for_any_mix_of_limits(seed):
    outcomes = set()
    for table, (need_db, max_bytes), _ in map(random_case, range(seed, seed + 100)):
        found, valid = table.search(exhaustive(), need_db, max_bytes), table.valid(need_db)
        fitting = [trial for trial in valid if trial.size_bytes <= max_bytes]
        assert table.verdict(found.plans).problem is None
        if fitting:
            assert (cost(found), found.size_bytes <= max_bytes) == (min(map(cost, fitting)), True)
        else:
            assert found.size_bytes == min(trial.size_bytes for trial in valid)
        outcomes.add(bool(fitting))
    assert outcomes == {True, False}


@pytest.mark.parametrize("seed", range(0, 600, 100))
def test_no_budget_is_exceeded_and_even_a_small_one_ends_in_a_trial_that_is_exact_enough(seed):
    for number in range(seed, seed + 100):
        (table, (need_db, max_bytes), simulations), draw = (
            random_case(number),
            random.Random(number),
        )
        trials, most = draw.randint(3, 7), draw.randint(0, 30)
        found = table.search(Budget(trials=trials, simulations=most), need_db, max_bytes)
        assert (len(table.checked) <= trials, len(simulations) <= most) == (True, True)
        assert table.verdict(found.plans).problem is None


def test_the_default_budget_comes_close_to_the_cheapest():
    ratios = []
    for table, (need_db, _), _ in map(random_case, range(300)):
        ratios.append(cost(table.search(Budget(), need_db)) / min(map(cost, table.valid(need_db))))
    assert sum(ratios) / len(ratios) < 1.02


def test_a_near_miss_in_one_method_costs_no_other():
    draw = random.Random(0)
    ladders = {name: random_ladders(draw, name, set(), True) for name in ("first", "second")}
    table = Table(ladders, {"first": 0, "second": 5})
    found = table.search(Budget())
    assert len(table.checked) > 1
    assert {plans["first"] for plans in table.checked} == {found.plans["first"]}


EXACT = Plan("exact", 400, 0, math.inf)


def only(item):
    yield item
    raise AssertionError("Making another variant of the graph takes minutes.")


def chosen(graphs):
    search = Search(["m"], lambda *_: graphs, lambda plans, _: Trial(plans, 0), Budget())
    return search.run(0).plans["m"].key


def test_a_ladder_that_cannot_gain_is_never_asked_for():
    assert chosen(only(only([Plan("cheapest", 100, 0, 3), EXACT]))) == "cheapest"


@pytest.mark.parametrize(("cost", "expected"), [(150, "apart"), (250, "merged in fp16")])
def test_another_form_of_the_graph_wins_if_it_passes_more_cheaply(cost, expected):
    merged = [Plan("merged", 100, 0, -3), Plan("merged in fp16", 200, 0, 9), EXACT]
    assert chosen([[merged], only([Plan("apart", cost, 0, 3), EXACT])]) == expected


def test_each_trial_is_announced_with_its_reason_and_what_is_left(caplog):
    rungs = [Plan(str(db), 100 + 10 * db, 0, db) for db in range(20)] + [Plan("", 999, 0, math.inf)]
    with caplog.at_level("INFO", "deploykit"):
        Table({"m": {0.0: [rungs]}}, {"m": 4}).search(Budget())
    assert caplog.messages == [
        "Trial 1, with at most 6 more: the cheapest plan",
        "Trial 2, with at most 5 more: a more exact plan, as it is inexact",
    ]
