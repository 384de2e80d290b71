"""Keeps the offsets of embedding bags valid in a call that was made up at another size."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from deploykit.frontend.structure import Tensors
from deploykit.graph.nodes import arguments, first_input, op_name

_KEEPING_VALUES = ("to", "contiguous", "clone", "flatten", "reshape", "view", "squeeze")


def with_valid_offsets(program: ExportedProgram, call: Tensors) -> Tensors:
    """Spreads the bags evenly. Offsets that were cut or repeated would fall, or pass the end."""
    inputs: dict[Any, torch.Tensor] = dict(
        zip(program.graph_signature.user_inputs, call, strict=True)
    )
    for bag in (node for node in program.graph.nodes if op_name(node) == "embedding_bag"):
        given = arguments(bag)
        indices, offsets = (_source(given[name]).name for name in ("indices", "offsets"))
        if indices in inputs and offsets in inputs:
            count, length = inputs[offsets].numel(), inputs[indices].numel()
            even = torch.arange(count) * length // max(1, count - given["include_last_offset"])
            inputs[offsets] = even.to(inputs[offsets].dtype).view(inputs[offsets].shape)
    return tuple(inputs.values())


def _source(node: Node) -> Node:
    return _source(first_input(node)) if op_name(node) in _KEEPING_VALUES else node
