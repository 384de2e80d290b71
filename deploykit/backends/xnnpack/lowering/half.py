"""Runs the marked nodes of a graph in fp16."""

import torch
from torch.fx import GraphModule, Node

from deploykit.backends.xnnpack.kernels.support import is_mean_of_squares
from deploykit.backends.xnnpack.lowering.casts import CAST
from deploykit.graph.nodes import (
    aten,
    constant,
    dequantizes,
    first_input,
    is_float,
    op_name,
    origin,
    set_origin,
)

FP16_RELATIVE_NOISE = 2.0**-22 / 6  # The mean square of one rounding.
SMALLEST_FP16 = 2.0**-14  # On ARM, XNNPACK flushes anything smaller to zero.
HALF = "deploykit_half"  # This key of a node's meta marks it to run in fp16.


def cast_to_half(module: GraphModule) -> None:
    """Inserts the casts around fp16 nodes. Constants and int8 tensors convert without one."""
    for node in list(module.graph.nodes):
        # XNNPACK would fuse the square and the mean into an fp32 op, and then stay in fp32.
        if is_half(node) and is_mean_of_squares(node):
            insert_idle_clamp(first_input(node), node)
    converted: dict[tuple[Node, bool], Node] = {}
    for node in list(module.graph.nodes):
        if op_name(node).startswith(("quantize", "choose_qparams")):
            continue  # These read either format.
        wants_half = is_half(node)
        for source in node.all_input_nodes:
            if is_half(source) == wants_half or not (is_float(source) or dequantizes(source)):
                continue
            if (source, wants_half) not in converted:
                converted[source, wants_half] = _convert(module, source, node, wants_half)
            node.replace_input_with(source, converted[source, wants_half])
    module.graph.eliminate_dead_code()
    module.recompile()


def insert_idle_clamp(source: Node, user: Node) -> None:
    """Keeps two nodes from fusing, with the cheapest op that changes no finite value."""
    largest = torch.finfo(torch.float16 if is_half(user) else torch.float32).max
    with user.graph.inserting_before(user):
        clamp = user.graph.call_function(aten.clamp.default, (source, -largest, largest))
    clamp.meta = {HALF: is_half(user), "val": user.meta["val"]}
    user.replace_input_with(source, clamp)


def is_half(node: Node) -> bool:
    return bool(node.meta.get(HALF)) and not op_name(node).startswith(("quantize", "dequantize"))


def _convert(module: GraphModule, source: Node, first_user: Node, to_half: bool) -> Node:
    dtype = torch.float16 if to_half else torch.float32
    graph = module.graph
    with graph.inserting_before(first_user):
        if (value := constant(source)) is not None:
            module.register_buffer(f"{source.target}_half", value.to(dtype))
            return graph.get_attr(f"{source.target}_half")
        if dequantizes(source):
            result = graph.node_copy(source)
            result.update_kwarg("out_dtype", dtype)
            return result
        cast = graph.call_function(aten._to_copy.default, (source,), {"dtype": dtype})
        set_origin(cast, origin(first_user if to_half else source))
        cast.meta["custom"][CAST] = True
        return cast
