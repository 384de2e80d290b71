"""The error of ARM's fp16 kernels, which round every partial sum. An x86 host does not show it."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from deploykit.backends.xnnpack.lowering.half import FP16_RELATIVE_NOISE
from deploykit.graph.nodes import op_name

_SAMPLED_SUMS = 1024
# A drift is the same in many outputs, so later layers do not average it away as they do noise.
_DRIFT_WEIGHT = 4


def summation_error(node: Node, values: Mapping[Node, Tensor], result: Tensor) -> Tensor:
    """Returns the standard deviation of each value's error, for a Linear, convolution or bmm."""
    left, right = (values[side].detach() for side in node.args[:2] if isinstance(side, Node))
    if op_name(node) == "bmm":
        random_walk = FP16_RELATIVE_NOISE * left.shape[-1] / 2
        share = random_walk + _DRIFT_WEIGHT * max(0.0, _tried(left, right) - 2 * random_walk)
        return (result.square().mean() * share).sqrt().expand_as(result)
    # A partial sum moves from zero to the result, and strays from that line as its terms scatter.
    assert callable(node.target)
    scatter: Tensor = node.target(left.square(), right.square(), None, *node.args[3:])
    return (FP16_RELATIVE_NOISE * right[0].numel() * (result.square() / 3 + scatter / 6)).sqrt()


def _tried(left: Tensor, right: Tensor) -> float:
    """Measures the relative error of a sample of the product's sums, by adding them up in fp16.

    Attention over uniform input, such as silence, adds many similar terms that round the same way.
    """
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
