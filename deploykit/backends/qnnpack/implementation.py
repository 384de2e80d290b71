"""QNNPACK's side of the pipeline."""

from collections.abc import Iterable
from functools import cached_property, partial

from torch.fx import GraphModule

from deploykit.backends.context import Context
from deploykit.backends.interface import Implementation, PlanSearch
from deploykit.backends.qnnpack.kernels import costs_for
from deploykit.backends.qnnpack.lower import lower, require_torchscript
from deploykit.backends.qnnpack.qconfigs import read_qconfigs
from deploykit.backends.qnnpack.search import find_plan
from deploykit.backends.qnnpack.stock import stock_program
from deploykit.backends.qnnpack.survey import Survey, survey
from deploykit.backends.restrictions import find_restrictions
from deploykit.backends.xnnpack.cost import Cpu
from deploykit.formats.backend import DEFAULT_BACKEND
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.formats.program import Program
from deploykit.formats.target import load_target
from deploykit.frontend.judge import Judge
from deploykit.frontend.structure import Tensors
from deploykit.graph.quantized import is_quantized
from deploykit.support.errors import BadInputError


class Qnnpack(Implementation):
    @cached_property
    def graph(self) -> GraphModule:
        require_torchscript()
        if is_quantized(graph := super().graph):
            raise BadInputError(
                f"{self.captured.model.name} is already quantized, and an export to QNNPACK "
                "cannot keep its scales.",
                f"Use --backend {DEFAULT_BACKEND}, or return the float model from build().",
            )
        return graph

    def survey(self, precision: NumberFormat) -> Survey:
        return survey(
            self.graph, read_qconfigs(self.captured.model), precision, costs_for(self.target.abi)
        )

    def rule_context(self, formats: AllowedFormats) -> Context:
        # QNNPACK's kernels are plain NEON on any CPU, so layers compare as on a Cortex-A53.
        abi = self.target.abi
        cpu = Cpu.of(load_target("arm32-neon" if abi == "armeabi-v7a" else "arm64-baseline"))
        return Context(cpu, [_layer_format(formats)], NumberFormat.FP32, abi)

    def plan_search(self, graph: GraphModule, formats: AllowedFormats, judge: Judge) -> PlanSearch:
        qconfigs = read_qconfigs(self.captured.model)
        costs = costs_for(self.target.abi)
        restrictions = find_restrictions(graph, formats, judge.schedule)
        precision = _layer_format(formats)
        return partial(find_plan, graph, qconfigs, precision, restrictions, costs, judge)

    def lower(self, graph: GraphModule) -> Program:
        return lower(graph, self.captured.model.signature.example)

    def stock_program(self, precision: NumberFormat, calibration: Iterable[Tensors]) -> Program:
        require_torchscript()
        return stock_program(self.captured.model, precision, calibration)


def _layer_format(formats: AllowedFormats) -> NumberFormat:
    """All the layers that are quantized get one format, the fastest that is allowed."""
    fastest_first = (NumberFormat.INT8, NumberFormat.INT8_DYNAMIC, NumberFormat.FP32)
    return next(precision for precision in fastest_first if precision in formats)


IMPLEMENTATION = Qnnpack
