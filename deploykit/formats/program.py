"""A lowered program, and what one of its methods declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from deploykit.support.documents import Record
from deploykit.support.tensors import TensorSpec


class StepOrigin(Record):
    step: int  # The instruction's number.
    ops: tuple[tuple[str, str], ...]  # Each op, with the user's module that it comes from.


@dataclass(frozen=True)
class Program:
    content: bytes
    origins: tuple[StepOrigin, ...] = ()
    operators: tuple[str, ...] = ()  # Set where reading them from the file would need torch.
    origins_by_method: Mapping[str, tuple[StepOrigin, ...]] = field(default_factory=dict)
    # For each method, this has the user's line for each instruction outside the delegate.
    places: Mapping[str, Mapping[int, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Method:
    inputs: tuple[TensorSpec, ...] | None = None  # None if the file does not declare them.
    outputs: tuple[TensorSpec, ...] | None = None
    operators: tuple[str, ...] = ()
    partitions: int = 0
    delegated_operators: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # What else it needs that not every engine has, such as a type.
    has_state: bool = False

    @property
    def needs(self) -> set[str]:
        return {*self.operators, *self.delegated_operators, *self.features}
