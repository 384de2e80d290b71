"""Chooses between a graph and its equalized twins, by the cheapest plan that passes on each."""

from dataclasses import replace
from functools import cached_property

from torch.fx import GraphModule

from deploykit.backends.interface import Plan
from deploykit.backends.xnnpack.cost import Cpu
from deploykit.backends.xnnpack.equalize import Equalized, equalize
from deploykit.backends.xnnpack.search import PrecisionSearch
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.frontend.judge import Judge
from deploykit.support.progress import step


def may_change_weights(formats: AllowedFormats, judge: Judge) -> bool:
    """Whether weights may be fitted to the data, of which there must be some.

    Shared weights must stay alike, and 4-bit rounding weighs outlier channels by itself.
    """
    only_weights = NumberFormat.INT4 in formats and formats.keeps_activations
    has_data = judge.schedule.held_out
    return has_data and formats.quantizes_weights and not (formats.shared or only_weights)


class EqualizingSearch:
    def __init__(
        self, module: GraphModule, cpu: Cpu, formats: AllowedFormats, judge: Judge
    ) -> None:
        self._plain, self._cpu, self._formats, self._judge = Equalized(module), cpu, formats, judge
        self._searches: dict[Equalized, PrecisionSearch] = {}

    def plan(self, margin_db: float) -> Plan:
        """The most equalized graph is searched in full, and the next only if it may do better."""
        graphs = [self._plain]
        may_change = may_change_weights(self._formats, self._judge)
        if may_change and self._search(self._plain).cheapest_fails(margin_db):
            graphs += self._twins
        best = self._plan(graphs.pop(), margin_db)
        assert best.cost is not None
        if graphs and self._search(graphs[-1]).may_cost_less(best.cost, margin_db):
            return min(best, self._plan(graphs[-1], margin_db), key=lambda plan: plan.cost or 0.0)
        return best

    def may_cost_less(self, cost: float, margin_db: float) -> bool:
        """Tries one plan below this cost, on the most equalized graph."""
        return self._search([self._plain, *self._twins][-1]).may_cost_less(cost, margin_db)

    @cached_property
    def _twins(self) -> list[Equalized]:
        with step("Evening out outlier channels"):
            return equalize(self._plain.module, self._judge.schedule.calibration())

    def _search(self, graph: Equalized) -> PrecisionSearch:
        if graph not in self._searches:
            search = PrecisionSearch(graph.module, self._cpu, self._formats, self._judge)
            self._searches[graph] = search
        return self._searches[graph]

    def _plan(self, graph: Equalized, margin_db: float) -> Plan:
        plan = self._search(graph).plan(margin_db)
        return replace(plan, summary=plan.summary.model_copy(update={"equalized": graph.layers}))
