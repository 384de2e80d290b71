"""Compares any implementation of one method with the eager one, by what its outputs mean."""

import copy
import json
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from torch import Tensor
from torch.fx import GraphModule

from deploykit.formats.evidence import OutputKind
from deploykit.frontend.model import Model
from deploykit.frontend.output_kinds import DECLARATION
from deploykit.frontend.structure import Tensors
from deploykit.graph.counted.limits import guards
from deploykit.graph.nodes import label
from deploykit.graph.running import inference, set_state
from deploykit.graph.selecting import find_tail, with_outputs, written_values
from deploykit.support.accuracy import is_only_nan, signal_and_noise, to_db
from deploykit.support.detections import CountedOutput
from deploykit.support.errors import VerificationError
from deploykit.support.selections import Selection
from deploykit.support.tensors import Array, TensorSpec
from deploykit.verification.calls import Schedule
from deploykit.verification.floors import Floors
from deploykit.verification.judgement import Judgement
from deploykit.verification.parts import Part, small_parts
from deploykit.verification.tally import Tally

Forward = Callable[[Tensors], Sequence[Array]]
_NOTABLY_SMALLER = 5  # An output that is this many times smaller than usual explains a failure.
# One call's error on a device may be twice that of all calls together, or four times its own here.
_DEVICE_SPARE_DB, _OWN_SPARE_DB = 3.0, 6.0
# With this many detections, their rows decide. The last layers' results, which are mostly
# background, then only guard what the samples do not detect, and may be so much less exact.
_ENOUGH_ROWS, _BACKSTOP_DB = 20, 10.0


