"""Compares any implementation of a model with the eager one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule

from deploykit.accuracy import MAX_SQNR_DB, sqnr_db
from deploykit.exporting.collapse import MIN_SLICE_SQNR_DB, Collapse, collapsed_slices
from deploykit.graph.capture import Capture
from deploykit.graph.state import state_restored
from deploykit.model.samples import Samples, numpy_dtype
from deploykit.model.structure import Tensors
from deploykit.options import ExportOptions
from deploykit.tensors import Array

_DYNAMIC_FRACTIONS = (0.0, 0.4, 1.0)
_MIN_CALLS = 3  # State shows only from the second call on.

Implementation = Callable[[Tensors], Sequence[Array]]


@dataclass(frozen=True)
class Judgement:
    sqnr_db: float  # Of the worst output in the worst call.
    problem: str | None
    collapses: tuple[tuple[int, Collapse], ...] = ()  # With the index of their output.


class Judge:
    """Makes one sequence of calls from a fresh state: held-out samples, then other sizes."""

    def __init__(self, captured: Capture, samples: Samples, options: ExportOptions) -> None:
        model, first = captured.model, samples.verification[0]
        self.min_sqnr_db, self.held_out = options.min_sqnr, samples.held_out
        self._checks_slices = options.check_slices
        self.calls = list(samples.verification)
        if captured.shapes.bounds:
            self.calls += [captured.shapes.resized(first, it) for it in _DYNAMIC_FRACTIONS]
        self.distinct_calls = len(self.calls)
        self.calls += [first] * (_MIN_CALLS - len(self.calls))
        self._names = model.output_names
        model.reset()
        results = [model(call) for call in self.calls]
        model.reset()
        for name, output in zip(self._names, results[0], strict=True):
            numpy_dtype(output, name)
        self.references = [[output.numpy() for output in outputs] for outputs in results]

    def __call__(
        self, implementation: Implementation, margin_db: float = 0.0, *, hasty: bool = False
    ) -> Judgement:
        """`implementation` must be in its initial state. `hasty` stops at the first failed call."""
        floor = self.min_sqnr_db + margin_db
        slice_floor = min(MIN_SLICE_SQNR_DB, self.min_sqnr_db) + margin_db
        worst, problem = (MAX_SQNR_DB + 1, ""), None
        collapses: dict[tuple[int, int, int], Collapse] = {}
        for number, (call, references) in enumerate(zip(self.calls, self.references, strict=True)):
            outputs = implementation(call)
            if len(outputs) != len(references):
                return Judgement(
                    -MAX_SQNR_DB, f"it has {len(outputs)} outputs, not {len(references)}"
                )
            for index, (expected, actual) in enumerate(zip(references, outputs, strict=True)):
                place = f"{self._names[index]} in call {number + 1}"
                if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
                    said = [f"{it.dtype}{list(it.shape)}" for it in (actual, expected)]
                    return Judgement(-MAX_SQNR_DB, f"{place} is {said[0]}, not {said[1]}")
                worst = min(worst, (sqnr_db(expected, actual), place))
                if not self._checks_slices:
                    continue
                for it in collapsed_slices(expected, actual, slice_floor):
                    collapses.setdefault((index, it.axis, it.start), it)
                    problem = (
                        problem
                        or f"the slice {it} of {place} has collapsed to {it.sqnr_db:.1f} dB "
                        "(--no-slice-check allows that)"
                    )
            if hasty and (problem or worst[0] < floor):
                break
        if worst[0] < floor:
            problem = f"{worst[1]} is at {worst[0]:.1f} dB, below the {floor:g} dB required"
        return Judgement(worst[0], problem, tuple((key[0], it) for key, it in collapses.items()))

    def of_module(
        self,
        module: GraphModule,
        margin_db: float,
        *,
        run: Callable[..., Sequence[Tensor]] | None = None,
        hasty: bool = False,
    ) -> Judgement:
        """Judges a graph in PyTorch, by calling it or `run`, and puts its state back."""
        forward = run or module
        with torch.no_grad(), state_restored(module):
            return self(
                lambda call: [it.numpy().copy() for it in forward(*call)], margin_db, hasty=hasty
            )
