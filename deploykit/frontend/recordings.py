"""Gathers the recordings that calibrate and verify a model with named methods."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from deploykit.formats.options import ExportOptions
from deploykit.frontend.calls import Calls, Schedule, verifies_on_noise
from deploykit.frontend.capture import Capture
from deploykit.frontend.driving_samples import driving_samples
from deploykit.frontend.media_files import MOST_FILES
from deploykit.frontend.method_set import MethodSet
from deploykit.frontend.recording import RecordedCall, Recorder, Recording
from deploykit.frontend.samples import Samples
from deploykit.frontend.spread import held_out_positions, spread_order, spread_part
from deploykit.frontend.state import moving_state
from deploykit.frontend.streams import MOST_CALLS, DataCall, Stream, eager_stream
from deploykit.frontend.structure import Tensors
from deploykit.frontend.user_code import blamed_on
from deploykit.support.errors import BadInputError
from deploykit.support.progress import log, step, warn_once

_MOST_HELD_OUT = 4  # Every plan is simulated on all the calls of each.
_MOST_BYTES = 1 << 30


class Recordings:
    """The first of `verification` calls every method, and is the one that devices replay."""

    def __init__(
        self, methods: MethodSet, captures: Mapping[str, Capture], options: ExportOptions
    ) -> None:
        self.methods, self.sample = methods, None
        self.calibration: list[Recording] = []
        self.verification: list[Recording] = []
        self.samples_judged = 1
        self.rounded: dict[str, Any] = {}
        self._driving: Sequence[Any] = ()  # The samples for drive().
        self._plans: dict[str, Calls] = {}  # Without drive(), each method's own calls.
        self._samples = self._samples_by_method(captures, options)
        self.recorder = Recorder(methods, captures, self._samples)
        if methods.whole.drive:
            self._driving = driving_samples(methods, options)
            self._drive(self._driving)
        else:
            self._call_in_turn(captures, options)

    @property
    def count(self) -> int:
        """How many samples the user gave."""
        return len(self._driving) + sum(it.count for it in self._samples.values() if it.provided)

    @property
    def generates(self) -> bool:
        """Whether drive() yields tokens, and so feeds the outputs of some calls to later ones."""
        return any(call.token for call in self.verification[0])

    @cached_property
    def moving_state(self) -> frozenset[str]:
        models = self.methods.models
        longest = max(self.calibration or self.verification, key=len)

        def run() -> None:
            for call in longest:
                models[call.method](call.inputs)

        return moving_state(self.methods.first.module, self.methods.reset, run)

    def streams(self) -> Iterator[Stream]:
        """Each sample of drive() is a stream of its own. Without it, the methods take turns."""
        models, made = self.methods.models, 0
        goes_on = bool(self.moving_state or self.methods.first.attribute_state.counters)
        if self._plans:
            yield eager_stream(models, self._all_data_in_turn, goes_on=goes_on)
            return
        for at in spread_order(len(self._driving)):
            if made < MOST_CALLS:
                calls = self.recorder.eager(self._driving[at])
                made += len(calls)
                yield [
                    DataCall(it.method, it.inputs, _label(number, it, at), at, it.outputs)
                    for number, it in enumerate(calls)
                ]
        if goes_on:
            recorded = [*chain.from_iterable(self.calibration or self.verification)]
            joined = [DataCall(it.method, it.inputs, "in a long run") for it in recorded]
            yield _while_it_runs(eager_stream(models, lambda: joined, goes_on=True))

    def _all_data_in_turn(self) -> Iterator[DataCall]:
        turns = zip_longest(*(plan.all_data(name) for name, plan in self._plans.items()))
        calls = filter(None, chain.from_iterable(turns))
        return (replace(call, label=f"{call.label} of {call.method}") for call in calls)

    def schedule(self, method: str) -> "RecordedCalls":
        return RecordedCalls(self, method)

    def everything(self) -> Iterator[Tensors]:
        for calls in (*self.verification, *self.calibration):
            yield from (call.inputs for call in calls)
        for samples in self._samples.values():  # Only a part of these is recorded.
            yield from samples.everything()

    def includes_example(self) -> bool:
        return True  # A failure is never blamed on a placeholder, as no example is judged alone.

    def range_warnings(self) -> Iterator[str]:
        return chain.from_iterable(each.range_warnings() for each in self._samples.values())

    def _samples_by_method(
        self, captures: Mapping[str, Capture], options: ExportOptions
    ) -> dict[str, Samples]:
        """Without drive(), the model file's own data is that of its first method."""
        whole, found = self.methods.whole, dict[str, Samples]()
        for name, model in self.methods.models.items():
            if whole.drive and model.calibration:
                warn_once(f"{model.name} is calibrated by drive(), so its own data is not used.")
            if whole.drive or found:
                own = None if whole.drive else model.calibration
                found[name] = Samples(replace(model, calibration=own), captures[name].shapes, None)
                continue
            hooks: dict[str, Any] = {"calibration": model.calibration or whole.calibration}
            path = Path(options.calibration) if options.calibration else None
            model = replace(model, preprocess=whole.preprocess, **hooks)
            found[name] = Samples(model, captures[name].shapes, path, options)
        return found

    def _drive(self, samples: Sequence[Any]) -> None:
        whole, size, judged = self.methods.whole, 0, list[tuple[Any, Recording]]()
        with step("Recording the calls of drive()") as note:
            if whole.workload:
                with blamed_on("workload()"):
                    sample = whole.workload()
                judged.append((sample, self.recorder.eager(sample)))
            held = held_out_positions(len(samples), _MOST_HELD_OUT)
            rest = [index for index in spread_order(len(samples)) if index not in held]
            calibrating: dict[int, Recording] = {}
            # The first sample always calibrates. The others follow for as long as there is room.
            for done, index in enumerate([*rest[:1], *held, *rest[1:]]):
                if size > _MOST_BYTES:
                    log.info("The calls for %d samples fill 1 GB, so no more calibrate", done)
                    break
                note(f"sample {done + 1} of {len(samples)}")
                calls = self.recorder.eager(samples[index])
                if index in held or (not any(map(self._is_whole, judged)) and index):
                    judged.append((samples[index], calls))
                else:
                    calibrating[index] = [replace(call, outputs=[]) for call in calls]
                size += self.recorder.size_bytes(calls)
            self.calibration = [calibrating[index] for index in sorted(calibrating)]
        self.provided, self.held_out = bool(samples), bool(self.calibration and judged)
        if not any(map(self._is_whole, judged)) and samples:
            judged.append((samples[0], self.recorder.eager(samples[0])))
            self.held_out = False
        judged.sort(key=self._is_whole, reverse=True)
        self.sample, self.verification = judged[0][0], [calls for _, calls in judged]
        if missing := self._missing(self.verification[0]):
            raise BadInputError(
                f"No sample makes drive() call every method: {missing[0]} is left out, and "
                "could not be verified.",
                "Call it in drive(), or take it out of the methods.",
            )
        self.samples_judged = len(self.verification)
        if self.methods.shares_state:
            # Only a second use shows whether a method really resets or replaces the state.
            with suppress(BadInputError):  # The eager model may not allow one.
                last = self.verification[-1]
                twice = self.recorder.replayed([*last, *last])
                self.verification[max(1, len(self.verification) - 1) :] = [twice]

    def _call_in_turn(self, captures: Mapping[str, Capture], options: ExportOptions) -> None:
        """Each method gets its own samples and sizes. They take turns, in the order given."""
        self._plans = plans = {
            name: Calls(captures[name], samples, with_noise=verifies_on_noise(options))
            for name, samples in self._samples.items()
        }

        def in_turn(by_method: Mapping[str, Iterable[Tensors]]) -> Recording:
            turns = zip_longest(*by_method.values())
            return self.recorder.replayed(
                RecordedCall(name, inputs)
                for turn in turns
                for name, inputs in zip(by_method, turn, strict=True)
                if inputs is not None
            )

        self.verification = [in_turn({name: plan.inputs for name, plan in plans.items()})]
        self.calibration = [in_turn({name: _some_calibration(it) for name, it in plans.items()})]
        with_inputs = [each for each in self._samples.values() if each.specs]
        self.provided = all(each.provided for each in with_inputs)
        self.held_out = all(each.held_out for each in with_inputs)

    def _missing(self, calls: Recording) -> list[str]:
        return [name for name in self.methods.models if name not in {c.method for c in calls}]

    def _is_whole(self, judged: tuple[Any, Recording]) -> bool:
        return not self._missing(judged[1])


