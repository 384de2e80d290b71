"""Sees a sum of parallel branches as layers of one input, and adds those layers up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    FLOAT_ONLY,
    arguments,
    aten,
    constant,
    first_input,
    generic_shape,
    is_float,
    is_float_op,
    only_user,
    op_name,
    rank,
    shape,
)

_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


@dataclass(frozen=True)
class Term:
    node: Node
    factor: Tensor  # One for each channel.


@dataclass
class Sum:
    """A tensor as the sum of its `terms` and of `shift`. The `steps` compute that now."""

    axis: int
    shift: Tensor
    terms: list[Term]
    steps: list[Node]

    @classmethod
    def of(cls, root: Node, axis: int) -> "Sum":
        zeros = torch.zeros(shape(root)[axis])
        total, pending = cls(axis, zeros, [], []), [Term(root, zeros + 1)]
        while pending:
            term = pending.pop()
            node, is_own = term.node, term.node is root or only_user(term.node)
            if not (is_own and is_linear_step(node, axis)):
                total.terms.append(term)
                continue
            total.steps.append(node)
            name, (left, right) = op_name(node), _operands(node)
            value, factor = constant(right), term.factor * (-1 if name == "sub" else 1)
            if value is None:
                pending += [Term(right, factor), Term(left, term.factor)]
            elif name in ("add", "sub"):
                total.shift = total.shift + factor * value.flatten()
                pending.append(Term(left, term.factor))
            else:
                pending.append(Term(left, factor * value.flatten() ** (1 if name == "mul" else -1)))
        return total


def is_linear_step(node: Node, axis: int) -> bool:
    """Whether it adds tensors of one shape, or applies a constant for each channel."""
    if not is_float_op(node, *_ARITHMETIC) or node.kwargs or node.meta.get(FLOAT_ONLY):
        return False
    if not all(map(is_float, node.args)):
        return False
    left, right = _operands(node)
    if constant(left) is not None or generic_shape(left) != generic_shape(node):
        return False
    if (value := constant(right)) is None:
        return op_name(node) in ("add", "sub") and generic_shape(right) == generic_shape(node)
    is_finite = bool((1 / value if op_name(node) == "div" else value).isfinite().all())
    return is_finite and value.dim() == rank(node) and value.numel() == value.shape[axis]


def _operands(node: Node) -> tuple[Node, Node]:
    left, right = node.args
    assert isinstance(left, Node)
    assert isinstance(right, Node)
    return left, right


@dataclass(frozen=True)
class Branch:
    """A term as a chain of layers, from its input on. An empty chain is the identity."""

    term: Term
    layers: tuple[tuple[Node, LinearMap], ...]

    @property
    def source(self) -> Node:
        return self.layers[0][1].input if self.layers else self.term.node

    @property
    def window(self) -> LinearMap | None:
        """The layer whose kernel and stride the whole chain has."""
        layers = [layer for _, layer in self.layers]
        return min(layers, key=lambda layer: layer.is_pointwise, default=None)

    def as_layer(self, like: LinearMap) -> LinearMap:
        ones = torch.ones(like.outputs, 1)
        layer = replace(like.pointwise(ones), groups=like.outputs)
        for at, (_, each) in enumerate(self.layers):
            layer = layer.then(each) if at else each
        return layer.then_affine(self.term.factor, torch.zeros(()))


def branches(term: Term, axis: int) -> Iterator[Branch]:
    """Yields the term as a branch of ever earlier tensors."""
    branch = Branch(term, ())
    while True:
        yield branch
        node = branch.source
        layer = LinearMap.of(node) or as_depthwise(node)
        if not layer or layer.channel_axis != axis or layer.transposed or node.meta.get(FLOAT_ONLY):
            return
        later = branch.window
        if not only_user(node) or (later and not layer.composes_with(later)):
            return
        branch = Branch(term, ((node, layer), *branch.layers))


def as_depthwise(node: Node) -> LinearMap | None:
    if not is_float_op(node, aten.avg_pool2d.default) or rank(node) != 4:
        return None
    given, channels = arguments(node), shape(node)[1]
    kernel, stride, padding = (
        (*values, *values)[:2]
        for values in (
            given["kernel_size"],
            given["stride"] or given["kernel_size"],
            given["padding"],
        )
    )
    if given["ceil_mode"] or (any(padding) and not given["count_include_pad"]):
        return None
    weight = torch.full(
        (channels, 1, *kernel), 1 / (given["divisor_override"] or math.prod(kernel))
    )
    return LinearMap(
        first_input(node), weight, None, stride, padding, (1, 1), channels, False, (0, 0)
    )


def outline_of(parallel: Sequence[Branch]) -> LinearMap | None:
    """Returns the shape of one layer that covers all these branches, if there is such a layer."""
    windows = [window for branch in parallel if (window := branch.window)]
    if not windows or len({len(window.kernel) for window in windows}) > 1:
        return None
    first, source = windows[0], parallel[0].source
    if len(windows) < len(parallel):
        windows.append(first.pointwise(torch.empty(1, 1)))
    if len({(window.stride, *map(sum, _spans(window))) for window in windows}) > 1:
        return None  # Their results would not line up at every size.
    kernel, padding, dilation = [], [], []
    for axis in range(len(first.kernel)):
        places = sorted({place for window in windows for place in _places(window)[axis]})
        dilation.append(math.gcd(*(place - places[0] for place in places)) or 1)
        kernel.append((places[-1] - places[0]) // dilation[-1] + 1)
        padding.append(-places[0])
    groups = math.gcd(*(layer.groups for branch in parallel for _, layer in branch.layers))
    outputs, inputs = (shape(it)[first.channel_axis] for it in (parallel[0].term.node, source))
    weight = torch.empty(outputs, inputs // groups, *kernel, device="meta")
    geometry = {"padding": tuple(padding), "dilation": tuple(dilation), "groups": groups}
    return replace(first, input=source, weight=weight, bias=None, **geometry)  # type: ignore[arg-type]


def merged(outline: LinearMap, parallel: Sequence[Branch]) -> LinearMap:
    weight, bias = torch.zeros(outline.weight.shape), torch.zeros(outline.outputs)
    for branch in parallel:
        layer = branch.as_layer(outline).regrouped(outline.groups)
        taps = (
            slice(whole.index(own[0]), whole.index(own[-1]) + 1, max(1, own.step // whole.step))
            for own, whole in zip(_places(layer), _places(outline), strict=True)
        )
        weight[(slice(None), slice(None), *taps)] += layer.weight
        bias += layer.bias_or_zeros()
    return replace(outline, weight=weight, bias=bias)


def _places(layer: LinearMap) -> list[range]:
    """For each axis, where the taps of the first output lie in the input."""
    axes = zip(layer.kernel, layer.padding, layer.dilation, strict=True)
    return [range(-padding, size * step - padding, step) for size, padding, step in axes]


def _spans(layer: LinearMap) -> list[tuple[int, int]]:
    return [(places[0], places[-1]) for places in _places(layer)]
