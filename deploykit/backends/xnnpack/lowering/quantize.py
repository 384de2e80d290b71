"""Carries out a plan: PT2E inserts the static int8 ops, and a second pass the fp16 casts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver, PlaceholderObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import (
    FixedQParamsQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from deploykit.backends.faults import backend_faults
from deploykit.backends.xnnpack.kernels.units import Kind, Unit
from deploykit.backends.xnnpack.lowering.dynamic_layers import (
    quantize_in_pieces,
    quantize_on_each_call,
)
from deploykit.backends.xnnpack.lowering.dynamic_layout import (
    CHANNELS_TO_MOVE,
    exposed_convolutions,
    transpose_exposed_inputs,
)
from deploykit.backends.xnnpack.lowering.half import HALF, cast_to_half
from deploykit.backends.xnnpack.lowering.partitioner import INT8
from deploykit.backends.xnnpack.lowering.shielding import note_places, shield_dequantized
from deploykit.backends.xnnpack.planning.qparams import UnitFormats, assign_qparams
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.builder import Builder, copy_module, erase_if_unused
from deploykit.graph.linear_maps import LinearMap, per_channel, swap_channels
from deploykit.graph.nodes import constant, is_float
from deploykit.graph.quantized import QuantizedWeight
from deploykit.quantization.calibration import QParams, Ranges
from deploykit.quantization.int8 import ROUNDED, has_one_scale, weight_scales
from deploykit.quantization.rounding.int4 import IN_INT4

Pieces = Callable[[Node], int]
_DYNAMIC = (NumberFormat.INT8_DYNAMIC, NumberFormat.INT4)
_DYNAMIC_INPUT = QuantizationSpec(
    dtype=torch.int8,
    quant_min=-128,
    quant_max=127,
    qscheme=torch.per_tensor_affine,
    is_dynamic=True,
    observer_or_fake_quant_ctr=PlaceholderObserver.with_args(eps=2.0**-23),
)


def apply_plan(
    module: GraphModule, plan: UnitFormats, ranges: Ranges, pieces: Pieces = lambda _: 1
) -> GraphModule:
    """Returns a new module that carries out the plan and is ready to be lowered.

    `pieces` says into how many layers a dynamic int8 Linear is split.
    """
    result = _quantized(module, plan, ranges, pieces)
    shield_dequantized(result)
    if NumberFormat.FP16 in plan.values():
        cast_to_half(result)
    transpose_exposed_inputs(result)
    return copy_module(result)  # Otherwise the fp32 originals of fp16 weights would be written too.


def _quantized(
    module: GraphModule, plan: UnitFormats, ranges: Ranges, pieces: Pieces
) -> GraphModule:
    """Returns a new module with the plan's int8 ops. Its fp16 nodes are only marked so far."""
    result = copy_module(module)
    twin = dict(zip(module.graph.nodes, result.graph.nodes, strict=True))
    note_places(module, twin)
    for convolution, channels in exposed_convolutions(module, plan).items():
        twin[convolution].meta[CHANNELS_TO_MOVE] = channels
    annotated: dict[Unit, NumberFormat] = {}  # These are left to PT2E.
    for unit, precision in plan.items():
        for node in unit.nodes:
            twin[node].meta[HALF] = precision is NumberFormat.FP16
        layer = LinearMap.of(unit.head)
        if layer and not layer.kernel and precision in _DYNAMIC:
            weight, bias = dynamic_weights(unit.head, layer, precision)
            if bias is not layer.bias:
                _use_weights(twin[unit.head], layer.weight, bias)
            if precision is NumberFormat.INT8_DYNAMIC and (count := pieces(unit.head)) > 1:
                twin[unit.head] = quantize_in_pieces(twin[unit.head], weight, count)
            else:
                quantize_on_each_call(twin[unit.head], weight, precision.weight_bits)
        elif precision.quantizes_weights:
            annotated[unit] = precision
            if rounded := unit.head.meta.get(ROUNDED):
                own = _use_weights(twin[unit.head], rounded.weight, rounded.bias)
                twin[unit.head.all_input_nodes[1]] = own
    result.recompile()
    if annotated:
        quantizer = _PlannedQuantizer(annotated, assign_qparams(plan, ranges), twin)
        with backend_faults():
            result = prepare_pt2e(result, quantizer)
            observe_weights(result)
            result = convert_pt2e(result)
    return result


def dynamic_weights(
    node: Node, layer: LinearMap, precision: NumberFormat
) -> tuple[QuantizedWeight, torch.Tensor | None]:
    """The weights and the bias of a Linear whose input is quantized on each call."""
    if precision is NumberFormat.INT4:
        return node.meta[IN_INT4].weight, node.meta[IN_INT4].bias_of(layer)
    source, scales = node.meta.get(ROUNDED, layer), weight_scales(layer).detach()[:, None]
    integers = (source.weight.detach() / scales).round_().clamp_(-127, 127).to(torch.int8)
    return QuantizedWeight(integers, scales, torch.zeros_like(scales)), source.bias


