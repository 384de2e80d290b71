"""The one way to change a graph: build a replacement for a node, then swap it in."""

import copy
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.export._trace import _ignore_backend_decomps
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from deploykit.graph.nodes import (
    FLOAT_ONLY,
    FP32_ONLY,
    arguments,
    aten,
    constant,
    dynamic_axes,
    generic_shape,
    is_tensor,
    open_shape,
    origin,
    rank,
    set_origin,
    shape,
)
from deploykit.graph.running import plain

Operand = Node | Tensor | float
Size = Node | int
_constant_numbers = itertools.count()


def for_any_batch() -> AbstractContextManager[None]:
    """Keeps torch from choosing a kernel by the batch, which would limit a dynamic one to 15."""
    return _ignore_backend_decomps()


class Builder:
    """Inserts nodes before `anchor`, and gives them its origin. Tensors become constants."""

    def __init__(self, anchor: Node, *, float_only: bool = False, fp32_only: bool = False) -> None:
        self._anchor, self._origin = anchor, origin(anchor)
        self._fp32_only = fp32_only or bool(anchor.meta.get(FP32_ONLY))
        self._float_only = float_only or self._fp32_only or bool(anchor.meta.get(FLOAT_ONLY))
        self._graph = anchor.graph
        self._mode = next(filter(is_tensor, anchor.graph.nodes)).meta["val"].fake_mode

    def __call__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        lifted: Any = map_aggregate(
            args, lambda value: self.constant(value) if isinstance(value, Tensor) else value
        )
        with self._graph.inserting_before(self._anchor):
            node = self._graph.call_function(op, lifted, kwargs)
        with self._mode, enable_python_dispatcher(), for_any_batch():
            values: Any = map_arg((lifted, kwargs), lambda source: source.meta["val"])
            node.meta["val"] = op(*values[0], **values[1])
        set_origin(node, self._origin)
        node.meta[FLOAT_ONLY], node.meta[FP32_ONLY] = self._float_only, self._fp32_only
        return node

    @property
    def in_float(self) -> "Builder":
        """A builder whose nodes are never quantized."""
        return Builder(self._anchor, float_only=True, fp32_only=self._fp32_only)

    @property
    def in_fp32(self) -> "Builder":
        """A builder whose nodes do not run in fp16 either."""
        return Builder(self._anchor, fp32_only=True)

    def named_after(self, node: Node) -> "Builder":
        """A builder whose nodes get the origin of another node."""
        builder = copy.copy(self)
        builder._origin = origin(node)
        return builder

    def again(self, node: Node, replacements: Mapping[Node, Node], **changes: Any) -> Node:
        """Repeats a call with some inputs replaced, and with the named arguments changed."""
        given = map_arg(arguments(node), lambda source: replacements.get(source, source))
        values = {**given, **changes}
        names = list(given)  # They are in the order of the op's schema.
        moved = (name for name in changes if name not in node.kwargs)
        count = max([len(node.args), *(names.index(name) + 1 for name in moved)])
        positional = [values[name] for name in names[:count]]
        return self(node.target, *positional, **{name: values[name] for name in node.kwargs})  # type: ignore[arg-type]

    def constant(self, value: Tensor) -> Node:
        # A delegate's serializer writes a tensor's whole storage, so that must be just the tensor.
        whole = value.untyped_storage().nbytes() == value.nbytes
        row_major = value.stride() == torch.empty(value.shape, device="meta").stride()
        value = value.detach() if whole and row_major else plain(value)
        name = f"constant{next(_constant_numbers)}"
        module = self._graph.owning_module
        assert module is not None
        module.register_buffer(name, value)
        with self._graph.inserting_before(self._anchor):
            node = self._graph.get_attr(name)
        with self._mode:
            node.meta["val"] = torch.empty(value.shape, dtype=value.dtype)
        return node

    def add(self, left: Node, right: Operand) -> Node:
        return self._binary(aten.add.Tensor, left, right)

    def sub(self, left: Node, right: Operand) -> Node:
        return self._binary(aten.sub.Tensor, left, right)

    def mul(self, left: Node, right: Operand) -> Node:
        return self._binary(aten.mul.Tensor, left, right)

    def square(self, x: Node) -> Node:
        return self(aten.pow.Tensor_Scalar, x, 2)

    def linear(self, x: Node, weight: Tensor, bias: Tensor | None = None) -> Node:
        # The delegate cannot take a bias of None, so that argument is left out.
        return self(aten.linear.default, x, weight, *(() if bias is None else (bias,)))

    def conv(
        self, x: Node, weight: Tensor, bias: Tensor | None = None, stride: int = 1, padding: int = 0
    ) -> Node:
        """Builds a convolution with one group, and the same stride and padding on every axis."""
        axes = weight.dim() - 2
        geometry = ([stride] * axes, [padding] * axes, [1] * axes, False, [0] * axes, 1)
        return self(aten.convolution.default, x, weight, bias, *geometry)

    def reshape(self, x: Node, sizes: Sequence[int]) -> Node:
        """Reshapes `x` if needed. `sizes` may come from `generic_shape`, or hold a -1."""
        opened = open_shape(sizes)
        assert opened is not None
        unchanged = opened == open_shape(generic_shape(x))
        return x if unchanged else self(aten.reshape.default, x, opened)

    def sizes(self, x: Node) -> list[Size]:
        """The shape of `x`, with a node for each dynamic size."""
        return [
            self(aten.sym_size.int, x, axis) if axis in dynamic_axes(x) else size
            for axis, size in enumerate(shape(x))
        ]

    def times(self, size: Size, factor: int) -> Size:
        return self(operator.mul, size, factor) if isinstance(size, Node) else size * factor

    def view(self, x: Node, sizes: Sequence[Size]) -> Node:
        """Reshapes `x` to sizes that come from `sizes`, of which any number may be dynamic."""
        return self(aten.reshape.default, x, list(sizes))

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        return x if list(order) == sorted(order) else self(aten.permute.default, x, list(order))

    def slice(self, x: Node, axis: int, start: int, stop: int) -> Node:
        whole = start == 0 and stop == generic_shape(x)[axis]
        return x if whole else self(aten.slice.Tensor, x, axis % rank(x), start, stop)

    def cat(self, parts: Sequence[Node], axis: int) -> Node:
        return parts[0] if len(parts) == 1 else self(aten.cat.default, list(parts), axis)

    def pad(self, x: Node, margins: dict[int, tuple[int, int]], value: float = 0.0) -> Node:
        """Pads each axis by (before, after); a negative margin crops."""
        for axis, (before, after) in margins.items():
            if min(before, after) < 0:
                x = self(aten.slice.Tensor, x, axis, max(-before, 0), after if after < 0 else 2**62)
        pairs = (margins.get(axis, (0, 0)) for axis in reversed(range(rank(x))))
        widths = [max(width, 0) for pair in pairs for width in pair]
        return self(aten.constant_pad_nd.default, x, widths, value) if any(widths) else x

    def _binary(self, op: Any, left: Node, right: Operand) -> Node:
        return self(op, left, right if isinstance(right, Node) else self.like(left, right))

    def like(self, x: Node, value: Tensor | float) -> Tensor:
        """Makes a constant of x's rank. With a lower rank, the delegate leaves channels-last."""
        tensor = torch.as_tensor(value, dtype=x.meta["val"].dtype)
        return tensor.reshape((1,) * (rank(x) - tensor.dim()) + tuple(tensor.shape))


