"""Ops that write or add values at constant indices of one axis, seen as one kind of thing."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from deploykit.backends.xnnpack.kernels.kernel_costs import Work
from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    STATE,
    arguments,
    aten,
    constant,
    dynamic_axes,
    elements,
    first_input,
    generic_shape,
    is_float,
    is_op,
    is_static,
    is_tensor,
    rank,
    shape,
)
from deploykit.rules.indexing.blends import Blend
from deploykit.rules.indexing.picks import (
    MOST_SLICES,
    Way,
    op_cost,
    pick,
    resized,
    runs,
    slices_cost,
)
from deploykit.rules.indexing.rearrangement import without_repeats
from deploykit.rules.rulebook.rule import Context


@dataclass(frozen=True)
class Scatter:
    base: Node
    values: Node
    axis: int
    index: Tensor
    adds: bool = False

    @classmethod
    def of(cls, node: Node) -> "Scatter | None":
        found = _read(node) if all(map(is_tensor, node.all_input_nodes)) else None
        # State is written in place, which copies less.
        if found is None or found.base.meta.get(STATE) or len(dynamic_axes(node)) > 1:
            return None
        if not (is_float(found.base) and is_float(found.values) and len(found.index)):
            return None
        if found.axis in dynamic_axes(node) or generic_shape(found.base) != generic_shape(node):
            return None
        # Of two writes to one place, PyTorch does not say which one stays.
        is_defined = found.adds or len(found.index.unique()) == len(found.index)
        is_filling = _filling(found.values) is not None and is_static(node)
        fits = is_filling or _unpadded(generic_shape(found.values)) == _unpadded(found._sizes)
        return found if is_defined and fits else None

    def way(self, context: Context) -> Way:
        """Returns the cheapest way to compute the result from `values`."""
        written = self._added(context) if self.adds else self._overwritten(context)
        return Way(0.0, self._in_full).then(written)

    @property
    def _sizes(self) -> list[int]:
        return resized(generic_shape(self.base), self.axis, len(self.index))

    def _in_full(self, build: Builder, values: Node) -> Node:
        if (filling := _filling(values)) is not None and is_static(self.base):
            return build.constant(filling.float().expand(self._sizes))
        return build.reshape(values, self._sizes)

    def _overwritten(self, context: Context) -> Way:
        sizes, axis = shape(self.base), self.axis
        size, count = sizes[axis], len(self.index)
        origins = torch.arange(size).index_copy(0, self.index, size + torch.arange(count))
        parts = runs(origins + (origins >= size))  # The gap keeps a run within one tensor.

        def sliced(build: Builder, values: Node) -> Node:
            sources = [(self.base, 0) if it.start < size else (values, size + 1) for it in parts]
            pieces = [
                build.slice(x, axis, part.start - offset, part.stop - offset)
                for part, (x, offset) in zip(parts, sources, strict=True)
            ]
            return build.cat(pieces, axis)

        both = resized(sizes, axis, size + count)
        joining = slices_cost(context, both, axis, 1)
        joined = Way(joining, lambda build, values: build.cat([self.base, values], axis))
        picked = joined.then(pick(context, both, axis, origins))
        cost = slices_cost(context, sizes, axis, len(parts))
        return Way(cost, sliced) if len(parts) <= MOST_SLICES and cost < picked.cost else picked

    def _added(self, context: Context) -> Way:
        places, order = self.index.sort(stable=True)
        taps = torch.arange(len(places)) - torch.searchsorted(places, places)
        index = torch.zeros(int(taps.max()) + 1, shape(self.base)[self.axis], dtype=torch.int64)
        weight = torch.zeros(index.shape)
        index[taps, places], weight[taps, places] = order, 1.0
        sizes = resized(shape(self.base), self.axis, len(order))
        sums = Blend.of(index, weight).along(context, sizes, self.axis)
        if (base := constant(self.base)) is not None and not base.any():
            return sums
        cost = op_cost(context, Work("add", (elements(self.base), 0)))
        return sums.then(Way(cost, lambda build, x: build.add(x, self.base)))


def _read(node: Node) -> Scatter | None:
    if is_op(node, aten.slice_scatter.default):
        given = arguments(node)
        axis, part = given["dim"] % rank(node), slice(given["start"], given["end"], given["step"])
        return Scatter(given["self"], given["src"], axis, torch.arange(shape(node)[axis])[part])
    if is_op(node, aten.index_put.default):
        given = arguments(node)
        *others, last = given["indices"]
        index, axis = constant(last), len(others)
        if any(others) or index is None or index.dim() != 1:
            return None
        places = torch.arange(shape(node)[axis])[index]  # It may be negative, or a mask.
        return Scatter(given["self"], given["values"], axis, places, given["accumulate"])
    if is_op(node, aten.scatter.src, aten.scatter_add.default) and rank(node):
        given = arguments(node)
        index, axis = constant(given["index"]), given["dim"] % rank(node)
        if index is None or not index.numel() or tuple(index.shape) != shape(given["src"]):
            return None
        if list(index.shape) != resized(generic_shape(node), axis, index.shape[axis]):
            return None  # It writes only to a corner of the tensor.
        line, adds = without_repeats(index), node.target is aten.scatter_add.default
        is_line = line.numel() == line.shape[axis] == index.shape[axis]
        return Scatter(given["self"], given["src"], axis, line.flatten(), adds) if is_line else None
    return _assigned_row(node) if is_op(node, aten.where.self) else None


def _assigned_row(node: Node) -> Scatter | None:
    """`x[:, 0] = y` is captured as a `where` with a mask that is true at one index."""
    given = arguments(node)
    mask, values = constant(given["condition"]), given["self"]
    if mask is None or mask.dim() != rank(node) or mask.numel() < 2 or mask.sum() != 1:
        return None
    axis = mask.shape.index(max(mask.shape))
    values = first_input(values) if is_op(values, aten.expand.default) else values
    is_row = rank(values) == rank(node) and mask.shape[axis] == mask.numel()
    if is_row and (filling := constant(values)) is not None:
        is_row = without_repeats(filling).shape[axis] == 1
    return Scatter(given["other"], values, axis, mask.flatten().nonzero()[0]) if is_row else None


def _filling(values: Node) -> Tensor | None:
    """Returns the constant that is written, which may still have to be broadcast."""
    value = constant(values.args[1] if is_op(values, aten.copy.default) else values)
    return None if value is None else without_repeats(value)


def _unpadded(sizes: list[int] | tuple[int, ...]) -> list[int]:
    """Drops the leading axes of size one, which broadcasting would add."""
    return list(sizes[next((at for at, size in enumerate(sizes) if size != 1), len(sizes)) :])
