"""QNNPACK's side of the pipeline."""

from collections.abc import Collection, Iterable, Mapping

from torch.fx import GraphModule

from deploykit.backends.context import Context
from deploykit.backends.interface import Implementation, PlanSpace
from deploykit.backends.qnnpack.kernels import costs_for
from deploykit.backends.qnnpack.lower import lower, require_torchscript
from deploykit.backends.qnnpack.plans import QnnpackPlans, layer_format
from deploykit.backends.qnnpack.qconfigs import read_qconfigs
from deploykit.backends.qnnpack.stock import stock_program
from deploykit.backends.qnnpack.survey import Survey, survey
from deploykit.backends.xnnpack.kernels.cost import Cpu
from deploykit.formats.backend import DEFAULT_BACKEND
from deploykit.formats.config.target import load_target
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.formats.program import Program
from deploykit.frontend.method_set import MethodSet
from deploykit.frontend.structure import Tensors
from deploykit.graph.counted.limits import Limits
from deploykit.graph.quantized import is_quantized
from deploykit.support.errors import BadInputError
from deploykit.verification.judge import Judge


class Qnnpack(Implementation):
    runs_any_op = True

    def graph_within(self, limits: Limits) -> GraphModule:
        require_torchscript()
        if is_quantized(graph := super().graph_within(limits)):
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
        return Context(cpu, [layer_format(formats)], NumberFormat.FP32, abi)

    def plan_space(
        self, graph: GraphModule, formats: AllowedFormats, judge: Judge, rules: Collection[str]
    ) -> PlanSpace:
        qconfigs = read_qconfigs(self.captured.model)
        return QnnpackPlans(graph, qconfigs, formats, costs_for(self.target.abi), judge)

    def lower(self, methods: MethodSet, graphs: Mapping[str, GraphModule]) -> Program:
        return lower(graphs["forward"], methods.first.signature.example)

    def stock_program(self, precision: NumberFormat, calibration: Iterable[Tensors]) -> Program:
        require_torchscript()
        return stock_program(self.captured.model, precision, calibration)


IMPLEMENTATION = Qnnpack
