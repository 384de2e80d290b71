"""The calls that one use of a model makes. An artifact stores them, and the runner replays them."""

from collections.abc import Sequence
from dataclasses import dataclass

from deploykit.support.documents import Record
from deploykit.support.tensors import Array

WORKLOAD_FILE = "workload.npz"


class WorkloadCall(Record):
    method: str
    # If drive() yielded a token right after this call, this is the token as text.
    token: str | None = None
    # That token's number, if it is also the place of the call's largest output in its last row.
    # It is usually the exported program's choice. The stored outputs give the eager model's.
    token_id: int | None = None
    # This is set on a probe, which is a decoding step with so many tokens in its context. Probes
    # come last. They are timed, but their outputs mean nothing and they count in no total.
    context: int | None = None


class Workload(Record):
    """The calls run in order, from the program's initial state."""

    calls: tuple[WorkloadCall, ...]
    driven: bool  # Whether drive() made the calls. Otherwise each method is called once.
    prompt_tokens: int | None = None
    audio_s: float | None = None


@dataclass(frozen=True)
class CallArrays:
    inputs: Sequence[Array]
    outputs: Sequence[Array]  # What the eager model returns. A probe has none.


def array_name(call: int, role: str, index: int) -> str:
    return f"call{call}.{role}{index}"


def named_arrays(calls: Sequence[CallArrays]) -> dict[str, Array]:
    return {
        array_name(number, role, index): array
        for number, call in enumerate(calls)
        for role, arrays in (("input", call.inputs), ("output", call.outputs))
        for index, array in enumerate(arrays)
    }


def eager_tokens(workload: Workload, arrays: Sequence[CallArrays]) -> dict[int, int | None]:
    """The eager model's choice in each step that can be checked, by the number of the call."""
    return {
        number: chosen_token(arrays[number].outputs)
        for number, call in enumerate(workload.calls)
        if call.token_id is not None
    }


def chosen_token(outputs: Sequence[Array]) -> int | None:
    """The token that greedy decoding takes, if the first output holds logits."""
    if not outputs or not outputs[0].ndim or not outputs[0].size:
        return None
    return int(outputs[0].reshape(-1, outputs[0].shape[-1])[-1].argmax())
