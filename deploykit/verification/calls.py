"""Decides which calls of a method calibrate an export, steer its search, or test its result."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import torch

from deploykit.formats.config.options import ExportOptions
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.capture import Capture
from deploykit.frontend.data.noise import noise_like
from deploykit.frontend.data.offsets import with_valid_offsets
from deploykit.frontend.data.samples import MOST_TESTS, Samples, numpy_dtype
from deploykit.frontend.data.spread import spread_order
from deploykit.frontend.state import moving_state, written_buffers
from deploykit.frontend.structure import Tensors
from deploykit.graph.running import plain
from deploykit.support.accuracy import is_only_nan
from deploykit.support.errors import BadInputError
from deploykit.support.tensors import Array
from deploykit.verification.streams import MOST_CALLS, DataCall

_DYNAMIC_FRACTIONS = (0.0, 0.4, 1.0)
_MIN_CALLS = 3  # State that export cannot see shows only from the second call on.
_LONGEST_SEQUENCE, _JOINED_SAMPLES = 64, 16


class Schedule(ABC):
    """The calls that steer the search for one method, in order, and those that calibrate it."""

    inputs: list[Tensors]
    references: list[list[Array]]  # What the eager model returns for each.
    labels: list[str]
    distinct: int  # So many of the first calls differ from each other.
    unseen: int  # So many have inputs that calibration has not seen.
    first_extra: int  # The calls from this one on are unusual, at other sizes, or the example.
    held_out: bool
    sequence: list[Tensors] | bool  # The samples, if they are one stream through the model's state.
    moving_state: frozenset[str]  # The buffers that have not settled when calibration ends.
    passed_on: Sequence[str] = ()  # The state that this method fills for others.
    rounded: dict[str, Any]  # A backend keeps here, by digest, the weights that it has rounded.

    @abstractmethod
    def calibration(self) -> Iterator[Tensors]: ...

    def distinct_calibration(self) -> Iterator[Tensors]:
        """Leaves out the calls that repeat other calls' data, which would mislead a fit."""
        return self.calibration()

    def standalone(self, number: int) -> Tensors:
        """That call, in a form that can run without those before it."""
        return self.inputs[number]


