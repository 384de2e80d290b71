"""QNNPACK's plans: every layer with a fast kernel is quantized, and the most sensitive revert."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

from torch.fx import GraphModule, Node

from deploykit.backends.faults import backend_faults
from deploykit.backends.interface import Ladder, Plan, PlanSpace
from deploykit.backends.qnnpack.kernels import Costs
from deploykit.backends.qnnpack.qconfigs import ModelQConfigs
from deploykit.backends.qnnpack.quantize import default_qconfig, is_dynamic, precision_of, quantized
from deploykit.backends.qnnpack.sensitivity import solo_sqnr_db
from deploykit.backends.qnnpack.translate import has_int8_form
from deploykit.formats.manifest import FloatRegion, PlanSummary
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.formats.plan import KEPT_BY_RECIPE, MethodPlan, PlanMismatchError
from deploykit.graph.linear_maps import LinearMap, multiply_add_shares
from deploykit.graph.nodes import label, stable_names
from deploykit.quantization.restrictions import find_restrictions
from deploykit.verification.judge import Judge
from deploykit.verification.judgement import Judgement

_SLOW = "its int8 kernel is slower on ARM"


class QnnpackPlans(PlanSpace):
    def __init__(
        self,
        graph: GraphModule,
        qconfigs: ModelQConfigs,
        formats: AllowedFormats,
        costs: Costs,
        judge: Judge,
    ) -> None:
        self._graph, self._costs, self._judge = graph, costs, judge
        self._layers, self._reasons = _candidates(graph, qconfigs, layer_format(formats), costs)
        for node, restrictions in find_restrictions(graph, formats, judge.schedule).items():
            for restriction in restrictions:
                if precision_of(self._layers.get(node)) in restriction.barred:
                    del self._layers[node]
                    self._reasons[node] = restriction.reason
        self._names = stable_names(filter(LinearMap.of, graph.graph.nodes))
        self._ladder = Ladder(len(self._layers) + 1, self._rung)

    def ladders(self, need_db: float, formats: AllowedFormats) -> Iterator[Sequence[Plan]]:
        yield [self._ladder[-1]] if need_db == math.inf else self._ladder

    def replay(self, stored: MethodPlan) -> Plan:
        possible = {name: precision_of(self._layers.get(it)) for it, name in self._names.items()}
        for name in sorted({*possible, *stored.formats}):
            if name not in possible or stored.formats.get(name) not in (possible[name], "fp32"):
                raise PlanMismatchError(f"the layer {name} differs")
        reverted = (node for node in self._layers if stored.formats[self._names[node]] == "fp32")
        return self._plan(dict.fromkeys(reverted, KEPT_BY_RECIPE))

    @cached_property
    def _alone_db(self) -> dict[Node, float]:
        return solo_sqnr_db(self._graph, self._layers, self._judge.calls[0])

    def _rung(self, count: int) -> Plan:
        alone = self._alone_db if count else {}
        reverted = sorted(alone, key=alone.__getitem__)[:count]
        return self._plan({it: f"in int8, it alone leaves {alone[it]:.0f} dB" for it in reverted})

    def _plan(self, reverted: dict[Node, str]) -> Plan:
        """`reverted` has the reason for each layer that stays in float."""
        kept = [node for node in self._layers if node not in reverted]
        precisions = dict.fromkeys(self._graph.graph.nodes, NumberFormat.FP32)
        precisions |= {node: precision_of(self._layers[node]) for node in kept}
        reasons = {label(node): reason for node, reason in (self._reasons | reverted).items()}
        regions = tuple(
            FloatRegion(module=name, precision=NumberFormat.FP32, reason=reason)
            for name, reason in reasons.items()
        )
        shares = multiply_add_shares(precisions)
        return Plan(
            self._graph,
            precisions,
            MethodPlan(formats={name: precisions[node] for node, name in self._names.items()}),
            lambda: PlanSummary(layer_precisions=shares, float_regions=regions),
            partial(self._quantized, kept),
            cache(partial(self._simulated, kept)) if kept else None,
            cost=1 + len(reverted),
        )

    def _quantized(self, layers: Collection[Node]) -> GraphModule:
        qconfig_of = {node: self._layers[node] for node in layers}
        return quantized(self._graph, qconfig_of, self._costs, self._judge.schedule.calibration())

    def _simulated(self, layers: Collection[Node]) -> Judgement:
        module = self._quantized(layers)
        with backend_faults():  # This runs QNNPACK's own kernels.
            return self._judge.simulated(module)


def layer_format(formats: AllowedFormats) -> NumberFormat:
    """All the layers that are quantized get one format, the fastest that is allowed."""
    fastest_first = (NumberFormat.INT8, NumberFormat.INT8_DYNAMIC, NumberFormat.FP32)
    return next(precision for precision in fastest_first if precision in formats)


def _candidates(
    graph: GraphModule, qconfigs: ModelQConfigs, precision: NumberFormat, costs: Costs
) -> tuple[dict[Node, Any], dict[Node, str]]:
    """Returns the qconfig of each layer to quantize, and why other nodes stay in float."""
    layers: dict[Node, Any] = {}
    reasons: dict[Node, str] = {}
    for node in graph.graph.nodes if precision.quantizes_weights else ():
        layer = LinearMap.of(node)
        if layer is None:
            if precision is NumberFormat.INT8 and costs.is_slow_in_int8(node):
                reasons[node] = _SLOW
        elif (usual := default_qconfig(layer, precision)) and has_int8_form(node):
            wanted = qconfigs.qconfig(node, usual)
            if wanted is None:
                reasons[node] = "the model's stubs or qconfig leave it out"
            elif layer.is_depthwise and costs.is_slow_in_int8(node):
                reasons[node] = _SLOW
            else:
                layers[node] = usual if is_dynamic(usual) else wanted
    return layers, reasons
