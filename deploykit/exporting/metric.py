"""The user's own measure of quality, for the eager model and for the artifact."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from deploykit.artifact import Artifact, TaskMetric
from deploykit.errors import BadInputError
from deploykit.exporting.execute import open_artifact
from deploykit.model.loading import Model
from deploykit.model.samples import Samples
from deploykit.model.structure import Tensors, with_tensors
from deploykit.model.user_code import blamed_on
from deploykit.progress import log, step


def task_metric(model: Model, samples: Samples, artifact: Artifact) -> TaskMetric | None:
    """evaluate() gets a function that is called as the model is, and answers in its structure."""
    evaluate = model.evaluate
    if evaluate is None:
        return None

    def score(flat: Callable[[Tensors], Sequence[Any]]) -> float:
        def run(*positional: Any, **keywords: Any) -> Any:
            values = model.signature.flatten(positional, keywords)
            outputs = flat(samples.conform(values, "The input that evaluate() passed"))
            return with_tensors(model.example_result, map(torch.as_tensor, outputs))

        with blamed_on("evaluate()"):
            if not math.isfinite(value := float(evaluate(run))):
                raise ValueError(f"it returned {value}")
        return value

    with step("Running evaluate()"), open_artifact(artifact) as exported:
        try:
            model.reset()
            eager = score(model)
            model.reset()
            return TaskMetric(eager=eager, exported=score(lambda inputs: exported(*inputs)))
        except BadInputError as error:  # It gates nothing, and may be a training script's own.
            log.warning("%s; the artifact has no metric.", error.message.rstrip("."))
            return None
