"""Finds state that a model keeps outside its buffers, which tracing would freeze.

A tensor attribute of a fixed shape becomes a buffer. Any other state is refused by its name.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deploykit.frontend.data.noise import noise_like
from deploykit.frontend.state import Snapshot, tensor_attributes, write_count
from deploykit.frontend.structure import FlatModule, Tensors, tensor_leaves
from deploykit.frontend.user_code import blamed_on, seeded
from deploykit.support.accuracy import MAX_SQNR_DB, is_only_nan, sqnr_db
from deploykit.support.errors import BadInputError, VerificationError
from deploykit.support.tensors import Array

_SAME_DB = 100.0  # Two runs of the same float32 arithmetic differ by less than this.
_NAMED = 4

Call = Callable[[], object]


@dataclass(frozen=True)
class AttributeState:
    """What changes in a module from call to call, and could not be made a buffer."""

    changing: tuple[str, ...] = ()
    counters: tuple[str, ...] = ()  # These go on changing, and so may begin to matter later.
    matters: bool = False  # Whether the results already depend on any of it.

    def require_none_that_matters(self, model: str) -> None:
        if self.matters:
            place = f"in {listed(self.changing)}" if self.changing else "outside the module"
            raise VerificationError(
                f"No artifact was written: {model} keeps state {place}, and the program would "
                "have it frozen at its first value.",
                "Keep it in a tensor of a fixed shape from register_buffer(), or pass it in and "
                "out as an input and an output."
                + " Random numbers from a generator of its own must be an input too."
                * (not self.changing),
            )


def listed(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - _NAMED} more" if len(paths) > _NAMED else ""
    return ", ".join(f"self.{path}" for path in paths[:_NAMED]) + more


def adopt_attribute_state(
    module: nn.Module, methods: Sequence[tuple[FlatModule, Tensors]]
) -> AttributeState:
    """`methods` are those of `module`, each with its example. The state is left as it was."""
    rounds = zip(*([example, *noise_like(example)] for _, example in methods), strict=True)
    calls = [
        partial(flat.structured, inputs)
        for turn in rounds
        for (flat, _), inputs in zip(methods, turn, strict=True)
    ]
    # An example of zeros may leave state as it is, so one round of noise follows it.
    two_rounds, start = calls[: 2 * len(methods)], Snapshot(module)
    first = _results(two_rounds)
    is_changed = bool(start.changed_attributes())
    _restore(start)
    if not is_changed:  # A global variable or a closure can still hold state.
        again = _results(two_rounds)
        _restore(start)
        return AttributeState(matters=_differ(first, again))
    found = _tensor_state(module, calls)
    _restore(start)
    for part, name in found:
        part.register_buffer(name, vars(part).pop(name), persistent=False)
    return _remaining_state(module, calls)


def _remaining_state(module: nn.Module, calls: Sequence[Call]) -> AttributeState:
    """Compares the model with one whose attributes are put back before each call."""
    start = Snapshot(module)
    free = _results(calls)
    changing, later = start.changed_attributes(), Snapshot(module)
    free += _results(calls)
    counters = later.changed_attributes(with_tensors=False)
    _restore(start)
    frozen = [each for _ in range(2) for each in _results(calls, start.restore_attributes)]
    _restore(start)
    return AttributeState(tuple(changing), tuple(counters), _differ(free, frozen))


def _tensor_state(module: nn.Module, calls: Sequence[Call]) -> list[tuple[nn.Module, str]]:
    """Finds the tensor attributes that some call writes to, and whose old value some call reads.

    An attribute that is only written, as weight_norm's and a debugging aid are, is no state.
    """
    read, written, unfit = (set[tuple[nn.Module, str]]() for _ in range(3))
    # An attribute of the class would hide a buffer of the same name.
    places = [it for it in tensor_attributes(module) if not hasattr(type(it[0]), it[1])]
    for call in calls:
        before = {place: getattr(*place) for place in places if place not in unfit}
        versions = {place: write_count(tensor) for place, tensor in before.items()}
        with _Reads() as reads:
            _results([call])
        for place, old in before.items():
            new = getattr(*place, None)
            if not (isinstance(new, Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype)):
                unfit.add(place)
            elif new is not old or write_count(new) != versions[place]:
                written.add(place)
            is_moved = new is not old and any(getattr(*other, None) is old for other in places)
            if is_moved or id(old) in reads.tensors:
                read.add(place)
    return [place for place in places if place in (read & written) - unfit]


class _Reads(TorchFunctionMode):
    """Notes the identity of every tensor that is passed to a function of torch."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors = set[int]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensors.update(map(id, tensor_leaves((args, kwargs or {})).values()))
        return func(*args, **kwargs or {})


def _results(calls: Sequence[Call], before_each: Callable[[], None] = lambda: None) -> list[Array]:
    """Stops at a call that fails. If that is the example's, loading reports it afterwards."""
    results: list[Array] = []
    with suppress(BadInputError), blamed_on(""), seeded(), torch.no_grad():
        for call in calls:
            before_each()
            tensors = tensor_leaves(call()).values()
            results += [each.detach().double().numpy().copy() for each in tensors]
    return results


def _restore(start: Snapshot) -> None:
    start.restore_attributes()
    start.restore()


def _differ(some: Sequence[Array], others: Sequence[Array]) -> bool:
    if len(some) != len(others):
        return True
    pairs = zip(some, others, strict=True)
    reached = (sqnr_db(one, other) for one, other in pairs if not is_only_nan(one))
    return min(reached, default=MAX_SQNR_DB) < _SAME_DB
