"""Gives each dynamic int8 convolution an input that is channels-last already.

For any other input, the delegate transposes the tensor at the very start of the partition, and
goes on treating the tensors in between as channels-first.
"""

import torch
from torch.fx import GraphModule, Node

from deploykit.backends.xnnpack.kernels.support import (
    channels_last_nodes,
    is_delegated,
    requires_channels_last,
    stage_numbers,
)
from deploykit.backends.xnnpack.lowering.half import is_half
from deploykit.backends.xnnpack.planning.qparams import UnitFormats
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.nodes import aten, first_input, op_name, shape

# This key of a convolution's meta holds the channel count of an input that must be transposed.
CHANNELS_TO_MOVE = "deploykit_channels_to_move"


def exposed_convolutions(module: GraphModule, plan: UnitFormats) -> dict[Node, int]:
    """Finds those whose input is channels-first, because a partition starts shortly before it."""
    stages = stage_numbers(module.graph)
    in_one_partition = channels_last_nodes(module.graph)
    channels_last: set[Node] = set()
    for node in module.graph.nodes:
        inherited = (
            source in channels_last and stages[source] == stages[node]
            for source in node.all_input_nodes
        )
        if node in in_one_partition and (requires_channels_last(node) or any(inherited)):
            channels_last.add(node)
    return {
        unit.head: shape(source)[1]
        for unit, precision in plan.items()
        if precision is NumberFormat.INT8_DYNAMIC and op_name(unit.head) == "convolution"
        if is_delegated(source := first_input(unit.head)) and source not in channels_last
    }


def transpose_exposed_inputs(module: GraphModule) -> None:
    """Inserts a PReLU with a slope of 1, the cheapest channels-last op that changes nothing."""
    for node in list(module.graph.nodes):
        if channels := node.meta.get(CHANNELS_TO_MOVE):
            quantize = first_input(first_input(node))
            source, choose_qparams = first_input(quantize), first_input(quantize.all_input_nodes[1])
            name, dtype = f"{node.name}_slope", torch.float16 if is_half(source) else torch.float32
            module.register_buffer(name, torch.ones(channels, dtype=dtype))
            with module.graph.inserting_before(choose_qparams):
                slope = module.graph.get_attr(name)
                moved = module.graph.call_function(aten.prelu.default, (source, slope))
            for user in (choose_qparams, quantize):
                user.replace_input_with(source, moved)
    module.recompile()
