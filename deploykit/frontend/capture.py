"""Traces a model into a graph, and notes where each node came from."""

import operator
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from deploykit.frontend.model import Model
from deploykit.frontend.shapes import InputShapes, traceable
from deploykit.frontend.structure import Tensors
from deploykit.frontend.user_code import is_library_file, is_own_bug, user_location
from deploykit.graph.nodes import STATE, Origin, aten, op_name, set_origin, state_name
from deploykit.graph.running import plain
from deploykit.support.errors import BadInputError, DeploykitError, summarize

# Everything else becomes core ATen, so rules see few ops however the model was written.
_KEPT_WHOLE = (
    "adaptive_avg_pool2d", "channel_shuffle", "group_norm", "hardsigmoid", "hardswish",
    "instance_norm", "istft", "layer_norm", "linear", "matmul", "max_pool2d", "max_pool3d", "mish",
    "prelu", "reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d",
    "scaled_dot_product_attention", "silu", "softplus", "stft", "upsample_bilinear2d",
    "upsample_nearest2d",
)  # fmt: skip
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH_FOLDER = re.compile(r"[/\\]torch[/\\]|^<|[/\\]deploykit[/\\]frontend[/\\]")


@dataclass(frozen=True)
class Capture:
    model: Model
    program: ExportedProgram  # As written.
    shapes: InputShapes


def capture(model: Model, example: Tensors | None = None) -> Capture:
    model.reset()
    try:
        program = trace(model.module, example or model.signature.example, model.dynamic_shapes)
    except DeploykitError:
        raise
    except Exception as error:
        if is_own_bug(error):
            raise
        model.attribute_state.require_none_that_matters(model.name)
        raise _refusal(model, error) from error
    finally:
        model.reset()
    with_origins(program)
    shapes = InputShapes.of(model.signature.names, input_values(program), program.range_constraints)
    return Capture(model, program, shapes)


def input_values(program: ExportedProgram) -> list[Any]:
    """Returns the fake values of the inputs that a caller passes."""
    names = program.graph_signature.user_inputs
    return [it.meta["val"] for it in program.graph.find_nodes(op="placeholder") if it.name in names]


def with_origins(program: ExportedProgram) -> ExportedProgram:
    graphs = (part for part in program.graph_module.modules() if isinstance(part, GraphModule))
    for index, node in enumerate(node for part in graphs for node in part.graph.nodes):
        if node.op == "call_function":
            set_origin(node, _origin(index, node))
    return program


def trace(
    module: torch.nn.Module, example: Tensors, shapes: tuple[Any, ...] | None
) -> ExportedProgram:
    if shapes is not None:
        example = traceable(example, shapes)
        if not isinstance(module, GraphModule):
            shapes = (shapes,)  # FlatModule takes *tensors.
    with torch.no_grad():
        return _with_plain_targets(torch.export.export(module, example, dynamic_shapes=shapes))


def _with_plain_targets(program: ExportedProgram) -> ExportedProgram:
    """torch.fx pastes the path of each weight into Python source, between unescaped quotes."""

    def escaped(path: str) -> str:
        return re.sub(r'["\\\x00-\x1f]', lambda match: f"%{ord(match[0]):02x}", path)

    for table in (program.state_dict, program.constants):
        for path in [path for path in table if escaped(path) != path]:
            table[escaped(path)] = table.pop(path)
    for spec in (*program.graph_signature.input_specs, *program.graph_signature.output_specs):
        spec.target = spec.target and escaped(spec.target)
    return program


def functional_graph(captured: Capture) -> GraphModule:
    """Core ATen without in-place ops, except a final copy_ into each buffer that is state."""
    table = torch.export.default_decompositions()
    for op in list(table.keys()):
        if op._schema.name.rpartition("::")[2] in _KEPT_WHOLE:
            del table[op]
    with torch.no_grad():
        try:
            program = captured.program.run_decompositions(table)
        except RuntimeError as error:
            raise _refusal(captured.model, error) from error
        return detached_graph(program, captured.model.state)


def detached_graph(program: ExportedProgram, state: Collection[str] = ()) -> GraphModule:
    """The program as a module of flat attributes that shares no state with the model.

    `state` names buffers that are no constants, even if this program only reads them.
    """
    source = program.module(check_guards=False)
    graph = Graph()
    graph.output(tuple(graph.graph_copy(source.graph, {})))  # type: ignore[arg-type]
    attributes: dict[str, Any] = {}
    for node in graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(str(node.target))(source)
        name = state_name(str(node.target))
        written = name in state or any(
            user.target is aten.copy_.default and user.args[0] is node for user in node.users
        )
        node.meta[STATE] = written
        node.target = name if written else f"weight_{node.name}"
        attributes[node.target] = plain(value) if written else value
    return GraphModule(attributes, graph)


def _origin(index: int, node: Node) -> Origin:
    path, kind = next(reversed((node.meta.get("nn_module_stack") or {"": ("", "")}).values()))
    frames = [
        it
        for it in _FRAME.findall(node.meta.get("stack_trace") or "")
        if not _TORCH_FOLDER.search(it[0])
    ]
    own = [frame for frame in frames if not is_library_file(frame[0])] or frames
    file, line = own[-1] if own else (None, None)
    module = path.removeprefix("model").removeprefix(".")
    return Origin(
        index, module, str(kind).rpartition(".")[2], op_name(node), file, line and int(line)
    )


def _refusal(model: Model, error: Exception) -> BadInputError:
    text, place = str(error), user_location(error)
    if "Constraints violated" in text or "specialized" in text:
        recurrent = [
            f"{name} ({type(part).__name__})"
            for name, part in model.module.model.named_modules()
            if isinstance(part, torch.nn.RNNBase)
        ]
        if recurrent:
            return BadInputError(
                f"{recurrent[0]} cannot have a dynamic length: export unrolls it, step by step.",
                "Export a fixed number of steps with the hidden state as an input and an output, "
                "and call it in a loop; or pad to one length and remove dynamic_shapes().",
            )
        reason = next(
            (line.strip(" -") for line in text.splitlines() if line.startswith("  - ")), ""
        )
        return BadInputError(
            f"The model does not hold for all the sizes of dynamic_shapes(). {reason[:400]}",
            "Narrow the Dim as torch suggests (--verbose shows how), or make that size fixed.",
        )
    if "data-dependent" in text:
        return BadInputError(
            f"The model branches on a tensor's value{place}, which torch.export cannot trace.",
            "Use torch.where or torch.cond there, or move that step out of the model.",
        )
    return BadInputError(
        f"torch.export cannot trace {model.name}{place}: {summarize(error)}",
        "Rewrite that part with tensor ops, or move it out of the model; --verbose shows more.",
    )
