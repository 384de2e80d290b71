"""DK117 An activation that is not one kernel

What: SiLU, Mish, Hardsigmoid, Softplus or ELU, or a GELU or Hardswish written out by hand.
Why: Each is decomposed into several float ops, some outside XNNPACK. In int8 the tensor is also
dequantized before and quantized after, which costs more than the convolutions around it.
Example:
    nn.Sequential(nn.Conv2d(16, 64, 1), nn.SiLU())
Remedy: `export` writes it in ops that XNNPACK has, and in int8 fuses into one lookup table.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    arguments,
    aten,
    constant_inputs,
    elements,
    first_input,
    is_op,
    op_name,
    variable_inputs,
)
from deploykit.graph.relayout import is_elementwise
from deploykit.graph.running import evaluate
from deploykit.rules.rulebook.rule import Context, Match, Phase

KERNELS = "Unary|Sigmoid|GELU"
PHASE = Phase.EARLY
_MAX_WRITTEN_OPS = 12
_KNOWN: list[tuple[Any, dict[str, str]]] = [
    (aten.gelu.default, {}),
    (aten.gelu.default, {"approximate": "tanh"}),
    (aten.hardswish.default, {}),
]
_MAGNITUDES = torch.cat([torch.linspace(0, 8, 257), torch.logspace(1, 6, 41)])
_POINTS = torch.cat([-_MAGNITUDES, _MAGNITUDES])


def match(node: Node, context: Context) -> Match | None:
    name = op_name(node)
    if not is_elementwise(node):
        return None
    if name in _FORMS:
        form = _mish_as_table if name == "mish" and context.quantizes else _FORMS[name]
        message = f"{name} is several float ops, and no int8 kernel"
        return Match(
            message, lambda build: form(build, first_input(node), arguments(node)), waste=0.8
        )
    return _written_out(node) if is_op(node, aten.mul.Tensor, aten.div.Tensor) else None


def _silu(build: Builder, x: Node, _: dict[str, Any]) -> Node:
    return build.mul(x, build(aten.sigmoid.default, x))


def _mish(build: Builder, x: Node, _: dict[str, Any]) -> Node:
    """tanh(softplus(x)) = 1 - 2 / (1 + (1 + exp(x))²)"""
    denominator = build.add(build.square(build.add(build(aten.exp.default, x), 1.0)), 1.0)
    return build.mul(x, build.add(build(aten.div.Tensor, build.like(x, -2.0), denominator), 1.0))


def _mish_as_table(build: Builder, x: Node, _: dict[str, Any]) -> Node:
    """Builds Mish without constants, so that XNNPACK can fuse it. In float this is slower."""
    gate = build(aten.hardtanh.default, x, -30.0, 30.0)
    for op in (aten.neg, aten.sigmoid, aten.log, aten.neg, aten.tanh):
        gate = build(op.default, gate)
    return build.mul(x, gate)


def _hardsigmoid(build: Builder, x: Node, _: dict[str, Any]) -> Node:
    return build(aten.hardtanh.default, build.add(build.mul(x, 1 / 6), 0.5), 0.0, 1.0)


def _softplus(build: Builder, x: Node, given: dict[str, Any]) -> Node:
    """softplus(z) = relu(z) - log(sigmoid(|z|))"""
    z = build.mul(x, given["beta"])
    tail = build(aten.log.default, build(aten.sigmoid.default, build(aten.abs.default, z)))
    return build.mul(build.sub(build(aten.relu.default, z), tail), 1 / given["beta"])


def _elu(build: Builder, x: Node, given: dict[str, Any]) -> Node:
    negative = build.mul(build(aten.clamp.default, x, None, 0.0), given["input_scale"])
    below = build.mul(build.sub(build(aten.exp.default, negative), 1.0), given["alpha"])
    return build.mul(build.add(build(aten.relu.default, x), below), given["scale"])


_FORMS: dict[str, Callable[[Builder, Node, dict[str, Any]], Node]] = {
    "silu": _silu,
    "mish": _mish,
    "hardsigmoid": _hardsigmoid,
    "softplus": _softplus,
    "elu": _elu,
}


def _written_out(result: Node) -> Match | None:
    """Recognizes a function of one tensor by its values, however it is spelled."""
    steps, frontier = list[Node](), {result}
    while len(steps) < _MAX_WRITTEN_OPS:
        node = max(frontier)
        if not (
            is_elementwise(node) and all(elements(value) == 1 for value in constant_inputs(node))
        ):
            return None
        if steps and not set(node.users) <= set(steps):
            return None
        steps.insert(0, node)
        frontier = frontier - {node} | set(variable_inputs(node))
        if not frontier:
            return None
        source = max(frontier)
        if len(frontier) == 1 and len(steps) > 2 and (found := _identify(steps, source)):
            return found
    return None


def _identify(steps: list[Node], source: Node) -> Match | None:
    """Evaluates the steps at many points, and looks for an activation with the same values."""
    values = {source: _POINTS}
    for node in steps:
        values |= {scalar: value.reshape(()) for scalar, value in constant_inputs(node).items()}
        values[node] = evaluate(node, values)
    for op, options in _KNOWN:
        if torch.allclose(values[steps[-1]], op(_POINTS, **options), 1e-6, 2e-6):
            break
    else:
        return None
    message = f"{op.__name__.partition('.')[0]} is written out as {len(steps)} ops"
    return Match(message, lambda build: build(op, source, **options), nodes=steps)
