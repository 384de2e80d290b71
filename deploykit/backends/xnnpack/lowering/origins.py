"""Which of the user's modules each instruction of a lowered program comes from."""

from collections.abc import Iterator, Sequence
from typing import Any

from executorch.exir.graph_module import get_control_flow_submodules
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch.fx import GraphModule, Node

from deploykit.formats.program import Program, StepOrigin
from deploykit.graph.nodes import Origin, op_name, origin


def program_of(manager: Any, methods: Sequence[str] = ("forward",)) -> Program:
    """Extracts the program and its origins from an ExecutorchProgramManager."""
    origins = {
        name: tuple(_origins(manager.exported_program(name).graph_module)) for name in methods
    }
    places = {name: dict(_places(manager.exported_program(name).graph_module)) for name in methods}
    content = bytes(manager.buffer)
    return Program(content, origins[methods[0]], origins_by_method=origins, places=places)


def _places(graph: GraphModule) -> Iterator[tuple[int, Origin]]:
    for call in graph.graph.nodes:
        step, place = call.meta.get("debug_handle"), origin(call)
        if step is not None and place and hasattr(call.target, "_schema"):
            yield step, place
    for _, branch, _ in get_control_flow_submodules(graph):
        yield from _places(branch)


def _origins(graph: GraphModule) -> Iterator[StepOrigin]:
    """Yields the ops of each instruction. For a partition, these are all its ops in order."""
    partitions = {call: lowered for _, lowered, call in get_lowered_submodules(graph)}
    for call in graph.graph.nodes:
        # Emitting has replaced the debug handle of each call by the number of its instruction.
        step, lowered = call.meta.get("debug_handle"), partitions.get(call)
        if step is None or not (lowered or hasattr(call.target, "_schema")):
            continue
        nodes: list[Node] = list(lowered.original_module.graph.nodes) if lowered else [call]
        ops = [
            (op_name(node), place.label if (place := origin(node)) else "")
            for node in nodes
            if node.op == "call_function" and "quantize" not in op_name(node)
        ]
        yield StepOrigin(step=step, ops=tuple(ops))
    for _, branch, _ in get_control_flow_submodules(graph):
        yield from _origins(branch)