def replace(node: Node, replacement: Node) -> None:
    node.replace_all_uses_with(replacement)
    erase_if_unused(node)


def erase_if_unused(node: Node) -> None:
    pending = [node]
    while pending:
        node = pending.pop()
        if node.users or node._erased or _has_effect(node):
            continue
        pending += node.all_input_nodes
        node.graph.erase_node(node)


def erase(node: Node) -> None:
    """Erases a node even if it has an effect, and with it whatever only it used."""
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in sources:
        erase_if_unused(source)


def erase_dead_nodes(graph: Graph) -> None:
    graph.eliminate_dead_code(_has_effect)


def _has_effect(node: Node) -> bool:
    """torch counts attention as random, for its dropout, and would never remove it."""
    return node.is_impure(impure_random=False)


def copy_module(module: GraphModule) -> GraphModule:
    """Copies the graph. The copy shares the weights, and drops those that are no longer used."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return GraphModule(module, graph)


def tidied(module: GraphModule) -> GraphModule:
    """Returns a runnable copy without dead nodes.

    Each use of a constant gets a node of its own, because the delegate fixes a constant's layout
    and precision at its first use.
    """
    erase_dead_nodes(module.graph)
    for node in module.graph.find_nodes(op="get_attr"):
        if (value := constant(node)) is not None:
            for user in list(node.users)[1:]:
                user.replace_input_with(node, Builder(user).constant(value))
    return copy_module(module)