def _some_calibration(plan: Calls) -> Iterable[Tensors]:
    """Recorded calls stay in memory, so a sequence is cut short, and other data thinned out."""
    if plan.sequence:
        return islice(plan.calibration(), MOST_FILES)
    return spread_part(plan.calibration(), MOST_FILES)


def _while_it_runs(stream: Stream) -> Iterator[DataCall]:
    """The eager model may not allow one sample's calls to follow another's."""
    with suppress(BadInputError):
        yield from stream


def _label(number: int, call: RecordedCall, sample: int) -> str:
    return f"in call {number + 1} ({call.method}) for sample {sample + 1}"


class RecordedCalls(Schedule):
    """One method's part in the recordings."""

    def __init__(self, recordings: Recordings, method: str) -> None:
        self._recordings, self._method = recordings, method
        self._places = [
            (sample, number)
            for sample, calls in enumerate(recordings.verification)
            for number, call in enumerate(calls)
            if call.method == method
        ]
        own = [recordings.verification[sample][number] for sample, number in self._places]
        self.inputs, self.references = [c.inputs for c in own], [c.outputs for c in own]
        self.labels = [
            f"in call {number + 1} ({method}) of verifying sequence {sample + 1}"
            for sample, number in self._places
        ]
        self.distinct = self.unseen = self.first_extra = len(own)
        self.probes = sorted({0, len(own) // 2, len(own) - 1})
        self.held_out, self.rounded = recordings.held_out, recordings.rounded
        self.sequence, self.moving_state = False, recordings.moving_state
        # What only this method writes and others read is judged like an output, as it is planned.
        writes, uses = recordings.methods.writes, recordings.recorder.uses
        others = [name for name in writes if name != method]
        self.passed_on = sorted(
            name
            for name in writes[method]
            if any(name in uses[other] for other in others)
            and not any(name in writes[other] for other in others)
        )

    def calibration(self) -> Iterator[Tensors]:
        recorded = chain.from_iterable(self._recordings.calibration)
        return iter([c.inputs for c in recorded if c.method == self._method] or self.inputs)

    def streams(self) -> Iterator[Stream]:
        return self._recordings.streams()

    def standalone(self, number: int) -> Tensors:
        sample, place = self._places[number]
        return self._recordings.recorder.standalone(self._recordings.verification[sample], place)
