"""Compares any implementation of a model with the eager one."""

import copy
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from torch import Tensor
from torch.fx import GraphModule

from deploykit.formats.options import ExportOptions
from deploykit.frontend.calls import Calls, Schedule, verifies_on_noise
from deploykit.frontend.capture import Capture
from deploykit.frontend.parts import Part, small_parts
from deploykit.frontend.samples import Samples
from deploykit.frontend.structure import Tensors
from deploykit.frontend.tally import Judgement, Tally, mean_square
from deploykit.graph.nodes import label
from deploykit.graph.running import inference, set_state
from deploykit.graph.selecting import find_tail, with_outputs, written_values
from deploykit.support.accuracy import is_only_nan
from deploykit.support.errors import VerificationError
from deploykit.support.selections import Selection
from deploykit.support.tensors import Array, TensorSpec

Forward = Callable[[Tensors], Sequence[Array]]


class Judge:
    def __init__(
        self,
        captured: Capture,
        samples: Samples,
        options: ExportOptions,
        schedule: Schedule | None = None,
    ) -> None:
        self.min_sqnr_db, self.samples = options.min_sqnr, samples
        self.schedule = schedule or Calls(captured, samples, with_noise=verifies_on_noise(options))
        self.calls, self.references = self.schedule.inputs, self.schedule.references
        self.selections: tuple[Selection, ...] = ()
        self.checks_slices, self.names = options.check_slices, captured.model.output_names
        self._powers: dict[int, float] = {}  # The median of each output's mean square.
        self._require_numbers()
        self.parts = self._small_parts()

    @property
    def distinct_calls(self) -> int:
        """How many different inputs it uses that calibration has not seen."""
        return self.schedule.unseen

    def __call__(
        self, forward: Forward, margin_db: float = 0.0, *, hasty: bool = False
    ) -> Judgement:
        """`forward` must be in its initial state. `hasty` stops at the first failed call."""
        tally = Tally(self, margin_db)
        for number, (call, references) in enumerate(zip(self.calls, self.references, strict=True)):
            tally.add(number, self.schedule.labels[number], references, forward(call))
            if tally.is_broken or (hasty and tally.has_failed):
                break
        return tally.judgement()

    def of_module(
        self,
        module: GraphModule,
        margin_db: float,
        *,
        run: Callable[..., Sequence[Tensor]] | None = None,
        hasty: bool = False,
    ) -> Judgement:
        """Judges a graph in PyTorch, by calling it or `run`, and puts its state back."""
        with inference(module):
            return self(_as_forward(module, run), margin_db, hasty=hasty)

    def of_outputs(self, outputs: Iterable[Sequence[Array]], margin_db: float = 0.0) -> Judgement:
        """Judges what some implementation has returned for each call."""
        remaining = iter(outputs)
        return self(lambda _: next(remaining), margin_db)

    def with_floor(self, min_sqnr_db: float | None) -> "Judge":
        """The same judge, with this floor if that is higher."""
        stricter = copy.copy(self)
        if min_sqnr_db is not None:
            stricter.min_sqnr_db = max(min_sqnr_db, self.min_sqnr_db)
        return stricter

    def for_planning(self, graph: GraphModule) -> tuple[GraphModule, "Judge"]:
        """If the model ends by selecting, its outputs are from now on compared as sets.

        The graph that is returned also gives what they are selected from, and its judge holds
        those tensors to the floor. The same goes for state that it fills for other methods.
        """
        tail = find_tail(graph)
        sources = (*tail.sources, *written_values(graph, self.schedule.passed_on))
        self.selections = tail.selections
        if not sources:
            return graph, self
        graph, planning = with_outputs(graph, sources), copy.copy(self)
        with inference(graph):
            results = [_as_forward(graph)(call)[len(self.names) :] for call in self.calls]
        planning.references = [
            [*own, *more] for own, more in zip(self.references, results, strict=True)
        ]
        planning.names = [*self.names, *(f"the result of {label(node)}" for node in sources)]
        planning.parts, planning._powers = planning._small_parts(), {}
        return graph, planning

    def output_specs(self) -> list[TensorSpec]:
        """The outputs at the largest shapes that these calls give."""
        return [
            TensorSpec(
                name=name,
                dtype=arrays[0].dtype.name,
                shape=tuple(map(max, zip(*(array.shape for array in arrays), strict=True))),
                dynamic=len({array.shape for array in arrays}) > 1,
            )
            for name, *arrays in zip(self.names, *self.references, strict=True)
        ]

    def usual_power(self, output: int) -> float:
        if output not in self._powers:
            powers = [mean_square(references[output]) for references in self.references]
            self._powers[output] = float(np.median(powers))
        return self._powers[output]

    def _small_parts(self) -> list[Part]:
        distinct = self.references[: self.schedule.distinct]
        by_output = enumerate(zip(*distinct, strict=True)) if self.checks_slices else ()
        return [part for index, arrays in by_output for part in small_parts(index, arrays)]

    def _require_numbers(self) -> None:
        """Any program would agree with an output that has no finite value."""
        for name, *arrays in zip(self.names, *self.references, strict=True):
            never_finite = arrays[0].size and not any(np.isfinite(array).any() for array in arrays)
            if never_finite or any(map(is_only_nan, arrays)):
                raise VerificationError(
                    f"No artifact was written: the eager model returns only NaN or infinity as "
                    f"{name} for a sample, so nothing can be verified.",
                    "Check that the weights are loaded, and that the inputs are preprocessed.",
                )


def _as_forward(module: GraphModule, run: Callable[..., Sequence[Tensor]] | None = None) -> Forward:
    def forward(call: Tensors) -> list[Array]:
        set_state(module, call)
        return [output.numpy().copy() for output in (run or module)(*call)]

    return forward
