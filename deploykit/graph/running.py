"""Runs a graph in PyTorch, without changing the state that gets exported."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from deploykit.graph.nodes import STATE, aten, is_float


class CallWithState(tuple[Tensor, ...]):
    """The inputs of a call, with the values that some state has when the call begins."""

    state: Mapping[str, Tensor]

    def __new__(cls, inputs: Iterable[Tensor], state: Mapping[str, Tensor]) -> Self:
        call = super().__new__(cls, inputs)
        call.state = state
        return call


def set_state(module: GraphModule, call: Sequence[Tensor]) -> None:
    """Stands in for the other methods that ran before this call."""
    for name, value in getattr(call, "state", {}).items():
        if hasattr(module, name):
            getattr(module, name).copy_(value)


@contextmanager
def inference(module: GraphModule) -> Iterator[None]:
    """Turns gradients off, and afterwards restores the buffers that a streaming model writes to."""
    buffers = module.graph.find_nodes(op="get_attr")
    state = [getattr(module, str(node.target)) for node in buffers if node.meta.get(STATE)]
    saved = [(tensor, tensor.clone()) for tensor in state]
    with torch.no_grad():
        try:
            yield
        finally:
            for tensor, value in saved:
                tensor.copy_(value)


def run_watched(
    module: GraphModule,
    samples: Iterable[Sequence[Tensor]],
    watch: Callable[[Node, Tensor], None],
    nodes: Container[Node],
) -> None:
    """Runs every sample, and calls `watch` with each of `nodes` and its result."""

    class Watched(Interpreter):
        def run_node(self, n: Node) -> Any:
            result = super().run_node(n)
            if n in nodes:
                watch(n, result)
            return result

    with inference(module):
        watched = Watched(module)
        for sample in samples:
            set_state(module, sample)
            watched.run(*sample)


def run_with_gradients(module: GraphModule, sample: Sequence[Tensor]) -> dict[Node, Tensor]:
    """Returns every float tensor of a call, in a form that gradients can be taken for."""
    values: dict[Node, Tensor] = {}
    state = getattr(sample, "state", {})

    class Keeper(Interpreter):
        def run_node(self, n: Node) -> Any:
            if n.target is aten.copy_.default:
                return None  # State stays as it is.
            result = state[n.target] if n.target in state else super().run_node(n)
            if is_float(n):
                result = result if result.requires_grad else result.detach().requires_grad_()
                values[n] = result
            return result

    with torch.enable_grad():
        Keeper(module).run(*sample)
    return values


def evaluate(node: Node, values: Mapping[Node, Any]) -> Tensor:
    """Runs one call on these values of its inputs."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator, no-any-return]


def plain(tensor: Tensor) -> Tensor:
    """Copies a tensor into its own storage, with row-major strides even on axes of size one."""
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
