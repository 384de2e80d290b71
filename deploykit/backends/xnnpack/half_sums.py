"""The error of ARM's fp16 kernels, which round every partial sum. An x86 host does not show it."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from deploykit.backends.xnnpack.half import FP16_RELATIVE_NOISE
from deploykit.graph.nodes import op_name

_SAMPLED_SUMS = 1024
# A drift is the same in many outputs, so later layers do not average it away as they do noise.
_DRIFT_WEIGHT = 4


def summation_noise(node: Node, values: Mapping[Node, Tensor]) -> float:
    """For a Linear, convolution or bmm: the error's energy as a share of the result's."""
    left, right = (values[it].detach() for it in node.args[:2] if isinstance(it, Node))
    if op_name(node) != "bmm":
        return FP16_RELATIVE_NOISE * right[0].numel() / 2
    random_walk = FP16_RELATIVE_NOISE * left.shape[-1] / 2
    return random_walk + _DRIFT_WEIGHT * max(0.0, _tried(left, right) - 2 * random_walk)


def _tried(left: Tensor, right: Tensor) -> float:
    """Attention over silence or sky adds up many like terms, which all round the same way."""
    if not (left.numel() and right.numel()):
        return 0.0
    generator = torch.Generator().manual_seed(0)
    batch, row, column = (
        torch.randint(size, (_SAMPLED_SUMS,), generator=generator)
        for size in (*left.shape[:2], right.shape[2])
    )
    terms = (left[batch, row] * right[batch, :, column]).numpy()
    exact = terms.sum(1, np.float64)
    with np.errstate(all="ignore"):
        rounded = terms.astype(np.float16).cumsum(1)[:, -1]
        share = np.square(rounded - exact).sum() / (np.square(exact).sum() + 1e-30)
    return float(np.nan_to_num(share, nan=1.0, posinf=1.0))
