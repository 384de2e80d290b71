"""The sizes that a model's inputs may take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from deploykit.formats.manifest import DynamicAxis
from deploykit.frontend.structure import Tensors
from deploykit.graph.running import plain
from deploykit.support.errors import BadInputError


@dataclass(frozen=True)
class InputShapes:
    sizes: tuple[tuple[Any, ...], ...]  # Integers, or SymPy expressions of the keys of `bounds`.
    bounds: dict[Any, tuple[int, int]]

    @classmethod
    def of(
        cls, names: Sequence[str], values: Sequence[Tensor], ranges: Mapping[Any, Any]
    ) -> "InputShapes":
        """From the fake tensors and the range constraints of a captured program."""
        bounds: dict[Any, tuple[int, int]] = {}
        for name, value in zip(names, values, strict=True):
            for axis, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    for symbol in size.node.expr.free_symbols:
                        limits = ranges.get(symbol) or size.node.shape_env.var_to_range[symbol]
                        if not limits.upper.is_Integer:
                            raise BadInputError(
                                f"Axis {axis} of {name} is dynamic and has no upper bound.",
                                "ExecuTorch plans memory ahead: give its Dim a max.",
                            )
                        bounds[symbol] = (max(1, int(limits.lower)), int(limits.upper))
        sizes = tuple(
            tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in it.shape)
            for it in values
        )
        return cls(sizes, bounds)

    def at(self, fraction: float) -> list[tuple[int, ...]]:
        """Every shape with the dynamic sizes this far from their smallest to their largest."""
        chosen = {
            it: low + round(fraction * (high - low)) for it, (low, high) in self.bounds.items()
        }
        return self.where(chosen)

    def where(self, chosen: Mapping[Any, int]) -> list[tuple[int, ...]]:
        """Every shape for these values of the dynamic sizes."""
        return [
            tuple(size if isinstance(size, int) else int(size.subs(chosen)) for size in shape)
            for shape in self.sizes
        ]

    def axes(self, names: Sequence[str], declared: Sequence[Any]) -> tuple[DynamicAxis, ...]:
        """Each dynamic axis under the name of its Dim, or else as INPUT.AXIS."""
        found: dict[str, tuple[Any, list[tuple[int, int, int, int]]]] = {}
        labels: dict[Any, str] = {}
        for index, shape in enumerate(self.sizes):
            for axis, size in enumerate(shape):
                for symbol in getattr(size, "free_symbols", ()):
                    dims = declared[index]
                    dim = dims.get(axis) if isinstance(dims, Mapping) else dims and dims[axis]
                    name = getattr(getattr(dim, "root", dim), "__name__", f"{names[index]}.{axis}")
                    place = (index, axis, int(size.coeff(symbol)), int(size.subs(symbol, 0)))
                    found.setdefault(labels.setdefault(symbol, name), (symbol, []))[1].append(place)
        return tuple(
            DynamicAxis(
                name=name,
                min=self.bounds[symbol][0],
                max=self.bounds[symbol][1],
                places=tuple(places),
            )
            for name, (symbol, places) in found.items()
        )

    def resized(self, sample: Tensors, fraction: float) -> Tensors:
        """The sample cut or repeated to those shapes, so its values stay realistic."""
        return with_shapes(sample, self.at(fraction))


def with_shapes(sample: Tensors, shapes: Sequence[Sequence[int]]) -> Tensors:
    pairs = zip(sample, shapes, strict=True)
    return tuple(
        tensor if tensor.shape == tuple(shape) else _with_sizes(tensor, dict(enumerate(shape)))
        for tensor, shape in pairs
    )


def traceable(example: Tensors, declared: Sequence[Any]) -> Tensors:
    """Repeats the example along each Dim that is 1 in it, a size that torch.export would fix."""
    axes = [
        (index, axis, dim)
        for index, dims in enumerate(declared)
        for axis, dim in (dims.items() if isinstance(dims, Mapping) else enumerate(dims or ()))
    ]
    sizes: dict[int, dict[int, int]] = {}
    for index, axis, dim in axes:
        if isinstance(dim, Dim):
            root, size_at = getattr(dim, "root", dim), getattr(dim, "fn", int)
            fits = root.min <= 1 < root.max
        else:  # Dim.AUTO leaves it to torch whether the axis is dynamic.
            size_at, fits = int, getattr(dim, "type", None) is Dim.DYNAMIC.type
        if fits and example[index].shape[axis] == size_at(1) > 0:
            sizes.setdefault(index, {})[axis] = size_at(2)
    return tuple(
        _with_sizes(tensor, sizes[index]) if index in sizes else tensor
        for index, tensor in enumerate(example)
    )


def _with_sizes(tensor: Tensor, sizes: Mapping[int, int]) -> Tensor:
    for axis, size in sizes.items():
        tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return plain(tensor)
