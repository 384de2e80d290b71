"""Says which errors of an output matter, so that gradients can trace them back to the layers."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from deploykit.formats.evidence import OutputKind
from deploykit.verification.collapse import MIN_SLICE_SQNR_DB, Collapse
from deploykit.verification.judge import Judge

# Takes a judged tensor, its index among the outputs, and random signs. The square of an error's
# product with the result is on average the error's share of what the floors allow.
Direction = Callable[[Tensor, int | None, Tensor], Tensor]


def error_directions(judge: Judge, collapses: Sequence[tuple[int, Collapse]]) -> Direction:
    """The slices in `collapses` count by themselves too, as do the outputs' small parts."""
    floors = judge.floors

    def direction(values: Tensor, output: int | None, signs: Tensor) -> Tensor:
        if output is None or judge.kinds[output] is not OutputKind.LOGITS:
            return signs * weights(values, output).sqrt()
        # For small errors, the KL divergence is half their variance under the probabilities.
        probabilities = values.softmax(-1).nan_to_num(0)
        weighted = probabilities.sqrt() * signs
        centred = weighted - probabilities * weighted.sum(-1, keepdim=True)
        rows = max(1, values.numel() // values.shape[-1])
        pooled = _weight(judge.usual_power(output) * values.numel(), floors.pooled_logits_db)
        plain = weights(values, output).sqrt() if floors.sqnr_is_given else pooled**0.5
        return torch.add(centred / math.sqrt(2 * rows * floors.max_kl), signs * plain)

    def weights(values: Tensor, output: int | None) -> Tensor:
        found = torch.full_like(values, _weight(_energy(values), judge.floor_db(output)))
        lost = [collapse.index for index, collapse in collapses if index == output]
        for part in lost:
            found[part] += _weight(_energy(values[part]), MIN_SLICE_SQNR_DB) / len(lost)
        for small in (each.index for each in judge.parts if each.output == output):
            found[small] += _weight(_energy(values[small]), floors.min_sqnr_db)
        return found

    return direction


def _energy(values: Tensor) -> float:
    return values[values.abs() < torch.finfo().max / 2].double().square().sum().item()


def _weight(energy: float, floor_db: float) -> float:
    """The inverse of the error's energy that this floor allows."""
    return min(1e30, 10 ** (min(floor_db, 200) / 10) / energy) if energy else 0.0
