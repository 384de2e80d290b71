"""Reads the sizes that a graph counts as it runs, such as how many scores pass a threshold."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import TYPICAL_SIZES, aten, is_tensor, op_name
from deploykit.graph.running import run_watched

# A slice has a size of its own if torch cannot tell whether it ends before the tensor does.
_COUNTING_OPS = ("nonzero", "index", "masked_select", "nms", "slice")


def counted_axes(node: Node) -> list[int]:
    """The axes whose size depends on the values of a tensor."""
    sizes = node.meta["val"].shape if is_tensor(node) else ()
    return [
        axis
        for axis, size in enumerate(sizes)
        if not isinstance(size, int) and free_unbacked_symbols(size)
    ]


def may_be_empty(node: Node) -> bool:
    sizes = (node.meta["val"].shape[axis] for axis in counted_axes(node))
    return not all(statically_known_true(size > 0) for size in sizes)


def counts(module: GraphModule) -> dict[Any, tuple[Node, int]]:
    """Maps the symbol of each counted size to the node and the axis where it first appears."""
    found: dict[Any, tuple[Node, int]] = {}
    for node in module.graph.nodes:
        for axis in counted_axes(node) if op_name(node) in _COUNTING_OPS else ():
            symbols = free_unbacked_symbols(node.meta["val"].shape[axis]) - {*_read_symbols(node)}
            found = dict.fromkeys(symbols, (node, axis)) | found
    return found


def note_typical_sizes(module: GraphModule, example: Sequence[Tensor]) -> None:
    """Lets costs be estimated at the sizes that the example gives."""
    if not (symbols := {node: (symbol, axis) for symbol, (node, axis) in counts(module).items()}):
        return

    def watch(node: Node, value: Tensor) -> None:
        symbol, axis = symbols[node]
        environment = node.meta["val"].shape[axis].node.shape_env
        vars(environment).setdefault(TYPICAL_SIZES, {})[symbol] = value.shape[axis]

    with suppress(IndexError, RuntimeError):  # The eager model may return early if nothing passes.
        run_watched(module, [example], watch, symbols)


def with_shape(node: Node, sizes: Sequence[int | torch.SymInt]) -> Node:
    """Gives a new node the sizes by which the rest of the graph already knows its result."""
    value = node.meta["val"]
    with value.fake_mode:
        node.meta["val"] = torch.empty(list(sizes), dtype=value.dtype)
    value.fake_mode.shape_env.pending_fresh_unbacked_symbols.clear()
    return node


def positions(build: Builder, mask: Node, count: torch.SymInt) -> list[Node]:
    """The indices of a mask's true elements, along each of its axes."""
    axes = mask.meta["val"].dim()
    earlier = (user for user in mask.users if op_name(user) == "nonzero")
    if (found := next(earlier, None)) is None:
        found = with_shape(build(aten.nonzero.default, mask), [count, axes])
    mask.append(found)
    if axes == 1:
        return [build(aten.reshape.default, found, [-1])]
    return [build(aten.select.int, found, 1, axis) for axis in range(axes)]


def _read_symbols(node: Node) -> Iterator[Any]:
    for source in node.all_input_nodes:
        if isinstance(value := source.meta.get("val"), Tensor | torch.SymInt):
            yield from free_unbacked_symbols(value)


def largest(size: int | torch.SymInt) -> float:
    if isinstance(size, int):
        return size
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(upper) if upper.is_Integer else math.inf
