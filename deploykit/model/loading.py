"""From a model source to a model that is ready to be called and captured."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from deploykit.errors import BadInputError
from deploykit.model.structure import FlatModule, Signature, Tensors, named_outputs, plain
from deploykit.model.user_code import blamed_on, import_source
from deploykit.source import ModelSource

_CONTRACT = "Define build() so that it returns (module, example_inputs)."


@dataclass(frozen=True)
class Model:
    name: str
    module: FlatModule
    signature: Signature
    example_result: Any  # In the model's own structure.
    reset: Callable[[], None]  # Puts any state back as build() left it.
    dynamic_shapes: tuple[Any, ...] | None = None
    calibration: Callable[[], Iterable[Any]] | None = None
    evaluate: Callable[[Callable[..., Any]], float] | None = None
    warnings: tuple[str, ...] = ()

    @property
    def output_names(self) -> list[str]:
        return list(named_outputs(self.example_result))

    def __call__(self, inputs: Tensors) -> Tensors:
        with torch.no_grad(), blamed_on(f"Running {self.name}"):
            return tuple(map(plain, self.module(*inputs)))


def load_model(source: ModelSource, keywords: Mapping[str, object]) -> Model:
    if source.is_saved_program:
        if keywords:
            raise BadInputError(f"{source} has no build() to take --model-arg.", "Leave it out.")
        return _load_saved_program(source)
    namespace = import_source(source)
    build = getattr(namespace, source.function, None)
    if not callable(build):
        raise BadInputError(f"{source} has no function {source.function}().", _CONTRACT)
    with blamed_on(f"{source.function}() of {source}"):
        built = build(**keywords)
    module, arguments = _unpacked(built, f"{source.function}() of {source}")
    signature = Signature(module, arguments, {})
    shapes = None
    if callable(declare := getattr(namespace, "dynamic_shapes", None)):
        with blamed_on(f"dynamic_shapes() of {source}"):
            declared = declare()
            shapes = None if declared is None else signature.flatten_dynamic_shapes(declared)
    hooks = {name: getattr(namespace, name, None) for name in ("calibration", "evaluate")}
    hooks = {name: hook for name, hook in hooks.items() if callable(hook)}
    warnings = _leave_training_mode(module)
    return _ready(source.name, module, signature, dynamic_shapes=shapes, warnings=warnings, **hooks)


def model_of(name: str, module: nn.Module, example_inputs: object, **extras: Any) -> Model:
    """A model that is already in memory; `extras` are further fields of Model."""
    return _ready(name, module, Signature(module, example_inputs, {}), **extras)


def _unpacked(built: object, builder: str) -> tuple[nn.Module, object]:
    parts = list(built) if isinstance(built, tuple | list) and built else [built]
    module = parts[0]
    if isinstance(module, Mapping):
        raise BadInputError(
            f"{builder} returned a dict, such as a state dict, in place of a module.",
            "Make the nn.Module, call its load_state_dict(), and return (module, example_inputs).",
        )
    if len(parts) != 2 or not isinstance(module, nn.Module):
        raise BadInputError(
            f"{builder} returned a {type(built).__name__}, not a module with its example inputs.",
            _CONTRACT,
        )
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise BadInputError(
            f"{builder} returned a TorchScript module, which torch.export cannot read.",
            "Return the nn.Module that it was scripted or traced from.",
        )
    return module, parts[1]


def _ready(name: str, module: nn.Module, signature: Signature, **extras: Any) -> Model:
    flat, reset = FlatModule(module, signature), _snapshot(module)
    remedy = "Check that the example inputs suit the model; --verbose shows the traceback."
    with torch.no_grad(), blamed_on(f"Running {name} on its example inputs", remedy):
        result = flat.structured(signature.example)
    named_outputs(result)
    reset()
    return Model(name, flat, signature, result, reset, **extras)


def _leave_training_mode(module: nn.Module) -> tuple[str, ...]:
    if isinstance(module, torch.fx.GraphModule) or not any(it.training for it in module.modules()):
        return ()
    module.eval()
    return (
        "The model was in training mode and was switched to eval mode; call .eval() in build().",
    )


def _snapshot(module: nn.Module) -> Callable[[], None]:
    """State lives in buffers or in plain attributes, and is written in place or rebound."""
    tables = [table for part in module.modules() for table in (vars(part), part._buffers)]
    bindings: list[tuple[dict[str, Any], dict[str, Any]]] = [(it, dict(it)) for it in tables]
    tensors = [it for table in tables for it in table.values() if isinstance(it, Tensor)]
    values = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def restore() -> None:
        for table, saved in bindings:
            table.update(saved)
        for tensor, value in values:
            if not torch.equal(tensor, value):
                tensor.detach().copy_(value)

    return restore


def _load_saved_program(source: ModelSource) -> Model:
    remedy = f"Save it again with torch.export.save under torch {torch.__version__}."
    with blamed_on(f"Loading {source}", remedy):
        program = torch.export.load(str(source.path))
        module = program.module()
    if program.example_inputs is None:
        raise BadInputError(f"{source} was saved without example inputs.", remedy)
    signature = Signature(module, *program.example_inputs)
    return _ready(source.name, module, signature, dynamic_shapes=_saved_dynamic_shapes(program))


def _saved_dynamic_shapes(program: ExportedProgram) -> tuple[Any, ...] | None:
    inputs = program.graph_signature.user_inputs
    values = [
        it.meta["val"] for it in program.graph.find_nodes(op="placeholder") if it.name in inputs
    ]

    def dimension(size: Any) -> Any:
        bounds = size.node.shape_env.bound_sympy(size.node.expr)
        upper = int(bounds.upper) if bounds.upper.is_Integer else None
        return Dim.DYNAMIC(min=int(bounds.lower), max=upper)

    shapes = tuple(
        {
            axis: dimension(size)
            for axis, size in enumerate(value.shape)
            if isinstance(size, torch.SymInt)
        }
        for value in values
        if isinstance(value, Tensor)
    )
    return shapes if any(shapes) else None
