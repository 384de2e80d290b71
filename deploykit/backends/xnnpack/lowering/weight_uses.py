"""Gives equal weights different names where the layers of one program pack them differently.

The weights cache would otherwise hand the second layer what was packed for the first. The file
still stores the bytes once, and layers that pack them alike still share them in memory.
"""

import copy
import hashlib
from dataclasses import replace
from typing import Any

from deploykit.backends.xnnpack.lowering.peephole import tensor_of

# The field that holds the packed operand, for each kind of node that has no `filter_id`.
_PACKED_OPERANDS = {"XNNBatchMatrixMultiply": "input2_id", "XNNPReLU": "input2_id"}
_QUANTIZATION = ("scale", "zero_point", "channel_dim", "group_size")


def name_by_use(graph: Any) -> dict[str, str]:
    """Renames the graph's weights. Returns each new name, with the name that its bytes had."""
    given = [constant.named_key for constant in graph.constant_data]
    earlier_names = {name: name for name in given}
    names_by_value: dict[int, dict[str, int]] = {}
    for node in (each.xnode_union for each in graph.xnodes):
        field = _PACKED_OPERANDS.get(type(node).__name__, "filter_id")
        if (number := getattr(node, field, None)) is None:
            continue
        weight = tensor_of(graph, number)
        if not (earlier := given[weight.constant_buffer_idx]):
            continue  # It is computed, so it is packed in each call.
        use = repr((earlier, weight.dims, _packing(graph, node, given)))
        earlier_names[name := hashlib.sha256(use.encode()).hexdigest()] = earlier
        values = names_by_value.setdefault(number, {})
        if name not in values:
            values[name] = _duplicate(graph, number) if values else number
            graph.constant_data[tensor_of(graph, values[name]).constant_buffer_idx].named_key = name
        setattr(node, field, values[name])
    used = filter(None, (constant.named_key for constant in graph.constant_data))
    return {name: earlier_names[name] for name in used}


def _packing(graph: Any, node: Any, names: list[str]) -> list[object]:
    """Lists a node's kind and settings, and the formats of its tensors, but not their sizes."""
    found: list[object] = [type(node).__name__]
    for field, value in vars(node).items():
        if not field.endswith("_id"):
            found.append(value)
        elif value < len(graph.xvalues):  # A missing bias has a larger number.
            params = getattr(graph.xvalues[value].xvalue_union, "quant_params", None)
            found += [int(tensor_of(graph, value).datatype)]
            found += [getattr(params, name, None) for name in _QUANTIZATION]
            found += [names[max(getattr(params, "scale_buffer_idx", 0), 0)]]
    return found


def _duplicate(graph: Any, number: int) -> int:
    """Adds a constant that equals this one, so that it can have another name."""
    graph.xvalues.append(copy.deepcopy(graph.xvalues[number]))
    tensor = tensor_of(graph, -1)
    graph.constant_data.append(replace(graph.constant_data[tensor.constant_buffer_idx]))
    tensor.id_out, tensor.constant_buffer_idx = len(graph.xvalues) - 1, len(graph.constant_data) - 1
    return int(tensor.id_out)
