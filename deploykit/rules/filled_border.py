"""DK146 A border that is filled with a value for each channel

What: Padding between two layers that is then overwritten with the first layer's bias, as the
training form of DBB and ECBSR does it.
Why: Each edge costs a copy of the whole tensor, and the two layers cannot become one.
Example:
    padded = F.pad(self.conv1x1(x), (1, 1, 1, 1))
    padded[:, :, :1] = padded[:, :, -1:] = padded[..., :1] = padded[..., -1:] = self.bias
Remedy: `export` subtracts that value in the first layer, pads with zeros in the second, and adds
it back in the second's bias.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.linear_sums import as_depthwise
from deploykit.graph.nodes import (
    aten,
    constant,
    constant_inputs,
    first_input,
    is_op,
    is_static,
    only_user,
    shape,
)
from deploykit.graph.relayout import pad_margins
from deploykit.graph.running import evaluate
from deploykit.rules.rulebook.rule import Context, Match, Phase

BACKENDS = ("xnnpack", "qnnpack")
PHASE = Phase.EARLY


def match(node: Node, context: Context) -> Match | None:
    later = LinearMap.of(node) or as_depthwise(node)
    if not (later and later.kernel and not later.reads_zeros and is_static(node)):
        return None
    steps = [later.input]
    while is_op(steps[0], aten.slice_scatter.default) and constant(steps[0].args[1]) is not None:
        steps.insert(0, first_input(steps[0]))
    pad = steps[0]
    if len(steps) == 1 or not is_op(pad, aten.constant_pad_nd.default):
        return None
    earlier, margins = LinearMap.of(source := first_input(pad)), pad_margins(pad)
    if not (earlier and earlier.kernel and all(map(only_user, (source, *steps)))):
        return None
    padding = tuple(margins.get(2 + axis, (0, 0))[0] for axis in range(len(later.kernel)))
    if min(padding) < 0 or (filling := _filling(steps, padding)) is None:
        return None

    def rewrite(build: Builder) -> Node:
        # The model works the bias out again, so what is left may be only a rounding error.
        is_bias = torch.allclose(filling, earlier.bias_or_zeros(), rtol=1e-6, atol=1e-7)
        first = replace(earlier, bias=None if is_bias else earlier.bias_or_zeros() - filling)
        second = replace(later.after_affine(torch.ones_like(filling), filling), padding=padding)
        return second.emit(build, first.emit(Builder(source)))

    return Match("a border is written edge by edge", rewrite, waste=1.0, nodes=steps)


def _filling(steps: list[Node], padding: tuple[int, ...]) -> Tensor | None:
    """Each channel's value, if the steps give the tensor just such a border of this width."""
    last = first_input(steps[0])
    inside = value = torch.full(shape(last), torch.nan)
    for step in steps:
        last, value = step, evaluate(step, {**constant_inputs(step), last: value})
    widths = [width for each in reversed(padding) for width in (each, each)]
    is_inside = torch.nn.functional.pad(inside, widths).isnan()
    if not any(padding) or not torch.equal(is_inside, value.isnan()):
        return None
    border = value.transpose(0, 1)[:, ~is_inside[:, 0]]
    return border[:, 0] if (border == border[:, :1]).all() and border.isfinite().all() else None
