"""Streams all of the user's data through the eager model, for a last check of a written file."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from deploykit.frontend.model import Model
from deploykit.frontend.structure import Tensors
from deploykit.support.errors import BadInputError
from deploykit.support.tensors import Array

# A mean that moves by 0.2% in each call has all but settled after so many, and a model that takes
# 50 ms on this computer gets through them in minutes.
MOST_CALLS = 2000


@dataclass(frozen=True)
class DataCall:
    method: str
    inputs: Tensors
    label: str
    sample: object = None  # This tells the user's samples apart. Other calls have None.
    references: Sequence[Array] = ()
    is_test: bool = False  # Whether its sample set no range and steered no plan.


Stream = Iterable[DataCall]  # It begins in the initial state.


def eager_stream(
    models: Mapping[str, Model], calls: Callable[[], Iterable[DataCall]], *, goes_on: bool
) -> Iterator[DataCall]:
    """Gives each call its references. With `goes_on`, the calls repeat up to the limit."""

    def answered(call: DataCall) -> DataCall:
        try:
            outputs = models[call.method](call.inputs)
        except BadInputError as error:
            message = f"{error.message.rstrip('.')} ({call.label})."
            raise BadInputError(message, error.remedy) from error
        return replace(call, references=[output.numpy() for output in outputs])

    reset, made = next(iter(models.values())).reset, 0
    reset()
    try:
        for call in islice(calls(), MOST_CALLS):
            made += 1
            yield answered(call)
        # The model may not allow so many calls: a cache runs full, or a sum overflows.
        with suppress(BadInputError):
            while goes_on and 1 < made < MOST_CALLS:
                for call in islice(calls(), MOST_CALLS - made):
                    made += 1
                    label = f"in call {made} of a long run"
                    again = answered(replace(call, label=label, is_test=False))
                    if any(np.isnan(each).any() for each in again.references):
                        return
                    yield again
    finally:
        reset()
