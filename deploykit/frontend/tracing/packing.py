"""Traces packed sequences as padded ones, since a packing's sizes depend on values."""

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


class _Padded(rnn.PackedSequence):
    """Stands in for a PackedSequence, without the fields that depend on the lengths."""

    steps: Tensor  # Time comes first. The padding may hold anything.
    lengths: Tensor

    def __new__(cls, steps: Tensor, lengths: Tensor) -> Self:
        made = tuple.__new__(cls)
        made.steps, made.lengths = steps, lengths
        return made

    def __getattribute__(self, name: str) -> Any:
        if name in (*rnn.PackedSequence._fields, "_replace"):
            raise RuntimeError(f"a PackedSequence cannot be traced through its {name}")
        return super().__getattribute__(name)

    def times(self) -> Tensor:
        return torch.arange(self.steps.shape[0]).unsqueeze(1)


@contextmanager
def packing_as_padding(module: nn.Module) -> Iterator[None]:
    """Replaces torch's two functions under every name by which they were imported."""
    stand_ins = {id(rnn.pack_padded_sequence): _pack, id(rnn.pad_packed_sequence): _pad}
    is_recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())
    with ExitStack() as stack:
        for holder in list(sys.modules.values()) if is_recurrent else ():
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if id(value) in stand_ins:
                    stack.enter_context(patch.object(holder, name, stand_ins[id(value)]))
        for kind in (nn.LSTM, nn.GRU, nn.RNN):
            stack.enter_context(patch.object(kind, "forward", _taking_padded(kind.forward)))
        yield


def _pack(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> _Padded:
    lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
    return _Padded(input.transpose(0, 1) if batch_first else input, lengths.long())


def _pad(
    sequence: _Padded,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    is_padding = (sequence.times() >= sequence.lengths).unsqueeze(2)
    steps = sequence.steps.masked_fill(is_padding, padding_value)
    if total_length is None:  # The result then ends with the longest sequence.
        longest: Any = sequence.lengths.amax(0).item()
        torch._check(longest >= 1)
        torch._check(longest <= steps.shape[0])
        steps = steps[:longest]
    elif total_length != steps.shape[0]:
        steps = F.pad(steps, (0, 0, 0, 0, 0, total_length - steps.shape[0]), value=padding_value)
    return steps.transpose(0, 1) if batch_first else steps, sequence.lengths


def _taking_padded(stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        return _run(self, input, hx) if isinstance(input, _Padded) else stock(self, input, hx)

    return forward


def _run(layer: nn.RNNBase, packed: _Padded, given: Any) -> tuple[_Padded, Any]:
    """Each sequence repeats to fill its padding, and is reversed for the backward direction.

    So no step needs a mask, and calibration sees real values even at steps that its data lacks.
    """
    x, last = packed.steps, packed.lengths.unsqueeze(0) - 1
    forward = packed.times() % packed.lengths
    orders = {"": forward, "_reverse": last - forward} if layer.bidirectional else {"": forward}
    parts, finals = (given,) if isinstance(given, Tensor) else given or (), list[State]()
    for depth in range(layer.num_layers):
        outputs = []
        for direction, order in orders.items():
            start = tuple(part[len(finals)] for part in parts)
            states = _states(layer, f"l{depth}{direction}", _at(x, order), start)
            finals.append(tuple(_at(each, last) for each in states))
            outputs.append(_at(states[0], order) if direction else states[0])
        x = torch.cat(outputs, 2)
    final = tuple(map(torch.cat, zip(*finals, strict=True)))
    return _Padded(x, packed.lengths), final if layer.mode == "LSTM" else final[0]


def _at(steps: Tensor, times: Tensor) -> Tensor:
    """Takes each sequence's steps at the times in its column. This copies whole rows at once."""
    rows = times * steps.shape[1] + torch.arange(steps.shape[1])
    return steps.flatten(0, 1).index_select(0, rows.flatten()).reshape(*times.shape, -1)


def _states(layer: nn.RNNBase, name: str, x: Tensor, start: State) -> State:
    """Returns the state after each step."""
    kinds = ("weight_ih", "bias_ih", "weight_hh", "bias_hh", "weight_hr")
    weights: dict[str, Any] = {kind: getattr(layer, f"{kind}_{name}", None) for kind in kinds}
    widths = (layer.proj_size or layer.hidden_size, layer.hidden_size)[: 1 + (layer.mode == "LSTM")]
    states = [start or tuple(x.new_zeros(x.shape[1], width) for width in widths)]
    for given in F.linear(x, weights["weight_ih"], weights["bias_ih"]).unbind():
        states.append(_step(layer.mode, given, states[-1], weights))
    return tuple(map(torch.stack, zip(*states[1:], strict=True)))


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
