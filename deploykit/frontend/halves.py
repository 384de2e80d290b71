"""Makes a float32 model of one whose weights are in float16 or bfloat16. That changes no value."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deploykit.frontend.state import tensor_attributes
from deploykit.support.accuracy import sqnr_db

HALVES = (torch.float16, torch.bfloat16)
_ROUNDING_DB = 15.0  # Rounding to a half type seldom costs more than this, even in a deep model.


def widen(module: nn.Module) -> None:
    """Converts parameters, buffers and plain attributes in place. Tied weights stay tied."""
    for tensor in _tensors(module):
        if tensor.dtype in HALVES:
            tensor.data = tensor.data.float()


def has_half_weights(module: nn.Module) -> bool:
    """A lone buffer does not count, since a float32 model may keep a cache in float16."""
    weights = list(module.parameters()) or _tensors(module)
    return any(weight.dtype in HALVES for weight in weights)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def widening_warnings(given: Mapping[str, Tensor], wide: Mapping[str, Tensor]) -> Iterator[str]:
    """Exports are verified against the float32 model, so that must be the model that was given."""
    for name, tensor in given.items():
        if tensor.is_floating_point():
            pair = [output.detach().float().numpy() for output in (tensor, wide[name])]
            if pair[0].shape != pair[1].shape or sqnr_db(*pair) < _ROUNDING_DB:
                yield (
                    f"In float32 the model gives another {name} than in half precision, and the "
                    "export follows float32. Look for an overflow, or code that depends on dtypes."
                )


class InFloat32(TorchFunctionMode):
    """Gives float32 to code that asks for a half type by name, as in x.half()."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in (Tensor.half, Tensor.bfloat16):
            return args[0].float()
        keywords = {name: _wide_type(value) for name, value in (kwargs or {}).items()}
        return func(*map(_wide_type, args), **keywords)


def _wide_type(argument: object) -> object:
    return torch.float32 if isinstance(argument, torch.dtype) and argument in HALVES else argument


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers(), *tensor_attributes(module).values()]