class Calls(Schedule):
    """The steering calls run in sequence from a fresh state: samples, and then other sizes."""

    def __init__(self, captured: Capture, samples: Samples, *, with_noise: bool = True) -> None:
        """Where no sample is held out, `with_noise` adds two calls of noise in their place."""
        self._model, self._shapes, self._samples = captured.model, captured.shapes, samples
        self._program = captured.program
        self.held_out, self.rounded = samples.held_out, {}
        self._tests: Collection[int] = samples.tests
        self.sequence, steering = False, samples.steering
        if self._changes_state():
            # Each call depends on all before it, so tests can have only the data's end.
            end = min(samples.count, MOST_CALLS)
            self._tests = tests = range(end - min(end // 8, MOST_TESTS), end)
            self.sequence = list(islice(samples.everything(), min(_LONGEST_SEQUENCE, tests.start)))
            steering = dict(enumerate(self.sequence))
        own = list(steering.values())
        self.noise = self._noise(own[0]) if with_noise and not self.held_out else []
        unusual = {} if self.sequence else samples.unusual
        sized = self._at_other_sizes(list(samples.steering.values()))
        self.inputs = [*own, *self.noise, *unusual.values(), *sized]
        self.distinct = len(self.inputs)
        self.unseen = len(sized) + (-(-len(own) // 4) if self.sequence else len(own))
        self.inputs += [own[0]] * (_MIN_CALLS - len(self.inputs))
        self.labels = [f"in call {number + 1}" for number in range(len(self.inputs))]
        named = [f"for sample {at + 1}" if samples.provided else "in call 1" for at in steering]
        named += ["for noise"] * len(self.noise) + [f"for sample {at + 1}" for at in unusual]
        named += [f"at the size {list(call[0].shape)}" for call in sized]
        self.labels[: len(named)] = named
        self.first_extra = len(own)
        example = self._model.signature.example
        self.references = self.eager_outputs(self.inputs)
        if samples.provided and samples.example_steers:
            with suppress(BadInputError):  # The sequence may have filled the model's cache.
                outputs = self.eager_outputs(
                    [*self.inputs, example] if self.sequence else [example]
                )[-1]
                # A placeholder for which the model itself gives only NaN can verify nothing.
                if not any(map(is_only_nan, outputs)):
                    self.inputs.append(example)
                    self.references.append(outputs)
                    self.labels.append("for the example input")

    def calibration(self) -> Iterator[Tensors]:
        """A short sequence keeps its last quarter out. Other sizes are calibrated too."""
        if self.sequence:
            count, numbered = self._samples.count, enumerate(self._samples.everything())
            is_whole = count > _LONGEST_SEQUENCE or count == 1
            kept = (sample for at, sample in numbered if at not in self._tests)
            return islice(kept, None if is_whole else count * 3 // 4)
        return chain(self._samples.calibration(), self._calibration_sizes)

    def distinct_calibration(self) -> Iterator[Tensors]:
        return self.calibration() if self.sequence else self._samples.calibration()

    @cached_property
    def moving_state(self) -> frozenset[str]:  # type: ignore[override]
        if not self.sequence:
            return frozenset()
        model = self._model
        return moving_state(
            model.module,
            model.reset,
            lambda: deque(map(model, chain(self.calibration(), self.noise)), maxlen=0),
        )

    def all_data(self, method: str) -> Iterator[DataCall]:
        """Past the limit, a sequence is cut short, and other data is thinned out evenly."""
        count = self._samples.count
        tests_first = sorted(spread_order(count), key=lambda at: at not in self._tests)
        chosen = range(count) if self.sequence else set(tests_first[:MOST_CALLS])
        given = self._samples.provided
        for at, sample in enumerate(self._samples.everything()):
            if at in chosen:
                label = f"for sample {at + 1}" if given else "in call 1"
                yield DataCall(
                    method, sample, label, (method, at) if given else None, (), at in self._tests
                )
        yield from (DataCall(method, call, "for noise") for call in self.noise)

    def eager_outputs(self, calls: Sequence[Tensors]) -> list[list[Array]]:
        self._model.reset()
        try:
            results = [self._model(call) for call in calls]
        finally:
            self._model.reset()
        for name, output in zip(self._model.output_names, results[0], strict=True):
            numpy_dtype(output, name)
        return [[output.numpy() for output in outputs] for outputs in results]

    @cached_property
    def _calibration_sizes(self) -> list[Tensors]:
        held_out = self._samples.held_out and self._shapes.bounds
        return (
            self._at_other_sizes(list(islice(self._samples.calibration(), _JOINED_SAMPLES)))
            if held_out
            else []
        )

    def _changes_state(self) -> bool:
        self._model.reset()
        with written_buffers(self._model.module) as written:
            self._model(next(iter(self._samples.steering.values())))
        self._model.reset()
        return bool(written)

    def _noise(self, sample: Tensors) -> list[Tensors]:
        """Leaves out the noise that the model itself fails on, or has no finite result for."""
        usable = []
        for call in noise_like(sample):
            with suppress(BadInputError):
                usual, outputs = self.eager_outputs([sample, call])
                pairs = zip(usual, outputs, strict=True)
                is_finite = all(np.isfinite(b).all() or not np.isfinite(a).all() for a, b in pairs)
                is_usable = is_finite and not any(map(is_only_nan, outputs))
                usable += [call] if is_usable and not all(map(torch.equal, call, sample)) else []
        return usable

    def _at_other_sizes(self, samples: Sequence[Tensors]) -> list[Tensors]:
        """The smallest, a middle and the largest size, unless the model gives only NaN for it."""
        fractions = _DYNAMIC_FRACTIONS if self._shapes.bounds else ()
        calls = [self._joined(samples, fraction) for fraction in fractions]
        return [call for call in calls if not any(map(is_only_nan, self.eager_outputs([call])[0]))]

    def _joined(self, samples: Sequence[Tensors], fraction: float) -> Tensors:
        """A longer input is several samples in a row, since one that repeats is nothing like real
        data. A shorter one keeps both of its ends, where a text has its special tokens."""
        result = []
        for index, (shape, sizes) in enumerate(
            zip(self._shapes.at(fraction), self._shapes.sizes, strict=True)
        ):
            dynamic = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
            if len(dynamic) != 1 or not all(sample[index].numel() for sample in samples):
                result.append(self._shapes.resized(samples[0], fraction)[index])
                continue
            axis, pieces, length = dynamic[0], [], 0
            for sample in cycle(samples):
                pieces.append(sample[index])
                if (length := length + sample[index].shape[axis]) >= shape[axis]:
                    break
            ending = min(shape[axis] // 2, pieces[-1].shape[axis] // 2)
            kept = [*range(shape[axis] - ending), *range(length - ending, length)]
            result.append(plain(torch.cat(pieces, axis).index_select(axis, torch.tensor(kept))))
        return with_valid_offsets(self._program, tuple(result))


def verifies_on_noise(options: ExportOptions) -> bool:
    """Static int8 without data is only for timing. Noise would move its layers to other formats."""
    return options.precision != NumberFormat.INT8


def typical_sample(samples: Samples, calls: Iterable[Tensors] | None = None) -> Tensors | None:
    """The call of median size, by default among the samples.

    Tracing fixes an axis of size 1, so no sample with a new one serves. Given calls are taken as
    they are, since decoding has only that size, and are then traced at size 2.
    """
    fitting = list(calls or ()) or [
        sample
        for sample in islice(samples.everything(), _LONGEST_SEQUENCE)
        if all(
            size > 1 or bound == size
            for tensor, spec in zip(sample, samples.specs, strict=True)
            for size, bound in zip(tensor.shape, spec.shape, strict=True)
        )
    ]
    fitting.sort(key=lambda sample: sum(tensor.numel() for tensor in sample))
    return fitting[len(fitting) // 2] if fitting else None
