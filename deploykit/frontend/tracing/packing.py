"""Traces packed sequences as padded ones with a mask, since a packing's sizes depend on values."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import rnn

State = tuple[Tensor, ...]  # The hidden state, and for an LSTM also the cell state.


class _Masked(rnn.PackedSequence):
    """Stands in for a PackedSequence, without the fields that depend on the lengths."""

    steps: Tensor  # Time comes first, and the padding is zero.
    lengths: Tensor

    def __new__(cls, steps: Tensor, lengths: Tensor) -> Self:
        made = tuple.__new__(cls)
        made.steps, made.lengths = steps, lengths
        return made

    def __getattribute__(self, name: str) -> Any:
        if name in (*rnn.PackedSequence._fields, "_replace"):
            raise RuntimeError(f"a PackedSequence cannot be traced through its {name}")
        return super().__getattribute__(name)

    def remaining(self) -> Tensor:
        """How many steps each sequence has left at each step, in a shape that broadcasts."""
        return (self.lengths - torch.arange(self.steps.shape[0]).unsqueeze(1)).unsqueeze(2)


@contextmanager
def packing_as_masks(module: nn.Module) -> Iterator[None]:
    """Replaces torch's two functions under every name by which they were imported."""
    stand_ins = {id(rnn.pack_padded_sequence): _pack, id(rnn.pad_packed_sequence): _pad}
    is_recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())
    with ExitStack() as stack:
        for holder in list(sys.modules.values()) if is_recurrent else ():
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if id(value) in stand_ins:
                    stack.enter_context(patch.object(holder, name, stand_ins[id(value)]))
        for kind in (nn.LSTM, nn.GRU, nn.RNN):
            stack.enter_context(patch.object(kind, "forward", _taking_masks(kind.forward)))
        yield


def _pack(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> _Masked:
    lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
    packed = _Masked(input.transpose(0, 1) if batch_first else input, lengths.long())
    packed.steps = packed.steps.masked_fill(packed.remaining() <= 0, 0)
    return packed


def _pad(
    sequence: _Masked,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    steps = sequence.steps
    if padding_value:
        steps = steps.masked_fill(sequence.remaining() <= 0, padding_value)
    if total_length is None:  # The result then ends with the longest sequence.
        longest: Any = sequence.lengths.amax(0).item()
        torch._check(longest >= 1)
        torch._check(longest <= steps.shape[0])
        steps = steps[:longest]
    elif total_length != steps.shape[0]:
        steps = F.pad(steps, (0, 0, 0, 0, 0, total_length - steps.shape[0]), value=padding_value)
    return steps.transpose(0, 1) if batch_first else steps, sequence.lengths


def _taking_masks(stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        return _run(self, input, hx) if isinstance(input, _Masked) else stock(self, input, hx)

    return forward


def _run(layer: nn.RNNBase, packed: _Masked, given: Any) -> tuple[_Masked, Any]:
    x, remaining, is_lstm = packed.steps, packed.remaining(), layer.mode == "LSTM"
    inside, last = (test.to(x.dtype) for test in (remaining > 0, remaining == 1))
    widths = (layer.proj_size or layer.hidden_size, layer.hidden_size)[: 1 + is_lstm]
    zeros, finals = tuple(x.new_zeros(x.shape[1], width) for width in widths), list[State]()
    for depth in range(layer.num_layers):
        outputs = []
        for direction in ("", "_reverse")[: 1 + layer.bidirectional]:
            parts = (given,) if isinstance(given, Tensor) else given or ()
            start = tuple(part[len(finals)] for part in parts)
            states = _states(layer, f"l{depth}{direction}", x, start, zeros, inside)
            finals.append(tuple(it[0] if direction else (it * last).sum(0) for it in states))
            outputs.append(states[0])
        x = torch.cat(outputs, 2) * inside
    final = tuple(map(torch.stack, zip(*finals, strict=True)))
    return _Masked(x, packed.lengths), final if is_lstm else final[0]


def _states(
    layer: nn.RNNBase, name: str, x: Tensor, start: State, zeros: State, inside: Tensor
) -> State:
    """Returns the state after each step. Going backward, it waits until its sequence begins."""
    weights = {
        kind: getattr(layer, f"{kind}_{name}", None)
        for kind in ("weight_ih", "bias_ih", "weight_hh", "bias_hh", "weight_hr")
    }
    inputs, masks = F.linear(x, weights["weight_ih"], weights["bias_ih"]).unbind(), inside.unbind()  # type: ignore[arg-type]
    is_backward, state, after = name.endswith("reverse"), start or zeros, {}
    for at in sorted(range(len(inputs)), reverse=is_backward):
        state = _step(layer.mode, inputs[at], state, weights)
        if is_backward:
            state = tuple(it * masks[at] for it in state)
        if is_backward and start:
            state = tuple(it + own * (1 - masks[at]) for it, own in zip(state, start, strict=True))
        after[at] = state
    return tuple(map(torch.stack, zip(*map(after.get, sorted(after)), strict=True)))


def _step(mode: str, given: Tensor, state: State, weights: dict[str, Any]) -> State:
    recurrent = F.linear(state[0], weights["weight_hh"], weights["bias_hh"])
    if mode == "LSTM":
        admit, keep, new, emit = (given + recurrent).chunk(4, 1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
        hidden, projection = emit.sigmoid() * cell.tanh(), weights["weight_hr"]
        return hidden if projection is None else F.linear(hidden, projection), cell
    if mode == "GRU":
        ours, theirs = given.chunk(3, 1), recurrent.chunk(3, 1)
        reset, keep = ((ours[gate] + theirs[gate]).sigmoid() for gate in (0, 1))
        new = (ours[2] + reset * theirs[2]).tanh()
        return (new + keep * (state[0] - new),)
    return ((given + recurrent).relu() if mode == "RNN_RELU" else (given + recurrent).tanh(),)
