"""Turns the cost and the outputs of each call of a workload into figures of generation."""

from collections.abc import Sequence
from itertools import pairwise, takewhile
from statistics import median

from deploykit.bench.judging.statistics import NS_PER_MS
from deploykit.devices.runner.protocol import Measurement
from deploykit.formats.generation import DecodingStep, Generation, Transcript
from deploykit.formats.workload import CallArrays, Workload, chosen_token, eager_tokens
from deploykit.support.tensors import Array

_MS_PER_S = 1000


class _Costs:
    """What a stretch of calls costs, as the median of the rounds' medians."""

    def __init__(self, rounds: Sequence[Measurement], *, emulated: bool) -> None:
        self._rounds, self._emulated = rounds, emulated

    def ms(self, calls: range) -> float | None:
        total_ns = None if self._emulated else self._total(calls, "wall_ns")
        return total_ns and total_ns / NS_PER_MS

    def instructions(self, calls: range, per: int | None = 1) -> int | None:
        total = self._total(calls, "instructions")
        return round(total / per) if total and per else None

    def per_second(self, calls: range, tokens: int | None) -> float | None:
        ms = self.ms(calls)
        return tokens * _MS_PER_S / ms if ms and tokens else None

    def step(self, calls: range, context: int | None, *, probe: bool = False) -> DecodingStep:
        ms, instructions = self.ms(calls), self.instructions(calls)
        return DecodingStep(context=context, probe=probe, ms=ms, instructions=instructions)

    def _total(self, calls: range, figure: str) -> float | None:
        medians = []
        for done in self._rounds:
            parts = [[getattr(each.calls[n], figure) for n in calls] for each in done.iterations]
            if totals := [sum(values) for values in parts if values and None not in values]:
                medians.append(median(totals))
        return float(median(medians)) if medians else None


def summarize_generation(
    workload: Workload,
    rounds: Sequence[Measurement],
    transcript: Transcript | None,
    *,
    emulated: bool,
) -> Generation | None:
    """Returns None for a workload that yields no tokens and states no length of audio."""
    ends = [number + 1 for number, call in enumerate(workload.calls) if call.token is not None]
    if not (ends or workload.audio_s):
        return None
    costs, prompt = _Costs(rounds, emulated=emulated), workload.prompt_tokens
    prefill, decode = (range(ends[0]), range(ends[0], ends[-1])) if ends else (range(0), range(0))
    total_ms = costs.ms(range(sum(call.context is None for call in workload.calls)))
    audio_ms = (workload.audio_s or 0) * _MS_PER_S
    steps = _steps(workload, ends, costs)
    return Generation(
        tokens=len(ends),
        prompt_tokens=prompt,
        audio_s=workload.audio_s,
        first_token_ms=costs.ms(prefill),
        prefill_tokens_per_s=costs.per_second(prefill, prompt),
        decode_tokens_per_s=costs.per_second(decode, len(ends) - 1),
        real_time_factor=total_ms / audio_ms if total_ms and audio_ms else None,
        first_token_instructions=costs.instructions(prefill),
        instructions_per_prompt_token=costs.instructions(prefill, prompt),
        instructions_per_token=costs.instructions(decode, len(ends) - 1),
        steps=steps,
        context_slowdown=_slowdown(steps),
        transcript=transcript,
    )


def _steps(workload: Workload, ends: Sequence[int], costs: _Costs) -> tuple[DecodingStep, ...]:
    """A step is all the calls from one token to the next."""
    prompt, spans = workload.prompt_tokens, [range(*pair) for pair in pairwise(ends)]
    steps = [
        costs.step(spans[index], prompt and prompt + index + 1)
        for index in (sorted({0, len(spans) - 1}) if spans else ())
    ]
    steps += [
        costs.step(range(number, number + 1), call.context, probe=True)
        for number, call in enumerate(workload.calls)
        if call.context is not None
    ]
    return tuple(steps)


def _slowdown(steps: Sequence[DecodingStep]) -> float | None:
    if len(steps) < 2:
        return None
    fullest = max(reversed(steps), key=lambda step: step.context or 0)
    first, last = (step.ms or step.instructions for step in (steps[0], fullest))
    return last / first if first and last else None


def transcribe(
    workload: Workload, stored: Sequence[CallArrays], outputs: Sequence[Sequence[Array]]
) -> Transcript | None:
    """`outputs` are those of each call on the device. Without a token to check, there is none.

    The recorded tokens say how far the device's text is known. They may be the program's own, so
    agreement is counted against the eager model's outputs, which `stored` has.
    """
    if not (eager := eager_tokens(workload, stored)):
        return None
    tokens = [
        (call.token, None if call.token_id is None else call.token_id == chosen_token(arrays))
        for call, arrays in zip(workload.calls, outputs, strict=True)
        if call.token is not None
    ]
    same = [text for text, _ in takewhile(lambda token: token[1] is not False, tokens)]
    agreeing = sum(chosen_token(outputs[number]) == token for number, token in eager.items())
    return Transcript(text="".join(same), tokens=len(same), checked=len(eager), agreeing=agreeing)