def rounded_layer(
    node: Node, layer: LinearMap, precision: NumberFormat
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weights and the bias that a layer's integer kernel computes with, as floats."""
    if precision is NumberFormat.INT4:
        return node.meta[IN_INT4].weight.dequantized(), node.meta[IN_INT4].bias_of(layer)
    if rounded := node.meta.get(ROUNDED):
        return rounded.weight, rounded.bias
    steps = per_channel(weight_scales(layer), layer.weight.dim(), 0)
    weight = (layer.weight / steps).round_().mul_(steps)
    return (swap_channels(weight, layer.groups) if layer.transposed else weight), layer.bias


def _use_weights(layer: Node, weight: torch.Tensor, bias: torch.Tensor | None) -> Node:
    """Gives a layer other weights and another bias, and returns the node of the weights."""
    assert bias is not None
    build, replaced = Builder(layer), layer.all_input_nodes[1:]
    layer.args = (layer.args[0], build.constant(weight), build.constant(bias), *layer.args[3:])
    for node in replaced:
        erase_if_unused(node)
    return layer.all_input_nodes[1]


class _PlannedQuantizer(Quantizer):  # type: ignore[misc]
    """Annotates exactly what the plan says, with scales that are already calibrated."""

    def __init__(
        self, plan: UnitFormats, qparams: Mapping[Node, QParams], twin: Mapping[Node, Node]
    ) -> None:
        super().__init__()
        self._plan, self._qparams, self._twin = plan, qparams, twin

    def annotate(self, model: GraphModule) -> GraphModule:
        for unit, precision in self._plan.items():
            if precision is NumberFormat.INT8:
                self._annotate_static(unit)
            elif precision is NumberFormat.INT8_DYNAMIC:
                self._annotate_input(unit.head, unit.inputs[0], _DYNAMIC_INPUT)
            if precision.quantizes_weights and (layer := LinearMap.of(unit.head)):
                self._annotate_input(unit.head, unit.head.all_input_nodes[1], _weight_spec(layer))
        return model

    def validate(self, model: GraphModule) -> None:
        pass

    def _annotate_static(self, unit: Unit) -> None:
        takes_constants = unit.kind in (Kind.ARITHMETIC, Kind.MOVE)
        for source in unit.head.all_input_nodes:
            if is_float(source) and (takes_constants or constant(source) is None):
                self._annotate_input(unit.head, source, self._fixed(source))
        if unit.kind is Kind.GATED_TABLE:
            # A table may use its input twice only as int8, so the product is an int8 one.
            self._annotation(unit.nodes[-2]).output_qspec = self._fixed(unit.nodes[-2])
            for source in unit.output.all_input_nodes:
                self._annotate_input(unit.output, source, self._fixed(source))
        self._annotation(unit.output).output_qspec = self._fixed(unit.output)
        # A table's ops stay in float: XNNPACK fuses them with the conversions around them.
        if unit.kind is not Kind.TABLE:
            kernel = self._twin[unit.output if unit.kind is Kind.GATED_TABLE else unit.head]
            kernel.meta["custom"] = {**kernel.meta.get("custom", {}), INT8: True}

    def _annotate_input(self, node: Node, source: Node, spec: Any) -> None:
        self._annotation(node).input_qspec_map[self._twin[source]] = spec

    def _annotation(self, node: Node) -> Any:
        meta = self._twin[node].meta
        return meta.setdefault(Q_ANNOTATION_KEY, QuantizationAnnotation(_annotated=True))

    def _fixed(self, node: Node) -> Any:
        qparams = self._qparams[node]
        return FixedQParamsQuantizationSpec(
            torch.int8, qparams.scale, qparams.zero_point, -128, 127, torch.per_tensor_affine
        )


def _weight_spec(layer: LinearMap) -> Any:
    observer = MinMaxObserver if has_one_scale(layer) else PerChannelMinMaxObserver
    return QuantizationSpec(
        dtype=torch.int8,
        quant_min=-127,
        quant_max=127,
        qscheme=torch.per_tensor_symmetric if has_one_scale(layer) else torch.per_channel_symmetric,
        ch_axis=int(layer.transposed),
        observer_or_fake_quant_ctr=observer.with_args(eps=weight_scales(layer).min().item()),
    )


def observe_weights(prepared: GraphModule) -> None:
    for node in prepared.graph.find_nodes(op="call_module"):
        if (weight := constant(node.args[0])) is not None:
            prepared.get_submodule(str(node.target))(weight)
