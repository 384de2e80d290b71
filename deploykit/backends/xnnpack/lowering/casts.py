"""Runs a plan's casts between fp32 and fp16 inside the delegate.

The runtime has a node for them, but ExecuTorch's exporter knows `_to_copy` only as a change of
layout. Outside the delegate, a cast is four times slower, and ends the partition.
"""

from typing import Any

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor
from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import XNNConvert, XNode
from torch.fx import Graph, Node

CAST = "deploykit_cast"  # This key of a node's custom meta marks it as such a cast.
# None of the delegate's passes knows this op, so they treat it as any element-wise one.
_CONVERT: Any = torch.ops.prims.convert_element_type.default


def is_cast(node: Node) -> bool:
    return bool(node.meta.get("custom", {}).get(CAST)) and node.op == "call_function"


def disguise_casts(partition: Graph) -> None:
    for node in filter(is_cast, partition.nodes):
        node.target, node.args, node.kwargs = _CONVERT, (node.args[0], node.kwargs["dtype"]), {}


class CastVisitor(NodeVisitor):  # type: ignore[misc]
    target = _CONVERT.__name__

    def define_node(self, node: Node, graph: Any, ids: dict[Any, int], debug_handle: int) -> None:
        self.define_nodes_tensor_inputs_outputs(node, graph, ids)
        convert = XNNConvert(input_id=ids[node.args[0]], output_id=ids[node], flags=0)
        graph.xnodes.append(XNode(xnode_union=convert, debug_handle=debug_handle))
