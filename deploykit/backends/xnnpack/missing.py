"""Finds the ops that have no kernel, without the seconds that importing ExecuTorch takes.

Each op that XNNPACK takes also has a kernel outside it, or is decomposed into ops that have.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from deploykit.backends.xnnpack.kernels.fallbacks import optimized_ops, portable_ops
from deploykit.backends.xnnpack.reading.survey import library_of
from deploykit.graph.nodes import aten, op_name, shape

_REPLACED_IN_LOWERING = ("copy", "detach", "lift_fresh", "unsafe_view")
_KNOWN_LIBRARIES = ("quantized_decomposed", "torchao", "quant", "pt2e_quant")


def without_kernel(module: GraphModule) -> Iterator[Node]:
    """Looks the ops up in the lists of kernels, as the rule missing-kernel does."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    return (node for graph in graphs for node in graph.nodes if _lacks_kernel(node))


def needs_kernel(node: Node) -> bool:
    is_aten = getattr(node.target, "namespace", None) == "aten"
    return is_aten and op_name(node) not in _REPLACED_IN_LOWERING and bool(results(node))


def _lacks_kernel(node: Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return op_name(node) in ("while_loop", "scan", "associative_scan", "flex_attention")
    if not isinstance(node.target, torch._ops.OpOverload) or _is_decomposed(node.target):
        return False
    if node.target.namespace != "aten":
        return node.target.namespace not in _KNOWN_LIBRARIES and bool(results(node))
    name = node.target._schema.name
    return needs_kernel(node) and all(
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


def results(node: Node) -> list[Tensor]:
    return [it for it in tree_leaves(node.meta.get("val")) if isinstance(it, Tensor)]
