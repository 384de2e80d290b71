"""The object that drive() and evaluate() are given. It is called like the user's own module."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from deploykit.frontend.data.samples import Samples
from deploykit.frontend.structure import Tensors, tensor_leaves, with_tensors
from deploykit.support.errors import BadInputError

# Takes a method's inputs and its name, and returns its outputs.
Execute = Callable[[Tensors, str], Sequence[Any]]


class App:
    def __init__(self, methods: Mapping[str, Samples], execute: Execute, caller: str) -> None:
        self.__methods, self.__execute, self.__caller = methods, execute, caller
        self.__begun = self.__finished = 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in self.__methods:
            raise AttributeError(
                f"{name!r} is none of the exported methods ({', '.join(self.__methods)})"
            )
        return partial(self.__call, name)

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        return self.__getattr__("forward")(*positional, **keywords)

    def count_calls_(self) -> tuple[int, int]:
        """How many calls began, and how many of them ended without an error."""
        return self.__begun, self.__finished

    def __call(self, name: str, /, *positional: Any, **keywords: Any) -> Any:
        self.__begun += 1
        samples, model = self.__methods[name], self.__methods[name].model
        if model.is_method and (changed := model.signature.other_constant(positional, keywords)):
            raise BadInputError(
                f"{self.__caller} passes another {changed} to {model.name} than its example has, "
                "but only tensors can change from call to call.",
                f"Make {changed} a tensor, in the example too.",
            )
        values = model.signature.flatten(positional, keywords)
        inputs = samples.conform(values, f"The input that {self.__caller} passed")
        outputs = self.__execute(inputs, name)
        self.__finished += 1
        # With --bool-as-int, the program returns integers where the model has bool.
        pairs = zip(
            map(torch.as_tensor, outputs), tensor_leaves(model.example_result).values(), strict=True
        )
        results = (found.bool() if own.dtype == torch.bool else found for found, own in pairs)
        return with_tensors(model.example_result, results)
