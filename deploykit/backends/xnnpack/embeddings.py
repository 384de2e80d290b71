"""Stores large embedding tables in int8 or fp16. In a text model they are most of the file."""

from torch import Tensor, float32, int8
from torch.fx import GraphModule, Node

from deploykit.backends.xnnpack.modes import Mode
from deploykit.graph.builder import Builder, copy_module, replace, tidied
from deploykit.graph.nodes import arguments, aten, constant, is_float, is_op, label

_SMALLEST_BYTES = 1_000_000


def shrink_embeddings(module: GraphModule, mode: Mode) -> tuple[GraphModule, list[str]]:
    """A module that widens only the rows it looks up, and the tables that were changed."""
    module, changed = copy_module(module), []
    for node in list(module.graph.nodes):
        if is_op(node, aten.embedding.default) and is_float(node):
            table = constant(arguments(node)["weight"])
            if table is not None and table.nbytes >= _SMALLEST_BYTES:
                changed.append(label(node))
                replace(node, _lookup(node, table.detach(), mode))
    return tidied(module), changed


def _lookup(node: Node, table: Tensor, mode: Mode) -> Node:
    build, indices = Builder(node).in_float, arguments(node)["indices"]

    def rows_of(stored: Tensor) -> Node:
        rows = build(aten.embedding.default, stored, indices)
        return (
            rows if stored.dtype is float32 else build(aten._to_copy.default, rows, dtype=float32)
        )

    if mode is Mode.FP16:
        return rows_of(table.half())
    scales = (table.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    return build.mul(rows_of((table / scales).round().to(int8)), rows_of(scales))
