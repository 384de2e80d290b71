"""Keeps the delegate's own passes away from the dequantize nodes that they mishandle.

To change the layout of a dequantized tensor for one user, they change it for all, and forget that
it was to be fp16. They also take float padding of such a tensor for int8 padding.
"""

from collections.abc import Mapping

from torch.fx import GraphModule, Node

from deploykit.backends.xnnpack.kernels.support import channels_last_nodes, stage_numbers
from deploykit.backends.xnnpack.lowering.half import insert_idle_clamp, is_half
from deploykit.backends.xnnpack.lowering.partitioner import runs_in_int8
from deploykit.graph.nodes import first_input, is_float, op_name, rank

# This key of a node's meta holds its partition and whether it is channels-last.
_PLACE = "deploykit_place"


def note_places(module: GraphModule, twins: Mapping[Node, Node]) -> None:
    """Notes the places of a normalized graph on their twins, in the copy that will be quantized."""
    stages, channels_last = stage_numbers(module.graph), channels_last_nodes(module.graph)
    for node in module.graph.nodes:
        twins[node].meta[_PLACE] = (stages[node], node in channels_last)


def shield_dequantized(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if op_name(node) == "dequantize_per_tensor":
            for user in list(node.users):
                _shield(node, user)
    module.graph.eliminate_dead_code()
    module.recompile()


def _shield(node: Node, user: Node) -> None:
    quantize = first_input(node)
    if not quantize.all_input_nodes or not is_float(producer := first_input(quantize)):
        return
    moves = rank(producer) == 4 and user.meta.get(_PLACE) != producer.meta.get(_PLACE)
    if moves and len(node.users) > 1:
        with node.graph.inserting_before(user):
            shared, node = node, node.graph.node_copy(node)
        user.replace_input_with(shared, node)
    if (moves and is_half(user)) or (op_name(user) == "constant_pad_nd" and not runs_in_int8(user)):
        insert_idle_clamp(node, user)
