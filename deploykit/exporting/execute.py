"""Calls an artifact from Python, on this computer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from deploykit.backends.runtime import HostRuntime, RuntimeFailureError
from deploykit.formats.artifact import Artifact, load_artifact
from deploykit.support.errors import BadInputError, VerificationError
from deploykit.support.tensors import Array


@contextmanager
def open_artifact(artifact: Artifact | Path | str) -> Iterator[Callable[..., list[Array]]]:
    """A function from the manifest's inputs, as tensors or arrays in any layout, to its outputs.

    With several methods, its `method` keyword names one. State lasts as long as the function.
    """
    opened = artifact if isinstance(artifact, Artifact) else load_artifact(artifact)
    methods = {method.name: method.inputs for method in opened.manifest.methods}
    methods = methods or {"forward": opened.manifest.inputs}

    def run(*inputs: Any, method: str = "forward") -> list[Array]:
        if (specs := methods.get(method)) is None:
            raise BadInputError(
                f"{opened.program} has no method {method!r}.",
                f"Pass method= with one of {', '.join(methods)}.",
            )
        if len(inputs) != len(specs):
            wanted = ", ".join(f"{spec.name} {spec}" for spec in specs)
            raise BadInputError(
                f"The program takes {len(specs)} inputs, not {len(inputs)}.", f"Pass {wanted}."
            )
        arrays = list(map(_as_array, inputs))
        try:
            return runtime.run(
                [spec.conform(it, "The input") for spec, it in zip(specs, arrays, strict=True)],
                method,
            )
        except RuntimeFailureError as error:
            message = f"{opened.program} failed: {error}."
            remedy = "Check that the inputs are valid for the model."
            if most := opened.manifest.verification.max_candidates:
                remedy += (
                    f" If they give more than {most:,} candidates, or a long chain of overlapping "
                    "boxes, add them to the calibration data and export again."
                )
            raise VerificationError(message, remedy) from error

    with HostRuntime(opened.backend) as runtime:
        runtime.load(opened.program)
        yield run


def _as_array(value: Any) -> Array:
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # NumPy has no such type.
        value = value.float()
    return np.asarray(value.detach() if hasattr(value, "detach") else value)
