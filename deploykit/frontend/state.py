"""Saves, restores and follows what a module keeps from one call to the next."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.graph.nodes import state_name
from deploykit.support.errors import BadInputError

_DEPTH = 4  # This reaches, for example, a tensor in a list in a helper object of a layer.
_TORCHS_OWN = frozenset(vars(nn.Module()))
# A value is moving if a second pass over the data shifts it by this share of what the first did.
# A few values always seem to, as the first pass left them near their start by chance.
_FURTHER_SHIFT, _BY_CHANCE = 0.1, 0.02


def buffers(module: nn.Module) -> dict[str, Tensor]:
    """Returns the buffers, under the names that they have in a graph."""
    return {state_name(path): buffer for path, buffer in module.named_buffers()}


def tensor_attributes(module: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """Returns the tensors that are neither parameters nor buffers, by their owner and name."""
    return {
        (part, name): value
        for part in module.modules()
        for name, value in vars(part).items()
        if isinstance(value, Tensor)
    }


@contextmanager
def written_buffers(module: nn.Module) -> Iterator[set[str]]:
    """The set then names the buffers that were written to, even if their values stayed the same."""
    before = {name: (buffer, write_count(buffer)) for name, buffer in buffers(module).items()}
    written = set[str]()
    yield written
    written.update(
        name
        for name, buffer in buffers(module).items()
        if name in before
        and (before[name][0] is not buffer or before[name][1] != write_count(buffer))
    )


def moving_state(
    module: nn.Module, reset: Callable[[], None], run: Callable[[], object]
) -> frozenset[str]:
    """Names the buffers that have not settled after `run`, which is one pass over the data.

    State that has forgotten where it began is the same after a second pass as after the first.
    """

    def values() -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in buffers(module).items()}

    reset()
    try:
        start = values()
        with written_buffers(module) as written:
            run()
        first = values()
        with suppress(BadInputError):  # A cache with a position of its own may run full.
            run()
        second = values()
    finally:
        reset()
    return frozenset(name for name in written if _moves_on(start[name], first[name], second[name]))


def _moves_on(*states: Tensor) -> bool:
    start, first, second = (state.double().nan_to_num() for state in states)
    rounding = torch.finfo().eps * first.abs()
    moving = (second - first).abs() > _FURTHER_SHIFT * (first - start).abs() + rounding
    return bool(moving.sum() > _BY_CHANCE * (first != start).sum())


class Snapshot:
    """All that a module holds beside its parameters, whether in buffers or in plain attributes."""

    def __init__(self, module: nn.Module) -> None:
        parts = list(module.named_modules())
        self._buffers = [(part._buffers, dict(part._buffers)) for _, part in parts]
        self._buffer_values = [(each, each.detach().clone()) for each in module.buffers()]
        seen = {id(part) for _, part in parts}
        held = [
            (path, value)
            for name, part in parts
            for path, value in _walk(name, vars(part), seen, _DEPTH)
        ]
        self._contents = [(path, value, _copy(value)) for path, value in held]
        self._versions = {id(value): write_count(value) for _, value in held}

    def restore(self) -> None:
        """Puts everything back, but keeps new attributes, which are usually caches.

        They go too if one beside them is put back, as they may say that it is up to date.
        """
        for table, saved in self._buffers:
            table.update(saved)
        for buffer, value in self._buffer_values:
            _put_back(buffer, value)
        for _, value, saved in self._contents:
            if isinstance(value, dict) and not all(
                _is_same(value.get(it), saved[it]) for it in saved
            ):
                _drop_new_keys(value, saved)
            _put_back(value, saved)

    def restore_attributes(self) -> None:
        """Leaves the buffers as they are, and takes new attributes away."""
        for _, value, saved in self._contents:
            if isinstance(value, dict):
                _drop_new_keys(value, saved)
            _put_back(value, saved)

    def changed_attributes(self, *, with_tensors: bool = True) -> list[str]:
        """Returns the paths of the attributes that are no longer as they were."""
        changed = []
        for path, value, saved in self._contents:
            if isinstance(value, dict):
                changed += [
                    _joined(path, key)
                    for key, now in value.items()
                    if key not in saved or not _is_same(now, saved[key])
                    if with_tensors or isinstance(now, int | float)
                ]
            elif isinstance(value, Tensor):
                is_written = write_count(value) != self._versions[id(value)]
                changed += [path] * (with_tensors and (is_written or not torch.equal(value, saved)))
            elif not _has_same_content(value, saved):
                changed.append(path)
        return changed


def _walk(path: str, value: Any, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    """Yields each array and each container that can be changed in place, with its path."""
    if _is_helper_object(value) and id(value) not in seen:
        value = vars(value)
    if id(value) in seen or isinstance(value, nn.Parameter):
        return
    if isinstance(value, Tensor | np.ndarray | dict | list | deque):
        seen.add(id(value))
        yield path, value
    if depth and isinstance(value, dict | list | deque | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in _TORCHS_OWN:
                yield from _walk(_joined(path, key), child, seen, depth - 1)


def _is_helper_object(value: object) -> bool:
    """Objects of Python's and torch's own classes, such as loggers, hold no state of a model."""
    if isinstance(value, Tensor | type | dict | list | deque | tuple):
        return False
    package = type(value).__module__.partition(".")[0]
    is_foreign = package == "torch" or package in sys.stdlib_module_names
    return isinstance(value, SimpleNamespace) or (hasattr(value, "__dict__") and not is_foreign)


def write_count(value: object) -> int:
    """Counts the writes to a tensor, even those that left its values as they were."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}".lstrip(".")


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return dict(value)
    return value.copy() if isinstance(value, np.ndarray) else list(value)


def _is_same(now: object, saved: object) -> bool:
    return now is saved or (isinstance(now, int | float | str) and repr(now) == repr(saved))


def _has_same_content(value: Any, saved: Any) -> bool:
    if isinstance(value, Tensor):
        return torch.equal(value, saved)
    if isinstance(value, np.ndarray):
        return bool(value.tobytes() == saved.tobytes())
    return len(value) == len(saved) and all(map(_is_same, value, saved))


def _drop_new_keys(value: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in value.keys() - saved.keys():
        del value[key]


def _put_back(value: Any, saved: Any) -> None:
    if isinstance(value, dict):
        for key, earlier in saved.items():
            if key not in value or value[key] is not earlier:
                value[key] = earlier
    elif _has_same_content(value, saved):
        return
    elif isinstance(value, Tensor):
        value.detach().copy_(saved)
    elif isinstance(value, np.ndarray):
        value[...] = saved
    else:
        value.clear()
        value.extend(saved)
