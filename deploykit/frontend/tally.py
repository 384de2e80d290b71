"""Adds up how an implementation fares over any number of calls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from deploykit.frontend.collapse import MIN_SLICE_SQNR_DB, Collapse, collapsed_slices
from deploykit.support.accuracy import MAX_SQNR_DB, signal_and_noise, sqnr_db, to_db
from deploykit.support.selections import aligned
from deploykit.support.tensors import Array

if TYPE_CHECKING:
    from deploykit.frontend.judge import Judge

_UNLESS_UNCHECKED = "(--no-slice-check allows that)"
_NOTABLY_SMALLER = 5  # An output that is this many times smaller than usual explains a failure.


@dataclass(frozen=True)
class Judgement:
    sqnr_db: float  # That of the worst output in the worst call.
    problem: str | None
    collapses: tuple[tuple[int, Collapse], ...] = ()  # Each with the index of its output.
    worst_call: int = 0
    outputs_db: Mapping[str, float] = field(default_factory=dict)  # Each output at its worst.
    last_call: int = 0  # That at which a hasty judge stopped.
    calls_db: Mapping[int, float] = field(default_factory=dict)  # Each call at its worst output.


def worse(first: Judgement, second: Judgement) -> Judgement:
    """Returns the judgement that failed or is lower, with each output at the lower of the two."""
    lower = min(first, second, key=lambda each: (not each.problem, each.sqnr_db))
    both = [*first.outputs_db.items(), *second.outputs_db.items()]
    lowest = {name: min(db for other, db in both if other == name) for name, _ in both}
    return replace(lower, outputs_db=lowest)


class Tally:
    """Judges calls one at a time, so that any number of them fits into memory."""

    def __init__(self, judge: "Judge", margin_db: float = 0.0) -> None:
        self._judge, self._floor_db = judge, judge.min_sqnr_db + margin_db
        self._slice_floor_db = min(MIN_SLICE_SQNR_DB, judge.min_sqnr_db) + margin_db
        # The worst output so far: its SQNR, where it is, its call, its index and its reference.
        self._worst: tuple[float, str, int, int, Array] = (MAX_SQNR_DB + 1, "", 0, 0, np.zeros(0))
        self._mismatch: str | None = None
        self._collapse: str | None = None
        self._collapses: dict[tuple[int, int, int], Collapse] = {}
        self._outputs_db, self._calls_db = dict[str, float](), dict[int, float]()
        self._energies = np.zeros((len(judge.parts), 2))
        self._near_ties = self._last_call = 0

    @property
    def is_broken(self) -> bool:
        """Whether an output had another shape or type, after which no figure means anything."""
        return self._mismatch is not None

    @property
    def has_failed(self) -> bool:
        return bool(self._mismatch or self._collapse or self._worst[0] < self._floor_db)

    def add(
        self, number: int, label: str, references: Sequence[Array], outputs: Sequence[Array]
    ) -> None:
        self._last_call = number
        self._mismatch = self._mismatch or self._mismatch_in(label, references, outputs)
        if self._mismatch:
            return
        outputs = self._as_sets(number, references, list(outputs))
        for index, (expected, actual) in enumerate(zip(references, outputs, strict=True)):
            name, reached = self._judge.names[index], sqnr_db(expected, actual)
            if reached < self._worst[0]:
                self._worst = (reached, f"{name} {label}", number, index, expected)
            self._outputs_db[name] = min(reached, self._outputs_db.get(name, reached))
            self._calls_db[number] = min(reached, self._calls_db.get(number, reached))
            if not self._judge.checks_slices:
                continue
            for lost in collapsed_slices(expected, actual, self._slice_floor_db):
                self._collapses.setdefault((index, lost.axis, lost.start), lost)
                self._collapse = self._collapse or (
                    f"the slice {lost} of {name} {label} has collapsed to {lost.sqnr_db:.1f} dB "
                    f"{_UNLESS_UNCHECKED}"
                )
        for row, part in zip(self._energies, self._judge.parts, strict=True):
            sides = (side[part.output][part.index] for side in (references, outputs))
            row += [energy.sum() for energy in signal_and_noise(*sides)]

    def judgement(self) -> Judgement:
        if self._mismatch:
            return Judgement(-MAX_SQNR_DB, self._mismatch)
        (reached, place, call, output, expected), problem = self._worst, self._collapse
        if reached < self._floor_db:
            problem = f"{place} is at {reached:.1f} dB, below the {self._floor_db:.4g} dB required"
            problem += self._smallness(output, expected)
        return Judgement(
            reached,
            problem or next(self._lost_parts(), None),
            tuple((key[0], lost) for key, lost in self._collapses.items()),
            call,
            self._outputs_db,
            self._last_call,
            self._calls_db,
        )

    def _mismatch_in(
        self, label: str, references: Sequence[Array], outputs: Sequence[Array]
    ) -> str | None:
        if len(outputs) != len(references):
            return f"it has {len(outputs)} outputs, not {len(references)}"
        for name, expected, actual in zip(self._judge.names, references, outputs, strict=True):
            if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
                said = [f"{array.dtype}{list(array.shape)}" for array in (actual, expected)]
                return f"{name} {label} is {said[0]}, not {said[1]}"
        return None

    def _as_sets(
        self, number: int, references: Sequence[Array], outputs: list[Array]
    ) -> list[Array]:
        """Puts the rows of each selected output into the order of its reference."""
        for selection in self._judge.selections:
            expected = references[selection.output]
            actual = aligned(expected, outputs[selection.output], selection.axis)
            # A lone label has no other places to agree in, so a quarter of the calls may differ.
            # The first may not, as devices are checked on it.
            may_differ = number and self._near_ties < max(len(self._judge.calls), number) // 4
            if may_differ and expected.size < 10 and sqnr_db(expected, actual) < self._floor_db:
                self._near_ties, actual = self._near_ties + 1, expected
            outputs[selection.output] = actual
        return outputs

    def _smallness(self, output: int, expected: Array) -> str:
        """Says so if this output is far smaller than usual, where an ordinary error drowns it."""
        power = mean_square(expected)
        ratio = np.sqrt(self._judge.usual_power(output) / power) if power else 0.0
        is_notable = ratio >= _NOTABLY_SMALLER
        return f" (its values are {ratio:,.0f} times smaller than usual)" if is_notable else ""

    def _lost_parts(self) -> Iterator[str]:
        decibels = to_db(self._energies[:, 0], self._energies[:, 1])
        for part, reached in zip(self._judge.parts, decibels, strict=True):
            if reached < self._floor_db:
                yield (
                    f"the small part {part} of {self._judge.names[part.output]} is at "
                    f"{reached:.1f} dB, below the {self._floor_db:.4g} dB required "
                    f"{_UNLESS_UNCHECKED}"
                )


def mean_square(values: Array) -> float:
    return float(signal_and_noise(values, values)[0].sum() / max(values.size, 1))
