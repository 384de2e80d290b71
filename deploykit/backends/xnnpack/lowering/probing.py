"""Runs ops outside the delegate one by one, to find those whose kernels refuse their arguments."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate

from deploykit.backends.faults import BackendFaultError, backend_faults
from deploykit.backends.xnnpack.kernels.support import is_delegated
from deploykit.backends.xnnpack.lowering.lower import lower_methods
from deploykit.backends.xnnpack.missing import needs_kernel, results, without_kernel
from deploykit.formats.program import Program
from deploykit.frontend.structure import Tensors
from deploykit.graph.nodes import aten, is_tensor, op_name
from deploykit.graph.running import inference, plain
from deploykit.support.grouping import group_by

# Kernels take these wherever torch does, with few exceptions. ExecuTorch lists no kernel's types,
# so an op on any other type is tried out.
_USUAL_TYPES = {torch.float32, torch.int64, torch.bool}
_CONVERTED_TYPES = {*_USUAL_TYPES, torch.uint8, torch.int32, torch.float16, torch.float64}
_UNUSED_INPUT = (torch.zeros(1),)  # Lowering inserts its constants before the first input.


def failing_alone(
    module: GraphModule,
    call: Tensors,
    run: Callable[[Program, Tensors], object],
    *,
    all_types: bool,
) -> Iterator[tuple[Node, BackendFaultError]]:
    """Lowers and runs one op of each kind outside the delegate, and says why any of them fails."""
    missing = set(without_kernel(module))
    listed = (node for node in module.graph.nodes if needs_kernel(node) and node not in missing)
    outside = (node for node in listed if not is_delegated(node))
    suspects = (node for node in outside if all_types or _has_unusual_type(node))
    kinds = group_by(suspects, lambda node: (node.target, *_types(node)))
    if not kinds:
        return
    operands = _operands(module, call, {first for first, *_ in kinds.values()})
    for first, *others in kinds.values():
        try:
            with backend_faults():
                alone = (_alone(first, *operands[first]), _UNUSED_INPUT, None)
                program = lower_methods(
                    {"forward": alone}, {}, None, shares_state=False, delegates=False
                )
            run(program, _UNUSED_INPUT)
        except BackendFaultError as fault:
            yield from ((node, fault) for node in (first, *others))


def _types(node: Node) -> list[torch.dtype]:
    return [it.dtype for each in (*node.all_input_nodes, node) for it in results(each)]


def _has_unusual_type(node: Node) -> bool:
    only_moves = op_name(node) in ("to", "reshape", "permute", "slice", "select", "embedding")
    return not set(_types(node)) <= (_CONVERTED_TYPES if only_moves else _USUAL_TYPES)


def _operands(module: GraphModule, call: Tensors, nodes: set[Node]) -> dict[Node, Any]:
    """Runs the graph, and returns the arguments and keywords that each of `nodes` gets."""
    found = {}

    class Watched(Interpreter):
        def run_node(self, n: Node) -> Any:
            if n in nodes:
                found[n] = self.fetch_args_kwargs_from_env(n)
            return super().run_node(n)

    with inference(module):
        Watched(module).run(*call)
    return found


def _alone(node: Node, args: Any, kwargs: Any) -> GraphModule:
    """Its operands are constants, and a rare type of result is converted, as NumPy lacks some."""
    graph, constants = Graph(), dict[str, Tensor]()
    graph.placeholder("unused")

    def stored(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        constants[name := f"constant{len(constants)}"] = plain(value)
        return graph.get_attr(name)

    operands: Any = map_aggregate((args, kwargs), stored)
    result = graph.call_function(node.target, *operands)  # type: ignore[arg-type]
    if not is_tensor(node):
        result = graph.call_method("__getitem__", (result, 0))
    if results(node)[0].is_complex():
        result = graph.call_function(aten.view_as_real.default, (result,))
    if results(node)[0].dtype not in _CONVERTED_TYPES:
        result = graph.call_method("float", (result,))
    graph.output((result,))
    return GraphModule(constants, graph)