class Judge:
    def __init__(self, model: Model, schedule: Schedule, floors: Floors) -> None:
        self.floors, self.schedule, self._model = floors, schedule, model
        self.calls, self.references = schedule.inputs, schedule.references
        self.names = model.output_names
        known = (model.output_kinds.get(name, OutputKind.SIGNAL) for name in self.names)
        self.kinds = list(map(floors.judged_as, known))
        self.selections = tuple(
            Selection(output=index, axis=_axis_of_rows([each[index] for each in self.references]))
            for index, kind in enumerate(self.kinds)
            if kind is OutputKind.DETECTIONS
        )
        self.counted: tuple[CountedOutput, ...] = ()
        self._backstops = range(0)  # The outputs that have a lower floor.
        self._powers: dict[int, float] = {}  # The median of each output's mean square.
        self._require_numbers()
        self.parts = self._small_parts()

    def simulated(
        self,
        module: GraphModule,
        run: Callable[..., Sequence[Tensor]] | None = None,
        *,
        hasty: bool = True,
    ) -> Judgement:
        """Judges a graph in PyTorch with a margin, by calling it or `run`, and restores its state.

        A `hasty` judge stops as soon as the graph cannot pass.
        """
        with inference(module):
            outputs = map(_as_forward(module, run), self.calls)
            try:
                return self._judged(outputs, Tally(self, with_margin=True), hasty=hasty)
            except (IndexError, RuntimeError):
                if not guards(module):
                    raise
                return Judgement.broken("its errors let more candidates pass than it can take")

    def of_outputs(self, outputs: Iterable[Sequence[Array]]) -> Judgement:
        """Judges what a written program has returned for each steering call."""
        return self._judged(outputs, Tally(self), hasty=False)

    def for_planning(self, graph: GraphModule) -> tuple[GraphModule, "Judge"]:
        """If the model ends by selecting, its outputs are from now on compared as sets.

        The graph that is returned also gives what they are selected from, and its judge holds
        those tensors to the floor. The same goes for state that it fills for other methods.
        """
        tail = find_tail(graph)
        sources = (*tail.sources, *written_values(graph, self.schedule.passed_on))
        by_output = {each.output: each for each in (*self.selections, *tail.selections)}
        self._pair_rows_of(tail.counted)
        counted = {each.output for each in tail.counted}
        self.selections = tuple(each for each in by_output.values() if each.output not in counted)
        if not sources:
            return graph, self
        graph, planning = with_outputs(graph, sources, tail.exact), copy.copy(self)
        with inference(graph):
            results = [_as_forward(graph)(call)[len(self.names) :] for call in self.calls]
        planning.references = [
            [*own, *more] for own, more in zip(self.references, results, strict=True)
        ]
        planning.names = [*self.names, *(f"the result of {label(node)}" for node in sources)]
        planning.kinds = [*self.kinds, *[OutputKind.SIGNAL] * len(sources)]
        rows = (
            len(it.rows(call[it.output]))
            for it in self.counted[:1]
            for call in self.references
            if call[it.output].size
        )
        if sum(rows) >= _ENOUGH_ROWS:
            planning._backstops = range(len(self.names), len(self.names) + len(tail.sources))
        planning.parts, planning._powers = planning._small_parts(), {}
        return graph, planning

    def is_pooled(self, output: int) -> bool:
        """Whether the floor applies to all calls together, as one call may have only a few rows."""
        return output in self._backstops or any(each.output == output for each in self.counted)

    def floor_db(self, output: int | None) -> float:
        return self.floors.min_sqnr_db - _BACKSTOP_DB * (output in self._backstops)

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
            powers = [_mean_square(references[output]) for references in self.references]
            self._powers[output] = float(np.median(powers))
        return self._powers[output]

    def has_slices(self, output: int) -> bool:
        """Whether the parts of this output are checked by themselves too."""
        has_floor = self.floors.has_sqnr_floor(self.kinds[output])
        return self.floors.checks_slices and has_floor and not self.is_pooled(output)

    def smallness(self, output: int, power: float) -> str:
        """Says so if an output is far smaller than usual, where an ordinary error drowns it."""
        ratio = (self.usual_power(output) / power) ** 0.5 if power else 0.0
        if ratio < _NOTABLY_SMALLER:
            return ""
        name, model, advice = self.names[output], self._model, ""
        is_open = name in model.output_names and name not in model.output_kinds
        if is_open and not self.floors.sqnr_is_given:
            key = f"{model.signature.method}.{name}" if model.is_method else name
            is_alone = len(model.output_names) == 1 and not model.is_method
            line = f"{DECLARATION} = {json.dumps('logits' if is_alone else {key: 'logits'})}"
            advice = f"; if they are a classifier's logits, add to the model file: {line}"
        return f" (its values are {ratio:,.0f} times smaller than usual{advice})"

    def device_floor_db(self, references: Sequence[Array], reached_db: float) -> float:
        """The SQNR that a device must reach in a call that reached `reached_db` in verification.

        A device is checked in decibels, and an undecided call has few of those however good it is.
        """
        floors = [self.floors.min_sqnr_db, *([reached_db - _OWN_SPARE_DB] if self.counted else [])]
        for index, kind in enumerate(self.kinds):
            if not self.floors.has_sqnr_floor(kind):
                size_db = min(
                    0.0, float(to_db(_mean_square(references[index]), self.usual_power(index)))
                )
                pooled_db = self.floors.pooled_logits_db + size_db - _DEVICE_SPARE_DB
                floors += [reached_db - _OWN_SPARE_DB]
                floors += [pooled_db] if kind is OutputKind.LOGITS else []
        return round(float(min(floors)), 1) if len(floors) > 1 else floors[0]

    def _judged(
        self, outputs: Iterable[Sequence[Array]], tally: Tally, *, hasty: bool
    ) -> Judgement:
        for number, (references, found) in enumerate(zip(self.references, outputs, strict=True)):
            tally.add(number, self.schedule.labels[number], references, found)
            if tally.is_broken or (hasty and tally.has_failed):
                break
        return tally.judgement()

    def _pair_rows_of(self, outputs: Sequence[CountedOutput]) -> None:
        floor_db = self.floors.min_sqnr_db
        self.counted = tuple(
            each.with_tolerances([call[each.output] for call in self.references], floor_db)
            for each in outputs
        )
        for each in outputs:
            self.kinds[each.output] = OutputKind.DETECTIONS
        self.parts = [part for part in self.parts if not self.is_pooled(part.output)]

    def _small_parts(self) -> list[Part]:
        by_output = enumerate(zip(*self.references[: self.schedule.distinct], strict=True))
        checked = ((index, arrays) for index, arrays in by_output if self.has_slices(index))
        return [part for index, arrays in checked for part in small_parts(index, arrays)]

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


def _axis_of_rows(arrays: Sequence[Array]) -> int | None:
    """Detections lie along the first axis that is longer than one."""
    return min((at for it in arrays for at, size in enumerate(it.shape) if size > 1), default=None)


def _mean_square(values: Array) -> float:
    return float(signal_and_noise(values, values)[0].sum() / max(values.size, 1))


def _as_forward(module: GraphModule, run: Callable[..., Sequence[Tensor]] | None = None) -> Forward:
    def forward(call: Tensors) -> list[Array]:
        set_state(module, call)
        return [output.numpy().copy() for output in (run or module)(*call)]

    return forward
