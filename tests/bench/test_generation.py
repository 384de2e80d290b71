"""The figures of generation, from calls whose costs and outputs are known."""

from types import SimpleNamespace

import numpy as np
import pytest

from deploykit.bench.generation import summarize_generation, transcribe
from deploykit.devices.runner.protocol import CallCost
from deploykit.formats.workload import CallArrays, Workload, WorkloadCall

CALLS = (
    WorkloadCall(method="encode"),
    *(
        WorkloadCall(method="decode", token=text, token_id=number)
        for text, number in (("a", 0), ("b", None), ("c", 2), ("d", 1))
    ),
    WorkloadCall(method="decode", context=100),
)
WORKLOAD = Workload(calls=CALLS, driven=True, prompt_tokens=8, audio_s=2)


def round_of(*milliseconds):
    calls = [CallCost(wall_ns=ms * 10**6, instructions=ms * 1000) for ms in milliseconds]
    return SimpleNamespace(iterations=[SimpleNamespace(calls=calls)])


def test_rates_come_from_the_median_round_and_leave_the_probes_out():
    rounds = [round_of(60, 40, 10, 20, 30, 50), round_of(*[1] * 6), round_of(*[900] * 6)]
    found = summarize_generation(WORKLOAD, rounds, None, emulated=False)
    assert (found.first_token_ms, found.prefill_tokens_per_s) == (100, 80)
    assert (found.decode_tokens_per_s, found.real_time_factor) == (50, pytest.approx(0.08))
    assert [(step.context, step.ms) for step in found.steps] == [(9, 10), (11, 30), (100, 50)]
    assert found.context_slowdown == 5


def test_an_emulator_gives_counts_and_no_times():
    found = summarize_generation(WORKLOAD, [round_of(60, 40, 10, 20, 30, 50)], None, emulated=True)
    assert (found.first_token_instructions, found.instructions_per_prompt_token) == (
        100_000,
        12_500,
    )
    assert (found.instructions_per_token, found.context_slowdown) == (20_000, 5)
    times = (found.first_token_ms, found.decode_tokens_per_s, found.real_time_factor)
    assert {*times, found.prefill_tokens_per_s, *(step.ms for step in found.steps)} == {None}


def logits(*chosen):
    return [[], *([np.eye(3)[token]] for token in chosen), []]


def stored(*chosen):
    return [CallArrays((), outputs) for outputs in logits(*chosen)]


def test_the_text_ends_where_the_device_would_choose_another_token():
    eager, outputs = stored(0, 0, 2, 1), logits(0, 0, 1, 1)
    found = transcribe(WORKLOAD, eager, outputs)
    assert (found.text, found.tokens, found.agreeing, found.checked) == ("ab", 2, 2, 3)
    assert transcribe(Workload(calls=CALLS[2:3], driven=True), eager[2:3], outputs[2:3]) is None


def test_agreement_is_with_the_eager_model_and_not_with_the_recorded_tokens():
    found = transcribe(WORKLOAD, stored(0, 0, 1, 0), logits(0, 0, 2, 1))
    assert (found.text, found.agreeing, found.checked) == ("abcd", 1, 3)
