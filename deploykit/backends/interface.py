"""What a backend implements. The pipeline knows a backend only through this.

A backend is a folder here with four modules:

- description.py defines BACKEND, a deploykit.formats.backend.Backend.
- program.py defines read_method(path, name), which reads a written program without torch.
- host.py defines load(path), which returns a function for each method, to run on this computer.
- implementation.py defines IMPLEMENTATION, a subclass of Implementation.

If its programs can be checked without their model, it also has inspection.py, which defines
read_kernels(path, target, origins) and imports no torch. If it knows which ops it cannot run, it
has missing.py, which defines without_kernel(graph).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from torch.fx import GraphModule, Node

from deploykit.backends.context import Context
from deploykit.backends.faults import BackendFaultError
from deploykit.backends.kernel_list import KernelList
from deploykit.formats.config.options import DEFAULT_EFFORT
from deploykit.formats.config.target import Target
from deploykit.formats.manifest import PlanSummary
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.formats.plan import MethodPlan
from deploykit.formats.program import Program
from deploykit.frontend.capture import Capture, functional_graph
from deploykit.frontend.method_set import MethodSet
from deploykit.frontend.structure import Tensors
from deploykit.graph.counted.bounded import bounded
from deploykit.graph.counted.limits import Limits
from deploykit.graph.counted.sizes import note_typical_sizes
from deploykit.graph.decompositions.table import keep_whole
from deploykit.graph.normalize import normalize
from deploykit.graph.quantized import with_own_quantization
from deploykit.verification.judge import Judge
from deploykit.verification.judgement import Judgement
from deploykit.verification.no_rows import require_needless


@dataclass(frozen=True, eq=False)
class Plan:
    """The number formats for one method. What takes time is worked out only on request."""

    graph: GraphModule  # The graph that it was made for, which is still in fp32.
    precisions: Mapping[Node, NumberFormat]  # By the last node of each kernel. Empty for all fp32.
    stored: MethodPlan
    summarize: Callable[[], PlanSummary]
    quantize: Callable[[], GraphModule]  # Applies the plan, and returns a graph to be lowered.
    simulate: Callable[[], Judgement] | None = None  # A plan that rounds no layer needs none.
    cost: float = 0.0  # It puts one method's plans in order, and its unit is the backend's own.
    weight_bytes: float = 0.0  # An estimate, if the backend makes one.
    weight_bits: Mapping[str, int] = field(default_factory=dict)  # By digest, for shared weights.
    is_the_models_own: bool = False  # Whether it keeps the formats of an already quantized model.
    # The kernels that compute anything in fp16, which ARM does less exactly than this computer.
    in_fp16: Sequence[Node] = ()

    @cached_property
    def key(self) -> str:
        return self.stored.model_dump_json()

    @property
    def is_exact(self) -> bool:
        return self.simulate is None

    @property
    def headroom_db(self) -> float:
        """By how much it passes the floors and their margin in simulation."""
        return self.simulate().headroom_db if self.simulate else math.inf


class Ladder(Sequence[Plan]):
    """Plans from the cheapest to the most exact, each of which is made when it is first needed."""

    def __init__(self, length: int, make: Callable[[int], Plan]) -> None:
        self._rungs, self._make = range(length), make
        self.made: dict[int, Plan] = {}

    def __len__(self) -> int:
        return len(self._rungs)

    def __getitem__(self, index: Any) -> Any:
        if (rung := self._rungs[index]) not in self.made:
            self.made[rung] = self._make(rung)
        return self.made[rung]


class PlanSpace(ABC):
    """All the plans that a backend offers for one method's graph. exporting/search chooses."""

    @abstractmethod
    def ladders(self, need_db: float, formats: AllowedFormats) -> Iterator[Sequence[Plan]]:
        """Yields ladders for a plan that must pass by `need_db`, the most promising first.

        The first plan of all is the cheapest. One of the ladders ends in an exact plan.
        """

    @abstractmethod
    def replay(self, stored: MethodPlan) -> Plan:
        """Applies a stored plan to today's weights and data, or raises PlanMismatchError."""

    def bar_fp16(self, plan: Plan, nodes: Collection[Node]) -> None:
        """Keeps these kernels of a plan out of fp16 in all later plans. Only fp16 needs this."""
        raise NotImplementedError


@dataclass(frozen=True)
class Implementation(ABC):
    captured: Capture
    target: Target
    effort: str = DEFAULT_EFFORT
    runs_any_op: ClassVar[bool] = False  # Whether its runtime has PyTorch's own kernels.

    @cached_property
    def graph(self) -> GraphModule:
        """The captured model in the few ops that rules and planners know."""
        return self.graph_within(Limits())

    def graph_within(self, limits: Limits) -> GraphModule:
        """The same, with other limits on the rows that it compares in pairs."""
        if limits not in self._bounded:
            graph = bounded(self._normalized, limits)
            if not self._bounded:
                require_needless(self.captured.shortcuts, self.captured.model, graph)
            self._bounded[limits] = graph
        return self._bounded[limits]

    @cached_property
    def _bounded(self) -> dict[Limits, GraphModule]:
        return {}

    @cached_property
    def _normalized(self) -> GraphModule:
        module = functional_graph(self.captured)
        if self.runs_any_op:
            keep_whole(module.graph)
        graph = with_own_quantization(normalize(module), self.captured.model.quantized_weights)
        note_typical_sizes(graph, self.captured.model.signature.example)
        return graph

    def failing_alone(
        self,
        graph: GraphModule,
        call: Tensors,
        run: Callable[[Program, Tensors], object],
        all_types: bool,
    ) -> Iterable[tuple[Node, BackendFaultError]]:
        """Tries out the ops on unusual types, or all doubtful ones, and says why any fails."""
        return ()

    @abstractmethod
    def survey(self, precision: NumberFormat) -> KernelList: ...

    @abstractmethod
    def rule_context(self, formats: AllowedFormats) -> Context: ...

    @abstractmethod
    def plan_space(
        self, graph: GraphModule, formats: AllowedFormats, judge: Judge, rules: Collection[str]
    ) -> PlanSpace:
        """It may modify `graph`. `rules` names the planned rules that its plans may apply."""

    @abstractmethod
    def lower(self, methods: MethodSet, graphs: Mapping[str, GraphModule]) -> Program:
        """A backend whose description lacks `has_methods` gets only forward()."""

    @abstractmethod
    def stock_program(self, precision: NumberFormat, calibration: Iterable[Tensors]) -> Program:
        """Exports the model as the backend's own tutorial does."""
