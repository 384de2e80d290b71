"""Reads a node's op, arguments, shape and origin."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, TypeGuard

import torch
from sympy import nextprime, sympify
from torch import Tensor
from torch.fx import Node
from torch.utils._sympy.functions import Max, Min

from deploykit.graph.origin import Origin as Origin

aten: Any = torch.ops.aten

STATE = "deploykit_state"  # This meta key marks a buffer that the model writes to.
STATE_PREFIX = "state_"  # The name of such a buffer begins with this.
FLOAT_ONLY = "deploykit_float_only"  # This meta key marks a statistic, which int8 would distort.
FP32_ONLY = "deploykit_fp32_only"  # This one marks values that may be too small even for fp16.
# This key of a node's custom meta keeps it channels-last in the delegate. A reshape that has it
# must leave the batch and the channels as they are.
STAYS_CHANNELS_LAST = "deploykit_stays_channels_last"
# This attribute of a graph's ShapeEnv has the example's value of each size that depends on data.
TYPICAL_SIZES = "deploykit_typical_sizes"
REARRANGEMENTS = (aten.reshape.default, aten.permute.default)
SMALL_INTEGERS = (torch.uint8, torch.int8, torch.int16)  # float32 holds all of their values.
GENERIC_SIZE = 10**13
_LEAST_GENERIC = GENERIC_SIZE // 1000  # A stride may have divided it.
_OTHER_PRIMES = "deploykit_other_primes"
_ORIGIN = "deploykit_origin"


def state_name(path: str) -> str:
    """The name that a buffer has in the graph of every method."""
    return STATE_PREFIX + re.sub(r"\W", "__", path)


def origin(node: Node) -> Origin | None:
    found: Origin | None = node.meta.get("custom", {}).get(_ORIGIN)
    return found


def label(node: Node) -> str:
    place = origin(node)
    return place.label if place else node.name


def stable_names(nodes: Iterable[Node]) -> dict[Node, str]:
    """Names nodes by their module and op, in a way that does not depend on weights or data."""
    seen, names = Counter[str](), {}
    for node in nodes:
        name = f"{place.label if (place := origin(node)) else ''}:{op_name(node)}"
        seen[name] += 1
        names[node] = name if seen[name] == 1 else f"{name}#{seen[name]}"
    return names


def set_origin(node: Node, place: Origin | None) -> None:
    # "custom" is the one key that tracing and lowering carry along.
    node.meta["custom"] = {_ORIGIN: place} if place else {}


def is_op(node: object, *targets: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def is_float_op(node: object, *targets: object) -> TypeGuard[Node]:
    return is_op(node, *targets) and is_float(node)


def op_name(node: Node) -> str:
    """Returns one name for all overloads and dialects: 'permute' for aten.permute_copy.default.

    The name is empty for a node that calls no function, such as an input or a weight.
    """
    schema = getattr(node.target, "_schema", None)
    name: str = schema.name.rpartition("::")[2] if schema else getattr(node.target, "__name__", "")
    return name.strip("_").removesuffix("_copy") if name != "_to_copy" else "to"


def dequantizes(node: Node) -> bool:
    return op_name(node).startswith("dequantize")


def arguments(node: Node) -> dict[str, Any]:
    """Every argument of an ATen call by its schema's name, defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {entry.name: entry.default_value for entry in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_tensor(node: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def is_float(node: object) -> bool:
    return is_tensor(node) and node.meta["val"].dtype == torch.float32


def rank(node: Node) -> int:
    return int(node.meta["val"].dim())


def shape(node: Node) -> tuple[int, ...]:
    """Returns the node's shape. A dynamic axis has the size of the example input."""
    value = node.meta["val"]
    value = value[0] if isinstance(value, tuple | list) else value
    return tuple(
        _typical(size.node) if isinstance(size, torch.SymInt) else size for size in value.shape
    )


def _typical(size: Any) -> int:
    if size.hint is None and (known := getattr(size.shape_env, TYPICAL_SIZES, None)):
        value = size.expr.xreplace(known)
        return max(1, int(value)) if isinstance(value, int) or value.is_number else 1
    return int(size.hint or 1)


def dynamic_axes(node: Node) -> list[int]:
    sizes = enumerate(node.meta["val"].shape)
    return [
        axis for axis, size in sizes if not isinstance(size, int) and size.node.expr.free_symbols
    ]


def generic_shape(node: Node) -> tuple[int, ...]:
    """Returns the shape with a distinct large prime for each dynamic size.

    Two such shapes are equal only if they are equal for every input.
    """

    def generic(size: Any) -> int:
        if isinstance(size, int):
            return size
        expression, environment = size.node.expr, size.node.shape_env
        symbols = list(environment.var_to_range)
        primes = {symbol: _prime(symbols.index(symbol)) for symbol in expression.free_symbols}
        others = vars(environment).setdefault(_OTHER_PRIMES, {})

        def own_prime(part: Any) -> int:
            return int(others.setdefault(part, _prime(len(others), 2 * GENERIC_SIZE)))

        # At a large prime, min(50, size) and size % 8 would look like fixed sizes.
        limited = {part: own_prime(part) for part in expression.atoms(Min, Max)}
        value = int(sympify(expression.xreplace(limited)).subs(primes))
        return own_prime(expression) if primes and value < _LEAST_GENERIC else value

    return tuple(map(generic, node.meta["val"].shape))


@cache
def _prime(index: int, above: int = GENERIC_SIZE) -> int:
    return int(nextprime(above, index + 1))


def open_shape(sizes: Sequence[int]) -> list[int] | None:
    """Replaces the dynamic size of a generic shape by -1. Returns None if there are several."""
    opened = [-1 if size > _LEAST_GENERIC else size for size in sizes]
    return opened if opened.count(-1) <= 1 else None


def is_static(node: Node) -> bool:
    return not dynamic_axes(node)


def elements(node: Node) -> int:
    return math.prod(shape(node))


def constant(argument: object) -> Tensor | None:
    """The value of a weight or a number; None for anything that depends on the inputs."""
    if isinstance(argument, int | float):
        return torch.tensor(float(argument))
    if isinstance(argument, Node) and argument.op == "get_attr" and not argument.meta.get(STATE):
        value = getattr(argument.graph.owning_module, str(argument.target), None)
        return value if isinstance(value, Tensor) else None
    return None


def tensor_inputs(node: Node) -> list[Node]:
    return list(filter(is_tensor, node.all_input_nodes))


def variable_inputs(node: Node) -> list[Node]:
    return [source for source in tensor_inputs(node) if constant(source) is None]


def constant_inputs(node: Node) -> dict[Node, Tensor]:
    values = {source: constant(source) for source in node.all_input_nodes}
    return {source: value for source, value in values.items() if value is not None}


def describe_shapes(node: Node) -> str:
    inputs = ", ".join(str(list(shape(source))) for source in variable_inputs(node))
    return f"{inputs} -> {list(shape(node))}"
