"""Finds the nodes that neither XNNPACK nor ExecuTorch's own kernels can run."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from deploykit.backends.faults import BackendFaultError, backend_faults
from deploykit.backends.xnnpack.kernels.fallbacks import optimized_ops, portable_ops
from deploykit.backends.xnnpack.kernels.support import is_delegated
from deploykit.backends.xnnpack.lowering.lower import lower_methods
from deploykit.backends.xnnpack.reading.survey import library_of
from deploykit.formats.program import Program
from deploykit.frontend.structure import Tensors
from deploykit.graph.nodes import aten, is_tensor, op_name, shape
from deploykit.graph.running import inference, plain
from deploykit.support.grouping import group_by

# Kernels take these wherever torch does, with few exceptions. ExecuTorch lists no kernel's types,
# so an op on any other type is tried out.
_USUAL_TYPES = {torch.float32, torch.int64, torch.bool}
_CONVERTED_TYPES = {*_USUAL_TYPES, torch.uint8, torch.int32, torch.float16, torch.float64}
_REPLACED_IN_LOWERING = ("copy", "detach", "lift_fresh", "unsafe_view")
_KNOWN_LIBRARIES = ("quantized_decomposed", "torchao", "quant", "pt2e_quant")


def without_kernel(module: GraphModule) -> Iterator[Node]:
    """Looks the ops up in the lists of kernels, as the rule missing-kernel does."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    return (node for graph in graphs for node in graph.nodes if _lacks_kernel(node))


def failing_alone(
    module: GraphModule, call: Tensors, run: Callable[[Program], object], *, all_types: bool
) -> Iterator[tuple[Node, str]]:
    """Lowers and runs one op of each kind outside the delegate, and says why any of them fails."""
    outside = (node for node in module.graph.nodes if _is_outside(node) and not _lacks_kernel(node))
    suspects = (node for node in outside if all_types or _has_unusual_type(node))
    kinds = group_by(suspects, lambda node: (node.target, *_types(node)))
    if not kinds:
        return
    operands = _operands(module, call, {first for first, *_ in kinds.values()})
    for first, *others in kinds.values():
        try:
            with backend_faults():
                alone = (_alone(first, *operands[first]), (), None)
                run(lower_methods({"forward": alone}, {}, None, shares_state=False))
        except BackendFaultError as fault:
            yield from ((node, str(fault)) for node in (first, *others))


def _is_outside(node: Node) -> bool:
    is_aten = getattr(node.target, "namespace", None) == "aten"
    is_kept = is_aten and op_name(node) not in _REPLACED_IN_LOWERING
    return is_kept and bool(_tensors(node)) and not is_delegated(node)


def _lacks_kernel(node: Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return op_name(node) in ("while_loop", "scan", "associative_scan", "flex_attention")
    if not isinstance(node.target, torch._ops.OpOverload) or _is_decomposed(node.target):
        return False
    if node.target.namespace != "aten":
        return node.target.namespace not in _KNOWN_LIBRARIES and bool(_tensors(node))
    name = node.target._schema.name
    return _is_outside(node) and all(
        library_of(form, shape(node), optimized_ops(), portable_ops()) == "missing"
        for form in ((name, f"{name}_copy") if node.target.is_view else (name,))
    )


def _is_decomposed(op: Any) -> bool:
    """Whether lowering turns the op into others."""
    return op._can_decompose() or op in _decompositions()


@cache
def _decompositions() -> set[Any]:
    """ExecuTorch adds the vector norm to torch's own table."""
    return {*torch.export.default_decompositions().keys(), aten.linalg_vector_norm.default}


def _tensors(node: Node) -> list[Tensor]:
    return [it for it in tree_leaves(node.meta.get("val")) if isinstance(it, Tensor)]


def _types(node: Node) -> list[torch.dtype]:
    return [it.dtype for each in (*node.all_input_nodes, node) for it in _tensors(each)]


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
    """Its operands are constants and its results are floats, as NumPy lacks some of the types."""
    graph, constants = Graph(), dict[str, Tensor]()

    def stored(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        constants[name := f"constant{len(constants)}"] = plain(value)
        return graph.get_attr(name)

    operands: Any = map_aggregate((args, kwargs), stored)
    result = graph.call_function(node.target, *operands)  # type: ignore[arg-type]
    if not is_tensor(node):
        result = graph.call_method("__getitem__", (result, 0))
    if _tensors(node)[0].is_complex():
        result = graph.call_function(aten.view_as_real.default, (result,))
    graph.output((graph.call_method("float", (result,)),))
    return GraphModule(constants, graph)
