"""The flow of ExecuTorch's XNNPACK tutorial and nothing else: the baseline of every comparison."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import to_edge_transform_and_lower
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from deploykit.backends.xnnpack.lowering.origins import program_of
from deploykit.formats.number_format import NumberFormat
from deploykit.formats.program import Program
from deploykit.frontend.capture import stock_trace, with_origins
from deploykit.frontend.model import Model
from deploykit.frontend.structure import Tensors
from deploykit.graph.quantized import is_quantized


def stock_program(
    model: Model,
    precision: NumberFormat,
    calibration: Iterable[Tensors],
    witness: Callable[[ExportedProgram], object] = id,
) -> Program:
    """`witness` is shown the edge program, just before that is partitioned."""

    class Partitioner(XnnpackPartitioner):  # type: ignore[misc]
        def partition(self, exported_program: ExportedProgram) -> Any:
            witness(exported_program)
            return super().partition(exported_program)

    example, shapes = model.signature.example, model.dynamic_shapes
    model.reset()
    program = with_origins(stock_trace(model.module, example, shapes))
    if precision.quantizes_weights and not is_quantized(program.graph_module):
        dynamic = precision is NumberFormat.INT8_DYNAMIC
        config = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
        prepared = prepare_pt2e(program.module(), XNNPACKQuantizer().set_global(config))
        with torch.no_grad():
            for sample in [example] if dynamic else calibration:
                prepared(*sample)
        model.reset()
        program = stock_trace(convert_pt2e(prepared), example, shapes)
    edge = to_edge_transform_and_lower(program, partitioner=[Partitioner()])
    return program_of(edge.to_executorch())
