"""Traces a model into a graph, and notes where each node came from."""

import operator
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._functorch import config as functorch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from deploykit.frontend.model import Model
from deploykit.frontend.shapes import InputShapes, traceable
from deploykit.frontend.structure import Tensors
from deploykit.frontend.tracing.bags import traceable_bags
from deploykit.frontend.tracing.counts import Line, counts_from_zero, with_counts_answered
from deploykit.frontend.tracing.encoders import encoders_as_in_eager
from deploykit.frontend.tracing.failures import (
    depends_on_values,
    further_branches,
    graphs_to_log,
    is_about_packing,
    obstacles_of,
)
from deploykit.frontend.tracing.guards import EnumeratingShapeEnv, with_enumerated_sizes
from deploykit.frontend.tracing.lines import noting_helpers
from deploykit.frontend.tracing.packing import packing_as_padding
from deploykit.frontend.tracing.sizes import failing_sizes
from deploykit.frontend.user_code import is_library_file, is_own_bug
from deploykit.graph.nodes import STATE, Origin, aten, op_name, set_origin, state_name
from deploykit.graph.running import plain
from deploykit.support.errors import BadInputError, DeploykitError
from deploykit.support.obstacles import Obstacle, worded
from deploykit.support.progress import log

# Everything else becomes core ATen, so rules see few ops however the model was written.
_KEPT_WHOLE = (
    "adaptive_avg_pool2d", "channel_shuffle", "group_norm", "hardsigmoid", "hardswish",
    "instance_norm", "istft", "layer_norm", "linear", "matmul", "max_pool2d", "max_pool3d", "mish",
    "prelu", "reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d",
    "scaled_dot_product_attention", "silu", "softplus", "stft", "upsample_bilinear2d",
    "upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bicubic2d", "upsample_linear1d",
    "upsample_trilinear3d", "col2im", "max_unpool2d", "linalg_vector_norm",
)  # fmt: skip
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH_FOLDER = re.compile(r"[/\\]torch[/\\]|^<|[/\\]deploykit[/\\]frontend[/\\]")


@dataclass(frozen=True)
class Capture:
    model: Model
    program: ExportedProgram  # As written.
    shapes: InputShapes
    shortcuts: Mapping[Line, bool]  # The branches for no rows, which the program leaves out.


class UntraceableError(BadInputError):
    """`draft` holds only for the example, and serves to look for further obstacles."""

    def __init__(
        self, model: Model, obstacles: Sequence[Obstacle], draft: Capture | None = None
    ) -> None:
        super().__init__(*worded(model.name, obstacles))
        self.obstacles, self.draft = obstacles, draft


def capture(model: Model, example: Tensors | None = None) -> Capture:
    example, envs = example or model.signature.example, list[EnumeratingShapeEnv]()
    model.reset()
    try:
        export = partial(trace, model.module, example, model.dynamic_shapes, envs)
        program, shortcuts = with_counts_answered(export)
    except DeploykitError:
        raise
    except Exception as error:
        if is_own_bug(error) and not is_about_packing(error):
            raise
        model.attribute_state.require_none_that_matters(model.name)
        found = obstacles_of(error, model.module.model, next(iter(envs), None))
        if depends_on_values(error):
            raise _refusal_with_draft(model, example, found) from error
        raise UntraceableError(model, found) from error
    finally:
        model.reset()
    captured = _captured(model, program, shortcuts)
    if found := list(failing_sizes(model, program, captured.shapes, envs[0])):
        raise UntraceableError(model, found)
    return captured


def _captured(model: Model, program: ExportedProgram, shortcuts: Mapping[Line, bool]) -> Capture:
    shapes = InputShapes.of(model.signature.names, input_values(program), program.range_constraints)
    return Capture(model, with_origins(program), shapes, shortcuts)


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
    module: torch.nn.Module,
    example: Tensors,
    shapes: tuple[Any, ...] | None,
    envs: list[EnumeratingShapeEnv] | None = None,
) -> ExportedProgram:
    """`envs` receives the environment of the sizes, which knows what the trace has assumed."""
    with encoders_as_in_eager(), packing_as_padding(module), traceable_bags(), noting_helpers():
        export = partial(stock_trace, module, example, shapes)
        return with_enumerated_sizes(export, [] if envs is None else envs)


def stock_trace(
    module: torch.nn.Module, example: Tensors, shapes: tuple[Any, ...] | None
) -> ExportedProgram:
    """Traces with torch as it is installed."""
    if shapes is not None:
        example = traceable(example, shapes)
        if not isinstance(module, GraphModule):
            shapes = (shapes,)  # FlatModule takes *tensors.
    with torch.no_grad(), graphs_to_log():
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
    with torch.no_grad(), counts_from_zero():
        try:
            program = captured.program.run_decompositions(table)
        except RuntimeError as error:
            found = obstacles_of(error, captured.model.module.model, None)
            raise UntraceableError(captured.model, found) from error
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


def _refusal_with_draft(model: Model, example: Tensors, found: list[Obstacle]) -> UntraceableError:
    """Traces on along the branches that the example takes, to find the other obstacles too."""
    draft, envs = None, list[EnumeratingShapeEnv]()
    model.reset()
    with functorch.patch(fake_tensor_propagate_real_tensors=True):
        try:
            draft = _captured(model, trace(model.module, example, None, envs), {})
        except Exception:
            log.debug("The draft ended early", exc_info=True)
    further = (it for env in envs for it in further_branches(env))
    places = {it.place: it for it in (*found, *further, *found)}
    return UntraceableError(model, list(places.values()), draft)
