"""Runs the stock flow until the partitioner has decided what to delegate, and stops there."""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.backends.xnnpack.partition import config as partitioner_configs
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import Graph, GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from deploykit.backends.xnnpack.lowering.partitioner import stages_of
from deploykit.backends.xnnpack.lowering.quantize import observe_weights
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.capture import Capture, detached_graph, trace
from deploykit.graph.builder import copy_module
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import aten, is_float, is_op
from deploykit.graph.quantized import is_quantized


@dataclass(frozen=True)
class Partitioning:
    graph: Graph  # It is in the edge dialect.
    signature: ExportGraphSignature
    partition_of: dict[Node, int]
    reasons: dict[Node, str]  # The partitioner's own words for what it turned down.


def partition_as_written(captured: Capture, precision: NumberFormat) -> Partitioning:
    program, model = captured.program, captured.model
    if precision.quantizes_weights and not is_quantized(program.graph_module):
        dynamic = precision.activations is NumberFormat.FP32
        module = _quantized(detached_graph(program), dynamic=dynamic)
        program = trace(module, model.signature.example, model.dynamic_shapes)
    try:
        config = EdgeCompileConfig(_check_ir_validity=False)
        to_edge_transform_and_lower(program, partitioner=[_Witness()], compile_config=config)
    except _VerdictReachedError as reached:
        return reached.partitioning
    raise AssertionError("the partitioner was never asked")


def with_graph(captured: Capture, graph: GraphModule) -> Capture:
    """Puts a normalized graph in the place of the model's own, in ops that the quantizer knows."""
    module, model = copy_module(graph), captured.model
    for node in module.graph.nodes:
        if (layer := LinearMap.of(node)) and len(layer.kernel) in (1, 2) and not layer.transposed:
            node.target = (aten.conv1d if len(layer.kernel) == 1 else aten.conv2d).default
            node.args = (*node.args[:6], layer.groups)
    module.recompile()
    return replace(captured, program=trace(module, model.signature.example, model.dynamic_shapes))


def _quantized(module: GraphModule, *, dynamic: bool) -> GraphModule:
    """Which kernel an op gets does not depend on its ranges, so nothing is calibrated."""
    for node in module.graph.nodes:
        # The stock quantizer would turn the number in integer arithmetic into a float.
        on_integers = is_op(node, aten.add.Tensor, aten.mul.Tensor) and not is_float(node)
        if on_integers and not isinstance(node.args[1], Node):
            node.target = node.target.overloadpacket.Scalar
    config = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
    if not dynamic:
        quick = replace(config.input_activation, observer_or_fake_quant_ctr=MinMaxObserver)
        config = replace(config, input_activation=quick, output_activation=quick)
    prepared = prepare_pt2e(module, XNNPACKQuantizer().set_global(config))
    for observer in prepared.modules():
        if isinstance(observer, MinMaxObserver):
            observer(torch.tensor([-1.0, 1.0]))
    observe_weights(prepared)
    converted: GraphModule = convert_pt2e(prepared)
    return converted


class _VerdictReachedError(Exception):
    def __init__(self, partitioning: Partitioning) -> None:
        self.partitioning = partitioning


class _Witness(XnnpackPartitioner):  # type: ignore[misc]
    def partition(self, exported_program: ExportedProgram) -> Any:
        raise _VerdictReachedError(stock_partitioning(exported_program))


def stock_partitioning(program: ExportedProgram) -> Partitioning:
    """What the stock partitioner makes of an edge program, on a copy of its graph."""
    module = copy.deepcopy(program.graph_module)
    program = copy.copy(program)
    program._graph_module = module
    with _refusals() as reasons:
        groups = list(map(tuple, XnnpackPartitioner().get_matched_nodes_from_configs(program)))
    stages = stages_of(program, groups)
    partition_of = {node: stage for group, stage in stages.items() for node in group}
    return Partitioning(module.graph, copy.deepcopy(program.graph_signature), partition_of, reasons)


@contextmanager
def _refusals() -> Iterator[dict[Node, str]]:
    """Collects why the partitioner refuses each node, which it tells only its debug log."""
    reasons: dict[Node, str] = {}

    def record(entry: logging.LogRecord) -> bool:
        refusal: Any = entry.msg
        if hasattr(refusal, "reason"):
            reasons.setdefault(refusal.node, refusal.reason)
        return False

    package = partitioner_configs.__name__
    names = [name for name in logging.root.manager.loggerDict if name.startswith(package)]
    with ExitStack() as undo:
        for logger in map(logging.getLogger, names):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeFilter, record)
            logger.addFilter(record)
            logger.setLevel(logging.DEBUG)
        yield reasons
