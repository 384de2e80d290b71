"""Checks that a graph needs none of the shortcuts that its model takes when no row passes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode

from deploykit.frontend.model import Model
from deploykit.frontend.tracing.counts import Line, taking
from deploykit.graph.nodes import aten
from deploykit.graph.running import inference
from deploykit.support.errors import BadInputError

_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten.masked_select, aten.nonzero)


class _NothingPasses(TorchDispatchMode):
    """Makes every mask that selects rows false."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def cleared(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(cleared, value))
            is_mask = isinstance(value, Tensor) and value.dtype == torch.bool
            return torch.zeros_like(value) if is_mask or op is aten.nonzero.default else value

        if op.overloadpacket in _INDEXING:
            at = int(op is not aten.nonzero.default)
            args = (*args[:at], cleared(args[at]), *args[at + 1 :])
        return op(*args, **(kwargs or {}))


def require_needless(shortcuts: Mapping[Line, bool], model: Model, graph: GraphModule) -> None:
    """`shortcuts` has the lines that ask, each with its answer if there are no rows."""
    if not shortcuts or (expected := _eager_without_rows(shortcuts, model)) is None:
        return
    try:
        with inference(graph), _NothingPasses():  # type: ignore[no-untyped-call]
            found = graph(*model.signature.example)
    except (IndexError, RuntimeError):
        found = None
    if found is None or len(found) != len(expected) or not all(map(_agree, expected, found)):
        file, line = next(iter(shortcuts))
        raise BadInputError(
            f"The model branches on whether any row passed at {file}:{line}, and then returns "
            "something else than its usual path would. torch.export traces only one path.",
            "Return empty tensors when nothing passes, and let the app handle that case.",
        )


def _eager_without_rows(shortcuts: Mapping[Line, bool], model: Model) -> Sequence[Tensor] | None:
    """Returns None if the model itself fails then, which leaves nothing to agree with."""
    try:
        with taking(shortcuts), _NothingPasses():  # type: ignore[no-untyped-call]
            return model(model.signature.example)
    except BadInputError:
        return None
    finally:
        model.reset()


def _agree(expected: Tensor, found: Tensor) -> bool:
    if not expected.numel() or expected.shape != found.shape:
        return expected.numel() == found.numel() == 0
    tolerance = 1e-4 * float(expected.double().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(expected.double(), found.double(), atol=tolerance, equal_nan=True)
