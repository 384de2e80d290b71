"""Quantizes every layer that has a fast kernel, then reverts layers until accuracy is met."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule, Node

from deploykit.backends.faults import backend_faults
from deploykit.backends.interface import Plan
from deploykit.backends.qnnpack.kernels import Costs
from deploykit.backends.qnnpack.qconfigs import ModelQConfigs
from deploykit.backends.qnnpack.quantize import default_qconfig, is_dynamic, precision_of, quantized
from deploykit.backends.qnnpack.sensitivity import solo_sqnr_db
from deploykit.backends.qnnpack.translate import has_int8_form
from deploykit.backends.restrictions import Restriction
from deploykit.formats.manifest import FloatRegion, PlanSummary
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.judge import Judge
from deploykit.graph.linear_maps import LinearMap, multiply_add_shares
from deploykit.graph.nodes import label
from deploykit.support.progress import step

_SLOW = "its int8 kernel is slower on ARM"


def find_plan(
    graph: GraphModule,
    qconfigs: ModelQConfigs,
    precision: NumberFormat,
    restrictions: Mapping[Node, Sequence[Restriction]],
    costs: Costs,
    judge: Judge,
    margin_db: float,
) -> Plan:
    layers, reasons = _candidates(graph, qconfigs, precision, costs)
    for node in list(layers):
        barring = (
            it for it in restrictions.get(node, ()) if precision_of(layers[node]) in it.barred
        )
        if restriction := next(barring, None):
            del layers[node]
            reasons[node] = restriction.reason

    def quantize(chosen: list[Node]) -> GraphModule:
        qconfig_of = {node: layers[node] for node in chosen}
        return quantized(graph, qconfig_of, costs, judge.schedule.calibration())

    def passes(chosen: list[Node]) -> bool:
        module = quantize(chosen)
        with backend_faults():  # This runs QNNPACK's own kernels.
            return not judge.of_module(module, margin_db, hasty=True).problem

    kept = list(layers)
    with step("Quantizing"):
        too_coarse = kept and not passes(kept)
    if too_coarse:
        with step("Finding the layers that must stay in float"):
            alone = solo_sqnr_db(graph, layers, judge.calls[0])
            ranked = sorted(layers, key=lambda node: -alone[node])
            good, bad = 0, len(ranked)
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if passes(ranked[:middle]) else (good, middle)
        kept = ranked[:good]
        for node in ranked[good:]:
            reasons[node] = f"in int8, it alone leaves {alone[node]:.0f} dB"
    precisions = dict.fromkeys(graph.graph.nodes, NumberFormat.FP32)
    precisions |= {node: precision_of(layers[node]) for node in kept}
    regions = tuple(
        FloatRegion(module=name, precision=NumberFormat.FP32, reason=reason)
        for name, reason in {label(node): reason for node, reason in reasons.items()}.items()
    )
    summary = PlanSummary(layer_precisions=multiply_add_shares(precisions), float_regions=regions)
    return Plan(graph, precisions, summary, partial(quantize, kept))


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
