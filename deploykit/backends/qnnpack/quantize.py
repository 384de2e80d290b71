"""Quantizes chosen layers, and the fast ops that follow them, with torch.ao's graph mode."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao import quantization as ao
from torch.ao.quantization.backend_config import get_qnnpack_backend_config
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx
from torch.fx import Graph, GraphModule, Node

from deploykit.backends.faults import backend_faults
from deploykit.backends.qnnpack.kernels import Costs
from deploykit.backends.qnnpack.translate import as_module, has_int8_form, retarget
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.structure import Tensors
from deploykit.graph.builder import erase_if_unused
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import FLOAT_ONLY, STATE, is_float, variable_inputs
from deploykit.quantization.calibration import headroom

Layers = Mapping[Node, Any]  # Maps each layer to quantize to its qconfig.


class _HeadroomObserver(ao.MinMaxObserver):
    """Observes a range, and leaves room for inputs that calibration never saw."""

    _values = _samples = 0

    def forward(self, x_orig: Tensor) -> Any:
        self._values += x_orig.numel()
        self._samples += 1
        return super().forward(x_orig)  # type: ignore[no-untyped-call]

    def calculate_qparams(self, **_: Any) -> tuple[Tensor, Tensor]:
        widening = headroom(self._values, max(self._samples, 1))
        return self._calculate_qparams(self.min_val * widening, self.max_val * widening)


# Only x86 needs reduce_range, so it is off.
_ACTIVATIONS = _HeadroomObserver.with_args(dtype=torch.quint8)
_PER_CHANNEL = ao.QConfig(activation=_ACTIVATIONS, weight=ao.default_per_channel_weight_observer)
_PER_TENSOR = ao.QConfig(activation=_ACTIVATIONS, weight=ao.default_weight_observer)


def default_qconfig(layer: LinearMap, precision: NumberFormat) -> Any:
    if precision is NumberFormat.INT8_DYNAMIC:
        return None if layer.kernel else ao.per_channel_dynamic_qconfig
    return _PER_TENSOR if layer.transposed else _PER_CHANNEL


def is_dynamic(qconfig: Any) -> bool:
    return bool(getattr(qconfig.activation(), "is_dynamic", False))


def precision_of(qconfig: Any) -> NumberFormat:
    if not qconfig:
        return NumberFormat.FP32
    return NumberFormat.INT8_DYNAMIC if is_dynamic(qconfig) else NumberFormat.INT8


def int8_nodes(graph: Graph, layers: Layers, costs: Costs) -> set[Node]:
    """Finds the nodes that run in int8. An op without weights does only if all its inputs do."""
    found = {node for node, qconfig in layers.items() if not is_dynamic(qconfig)}
    for node in graph.nodes:
        if not is_float(node) or LinearMap.of(node):
            continue
        inputs = variable_inputs(node)
        unfit = node.meta.get(FLOAT_ONLY) or costs.is_slow_in_int8(node)
        if inputs and found.issuperset(inputs) and has_int8_form(node) and not unfit:
            found.add(node)
    return found


def quantized(
    source: GraphModule, layers: Layers, costs: Costs, calibration: Iterable[Tensors]
) -> GraphModule:
    """Returns a quantized copy of `source`. Calibration does not advance the copy's state."""
    torch.backends.quantized.engine = "qnnpack"
    module, qconfigs = _translated(source, layers, costs)
    if not layers:
        return module
    samples = iter(calibration)
    first = next(samples)
    backend = get_qnnpack_backend_config()
    with backend_faults():
        prepared = prepare_fx(module.eval(), qconfigs, first, backend_config=backend)
        with torch.no_grad():
            for sample in chain([first], samples):
                prepared(*sample)
            for name, state in prepared.named_parameters(recurse=False):
                state.copy_(getattr(source, name))
        return convert_fx(prepared, backend_config=backend)


def _translated(source: GraphModule, layers: Layers, costs: Costs) -> tuple[GraphModule, Any]:
    # The stock mapping gives sigmoid and its kin the fixed ranges that their kernels demand.
    qconfigs = ao.get_default_qconfig_mapping("qnnpack")
    usual = qconfigs.global_qconfig
    for kind, qconfig in list(qconfigs.object_type_qconfigs.items()):
        qconfigs.set_object_type(kind, _PER_CHANNEL if qconfig is usual else qconfig)
    qconfigs.set_global(_PER_CHANNEL)

    int8, graph, copies = int8_nodes(source.graph, layers, costs), Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(source.graph, copies))
    attributes: dict[str, Any] = {}
    for node, copy in copies.items():
        if node in layers:
            attributes[node.name] = as_module(node)
            qconfigs.set_module_name(node.name, layers[node])
            copy.op, copy.target = "call_module", node.name
            copy.args, copy.kwargs = copy.args[:1], {}
        elif node.op == "get_attr":
            value = getattr(source, str(node.target))
            # Tracing would take a buffer, unlike a parameter, for a constant.
            if node.meta.get(STATE):
                value = nn.Parameter(value.clone(), False)
            attributes[str(node.target)] = value
        elif node.op == "call_function":
            retarget(copy, int8=node in int8)
        copy.meta = {}
    for weight in graph.find_nodes(op="get_attr"):
        erase_if_unused(weight)
    return GraphModule(attributes, graph), qconfigs
