"""XNNPACK's side of the pipeline."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from torch.fx import GraphModule

from deploykit.backends.context import Context
from deploykit.backends.faults import BackendFaultError, backend_faults
from deploykit.backends.interface import Implementation, Plan, PlanSearch
from deploykit.backends.xnnpack.as_written import (
    Partitioning,
    partition_as_written,
    stock_partitioning,
)
from deploykit.backends.xnnpack.cost import Cpu
from deploykit.backends.xnnpack.embeddings import smallest_embeddings
from deploykit.backends.xnnpack.equalizing_search import EqualizingSearch, may_change_weights
from deploykit.backends.xnnpack.legalize import legalize, limit_table_fusion
from deploykit.backends.xnnpack.lower import lower, lower_methods
from deploykit.backends.xnnpack.prequantized import own_plan_search
from deploykit.backends.xnnpack.stock import stock_program
from deploykit.backends.xnnpack.survey import Survey
from deploykit.backends.xnnpack.surveyor import survey
from deploykit.backends.xnnpack.thorough_search import ThoroughSearch
from deploykit.formats.manifest import PlanSummary
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.formats.options import HIGH_EFFORT
from deploykit.formats.program import Program
from deploykit.frontend.judge import Judge
from deploykit.frontend.method_set import MethodSet
from deploykit.frontend.structure import Tensors
from deploykit.graph.memo import NodeMemo
from deploykit.graph.quantized import is_quantized
from deploykit.support.errors import BadInputError, summarize
from deploykit.support.progress import log

_GELU_SUBSTITUTION_DB = 45.0  # Up to this floor, erf may stand in for GELU's tanh form.


@dataclass(frozen=True)
class Xnnpack(Implementation):
    # A stock export leaves its partitioning here, so that a survey need not lower the model again.
    _partitionings: dict[NumberFormat, Partitioning] = field(default_factory=dict)
    _rounded: NodeMemo = field(default_factory=NodeMemo)

    def survey(self, precision: NumberFormat) -> Survey:
        failure = None
        for attempt in dict.fromkeys((precision, NumberFormat.FP32)):
            try:
                with backend_faults():
                    known = self._partitionings.get(attempt)
                    partitioning = known or partition_as_written(self.captured, attempt)
            except BackendFaultError as fault:
                log.debug("The stock flow failed", exc_info=True)
                failure = f"in {attempt}: {summarize(fault.__cause__ or fault)}"
                continue
            surveyed = survey(partitioning, Cpu.of(self.target), attempt)
            bools = self.captured.model.bool_tensors
            return replace(surveyed, stock_failure=failure, bool_tensors=bools)
        raise BadInputError(
            f"ExecuTorch cannot lower {self.captured.model.name} {failure}",
            "`deploykit export` may still succeed, or else names the layer at fault.",
        )

    def rule_context(self, formats: AllowedFormats) -> Context:
        # Few kinds of layer have a dynamic kernel, so such a format counts only if it is named.
        static = [each for each in NumberFormat if each in formats and each.activations is each]
        between = NumberFormat.FP16 if NumberFormat.FP16 in formats else NumberFormat.FP32
        layers = [formats.named] if formats.named else static[::-1]
        return Context(Cpu.of(self.target), layers, between)

    def plan_search(self, graph: GraphModule, formats: AllowedFormats, judge: Judge) -> PlanSearch:
        if is_quantized(graph):
            return own_plan_search(graph, formats, judge)
        exact = formats.only_fp32 or judge.min_sqnr_db > _GELU_SUBSTITUTION_DB
        graph = legalize(graph, exact_gelu=exact)
        if formats.only_fp32:
            return lambda _: Plan(
                graph, {}, PlanSummary(layer_precisions={"fp32": 1.0}), lambda: graph
            )
        embeddings = smallest_embeddings(graph, formats, judge)
        graph = embeddings.module
        if NumberFormat.INT8 in formats:
            graph = limit_table_fusion(graph)
        cpu = Cpu.of(self.target)
        search = (
            ThoroughSearch(graph, cpu, formats, judge, self._rounded)
            if self.effort == HIGH_EFFORT and may_change_weights(formats, judge)
            else EqualizingSearch(graph, cpu, formats, judge)
        )

        def plan(margin_db: float) -> Plan:
            found = search.plan(margin_db)
            notes = {"embedding_precisions": embeddings.precisions}
            bits = {**found.weight_bits, **embeddings.bits}
            return replace(found, summary=found.summary.model_copy(update=notes), weight_bits=bits)

        return plan

    def lower(self, graph: GraphModule) -> Program:
        model = self.captured.model
        return lower(
            graph, model.signature.example, model.dynamic_shapes, self.target.runtime_version
        )

    def lower_methods(self, methods: MethodSet, graphs: Mapping[str, GraphModule]) -> Program:
        traceable = {
            name: (graphs[name], model.signature.example, model.dynamic_shapes)
            for name, model in methods.models.items()
        }
        return lower_methods(
            traceable,
            methods.whole.constants,
            self.target.runtime_version,
            shares_state=methods.shares_state,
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
