"""A model as a set of methods, with their shared state. A plain forward() is a set of one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from deploykit.formats.config.source import ModelSource
from deploykit.frontend.attribute_state import adopt_attribute_state
from deploykit.frontend.halves import has_half_weights
from deploykit.frontend.methods import Method, WholeModel
from deploykit.frontend.model import Model, leave_training_mode
from deploykit.frontend.output_kinds import DECLARATION, declared_kinds, run_example
from deploykit.frontend.quantized_modules import needs_unpacking
from deploykit.frontend.state import Snapshot, buffers, written_buffers
from deploykit.frontend.structure import FlatModule, Signature, named_outputs
from deploykit.frontend.user_code import blamed_on
from deploykit.support.errors import BadInputError

_DRIVING_HOOKS = ("workload", "prompt_tokens", "audio_seconds")  # These need a drive().
_HOOKS = ("drive", "calibration", "preprocess", "evaluate", *_DRIVING_HOOKS)
_EXAMPLE_REMEDY = "Check that the example inputs suit the method; --verbose shows the traceback."


@dataclass(frozen=True)
class MethodSet:
    name: str
    whole: WholeModel
    models: Mapping[str, Model]  # By method.
    writes: Mapping[str, frozenset[str]]  # The state that each method writes to.
    reset: Callable[[], None]

    @classmethod
    def of(cls, model: "Model | MethodSet") -> "MethodSet":
        if isinstance(model, MethodSet):
            return model
        whole = WholeModel(
            model.module, {}, evaluate=model.evaluate, lower_is_better=model.lower_is_better
        )
        return cls(model.name, whole, {"forward": model}, {"forward": frozenset()}, model.reset)

    @property
    def named(self) -> list[str]:
        """The methods that the model file names. A model with a plain forward() has none."""
        return list(self.whole.methods)

    @property
    def first(self) -> Model:
        return next(iter(self.models.values()))

    @property
    def shares_state(self) -> bool:
        return len(self.models) > 1 and any(self.writes.values())

    @property
    def sharing(self) -> list[str]:
        """The methods that a runtime must load into the same memory."""
        return list(self.models) if self.shares_state else []

    def state(self) -> dict[str, Tensor]:
        """The buffers that any method writes to, under their names in a graph."""
        found = buffers(self.first.module)
        return {name: found[name] for name in sorted(self.first.state)}


def as_whole_model(built: object) -> WholeModel | None:
    """What build() returned, if it names methods."""
    match built:
        case [module, Mapping() as given] if any(isinstance(it, Method) for it in given.values()):
            return WholeModel(module, given)
    return built if isinstance(built, WholeModel) else None


def load_methods(
    source: ModelSource, namespace: ModuleType, whole: WholeModel, lower_is_better: Any
) -> MethodSet:
    hooks = {name: hook for name in _HOOKS if callable(hook := getattr(namespace, name, None))}
    if "evaluate" in hooks:
        hooks["lower_is_better"] = lower_is_better
    whole = replace(whole, **hooks)
    _require_methods(source, whole)
    if callable(getattr(namespace, "dynamic_shapes", None)):
        raise BadInputError(
            f"{source} names its methods, so dynamic_shapes() would apply to none of them.",
            "Give each its own, as in Method(example, dynamic_shapes=...).",
        )
    warnings = leave_training_mode(whole.module)
    signatures = [
        Signature(whole.module, it.example, {}, name) for name, it in whole.methods.items()
    ]
    attribute_state = adopt_attribute_state(
        whole.module, [(FlatModule(whole.module, it), it.example) for it in signatures]
    )
    models, writes, reset = {}, {}, Snapshot(whole.module).restore
    for name, signature in zip(whole.methods, signatures, strict=True):
        title = f"{source.name}.{name}"
        models[name], writes[name] = _on_example(title, whole, signature, reset)
    reset()
    state = frozenset[str]().union(*writes.values())
    outputs = {
        name: named_outputs(it.example_result, may_be_empty=True) for name, it in models.items()
    }
    kinds = declared_kinds(getattr(namespace, DECLARATION, whole.output_kinds), outputs)
    common: dict[str, Any] = {"warnings": warnings, "attribute_state": attribute_state}
    for name, model in models.items():
        known = {**model.output_kinds, **kinds[name]}
        models[name] = replace(model, state=state, output_kinds=known, **common)
    return MethodSet(source.name, whole, models, writes, reset)


def _require_methods(source: ModelSource, whole: WholeModel) -> None:
    module, kind = whole.module, type(whole.module).__name__
    if not isinstance(module, nn.Module) or not whole.methods:
        raise BadInputError(
            f"{source} gives no nn.Module with methods.",
            'Return (module, {"name": deploykit.Method(example), ...}) from build().',
        )
    for name, method in whole.methods.items():
        if not isinstance(method, Method):
            raise BadInputError(
                f"{name!r} is given as a {type(method).__name__}, among methods.",
                "Wrap its example inputs in deploykit.Method().",
            )
        if not (isinstance(name, str) and callable(getattr(module, name, None))):
            raise BadInputError(f"{kind} has no method {name!r}.", "Correct the name in build().")
    if has_half_weights(module) or needs_unpacking(module):
        raise BadInputError(
            f"{kind} has half or quantized weights, which a model with named methods cannot have.",
            "Return it in float32, and choose its formats with --precision.",
        )
    if not whole.drive and (unused := [name for name in _DRIVING_HOOKS if getattr(whole, name)]):
        raise BadInputError(f"{source} has {unused[0]}() but no drive().", "Define drive() too.")


def _on_example(
    title: str, whole: WholeModel, signature: Signature, reset: Callable[[], None]
) -> tuple[Model, frozenset[str]]:
    """Also returns the buffers that the call wrote to."""
    method = whole.methods[str(signature.method)]
    flat, shapes = FlatModule(whole.module, signature), None
    if method.dynamic_shapes is not None:
        with blamed_on(f"The dynamic_shapes of {title}"):
            shapes = signature.flatten_dynamic_shapes(method.dynamic_shapes)
    with (
        torch.no_grad(),
        blamed_on(f"Running {title} on its example inputs", _EXAMPLE_REMEDY),
        written_buffers(flat) as written,
    ):
        result, known = run_example(flat, signature.example)
    if not (named_outputs(result, may_be_empty=True) or written):
        raise BadInputError(
            f"{title} returns no tensor and writes to no buffer.",
            "Return its result, or keep it in a tensor from register_buffer().",
        )
    data = method.calibration
    calibration = data if data is None or callable(data) else lambda: data
    model = Model(title, flat, signature, result, reset, shapes, calibration, output_kinds=known)
    return model, frozenset(written)
