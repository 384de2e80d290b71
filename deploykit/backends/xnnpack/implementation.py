"""XNNPACK's side of the pipeline."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch.fx import GraphModule, Node

from deploykit.backends.context import Context
from deploykit.backends.faults import BackendFaultError, backend_faults
from deploykit.backends.interface import Implementation, PlanSpace
from deploykit.backends.xnnpack.kernels.cost import Cpu
from deploykit.backends.xnnpack.lowering.lower import lower_methods
from deploykit.backends.xnnpack.lowering.probing import failing_alone
from deploykit.backends.xnnpack.planning.prequantized import OwnPlans
from deploykit.backends.xnnpack.planning.space import XnnpackPlans
from deploykit.backends.xnnpack.planning.variant import Setting
from deploykit.backends.xnnpack.reading.as_written import (
    Partitioning,
    partition_as_written,
    stock_partitioning,
    with_graph,
)
from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.backends.xnnpack.reading.surveyor import survey
from deploykit.backends.xnnpack.stock import stock_program
from deploykit.formats.config.options import HIGH_EFFORT
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.formats.plan import WINOGRAD
from deploykit.formats.program import Program
from deploykit.frontend.capture import Capture
from deploykit.frontend.method_set import MethodSet
from deploykit.frontend.structure import Tensors
from deploykit.graph.counted.sizes import counts
from deploykit.graph.linear_maps import scattered_zeros
from deploykit.graph.quantized import is_quantized
from deploykit.support.errors import BadInputError, summarize
from deploykit.support.progress import log
from deploykit.verification.judge import Judge


@dataclass(frozen=True)
class Xnnpack(Implementation):
    # A stock export leaves its partitioning here, so that a survey need not lower the model again.
    _partitionings: dict[NumberFormat, Partitioning] = field(default_factory=dict)

    def survey(self, precision: NumberFormat) -> Survey:
        failure = None
        for attempt in dict.fromkeys((precision, NumberFormat.FP32)):
            try:
                with backend_faults():
                    known = self._partitionings.get(attempt)
                    partitioning = known or partition_as_written(self._to_survey, attempt)
            except BackendFaultError as fault:
                log.debug("The stock flow failed", exc_info=True)
                failure = f"in {attempt}: {summarize(fault.__cause__ or fault)}"
                continue
            surveyed = survey(partitioning, Cpu.of(self.target), attempt)
            bools, zeros = self.captured.model.bool_tensors, scattered_zeros(self.graph)
            return replace(
                surveyed, stock_failure=failure, bool_tensors=bools, scattered_zeros=zeros
            )
        raise BadInputError(
            f"ExecuTorch cannot lower {self.captured.model.name} {failure}",
            "`deploykit export` may still succeed, or else names the layer at fault.",
        )

    @cached_property
    def _to_survey(self) -> Capture:
        """The stock flow cannot lower what follows a threshold, so it gets that converted."""
        return with_graph(self.captured, self.graph) if counts(self.graph) else self.captured

    def failing_alone(
        self,
        graph: GraphModule,
        call: Tensors,
        run: Callable[[Program, Tensors], object],
        all_types: bool,
    ) -> Iterable[tuple[Node, BackendFaultError]]:
        return failing_alone(graph, call, run, all_types=all_types)

    def rule_context(self, formats: AllowedFormats) -> Context:
        # Few kinds of layer have a dynamic kernel, so such a format counts only if it is named.
        static = [each for each in NumberFormat if each in formats and each.activations is each]
        between = NumberFormat.FP16 if NumberFormat.FP16 in formats else NumberFormat.FP32
        layers = [formats.named] if formats.named else static[::-1]
        return Context(Cpu.of(self.target), layers, between)

    def plan_space(
        self, graph: GraphModule, formats: AllowedFormats, judge: Judge, rules: Collection[str]
    ) -> PlanSpace:
        if is_quantized(graph):
            return OwnPlans(graph, judge)
        setting = Setting(Cpu.of(self.target), judge, self.effort == HIGH_EFFORT, WINOGRAD in rules)
        return XnnpackPlans(graph, formats, setting)

    def lower(self, methods: MethodSet, graphs: Mapping[str, GraphModule]) -> Program:
        traceable = {
            name: (
                graph,
                methods.models[name].signature.example,
                methods.models[name].dynamic_shapes,
            )
            for name, graph in graphs.items()
        }
        return lower_methods(
            traceable,
            methods.whole.constants,
            self.target.runtime_version,
            shares_state=methods.shares_state and len(graphs) > 1,
        )

    def stock_program(self, precision: NumberFormat, calibration: Iterable[Tensors]) -> Program:
        seen: list[Partitioning] = []
        program = stock_program(
            self.captured.model,
            precision,
            calibration,
            lambda edge: seen.append(stock_partitioning(edge)),
        )
        if len(seen) == 1:  # With control flow, each branch is partitioned by itself.
            self._partitionings[precision] = seen[0]
        return program


IMPLEMENTATION = Xnnpack
