"""Finds the entries of each axis that the outputs need, and those that must stay with them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.fx import Graph, Node

from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import aten, constant, dynamic_axes, is_op, is_tensor, shape
from deploykit.graph.pruning.ties import Axis, Tie, slice_of, ties_of

Mask = NDArray[Any]
Kept = dict[Axis, Mask]  # For each axis, the entries that stay. No mask is changed in place.


class Needs:
    def __init__(self, graph: Graph, layers: Mapping[Node, LinearMap]) -> None:
        self._layers, self._graph = layers, graph
        self._connections = {node: layer.connections.numpy() for node, layer in layers.items()}
        self._constraints: dict[Axis, list[Tie | Node]] = defaultdict(list)
        self._free: dict[Node, set[Axis]] = {}  # The axes that each op can do with less of.
        for node in graph.nodes:
            self._free[node] = set()
            for constraint in [node] if node in layers else ties_of(node):
                for axis in self._axes(constraint):
                    self._constraints[axis].append(constraint)
                    self._free[node].add(axis)

    def least(self) -> Kept:
        """Returns the fewest entries with which every op gives the same values."""
        sizes = {(node, axis): shape(node)[axis] for node, axis in self._constraints}
        nothing = {axis: np.zeros(size, bool) for axis, size in sizes.items()}
        fixed = (axis for axis, size in sizes.items() if size < 2 or not self._is_free(axis))
        return self.adding(nothing, {axis: ~nothing[axis] for axis in fixed})

    def adding(self, kept: Kept, further: Kept) -> Kept:
        """Returns `kept` with `further`, and with all that must then stay too."""
        kept = dict(kept)
        while further:
            pending = list(further.items())
            while pending:
                axis, mask = pending.pop()
                if (mask & ~kept[axis]).any():
                    kept[axis] = kept[axis] | mask
                    for constraint in self._constraints[axis]:
                        pending += self._implied(constraint, kept)
            # Any entry will do for these, so they come last, when others may have filled the gap.
            further = next(self._fillers(kept), {})
        return kept

    def ends(self, node: Node) -> tuple[Axis, Axis]:
        """The channel axes of a layer's input and result."""
        layer = self._layers[node]
        return (layer.input, layer.channel_axis), (node, layer.channel_axis)

    def _axes(self, constraint: Tie | Node) -> Iterable[Axis]:
        is_tie = isinstance(constraint, Tie)
        return {*constraint.whole, *constraint.part} if is_tie else self.ends(constraint)  # type: ignore[union-attr, arg-type]

    def _is_free(self, axis: Axis) -> bool:
        node = axis[0]
        users = (user for user in node.users if not is_op(user, aten.sym_size.int))
        readers = (part for user in users for part in _parts_of_split(user) or [user])
        is_made_freely = constant(node) is not None or axis in self._free[node]
        is_read_freely = all(axis in self._free[reader] for reader in readers)
        return is_made_freely and is_read_freely and axis[1] not in dynamic_axes(node)

    def _implied(self, constraint: Tie | Node, kept: Kept) -> Iterator[tuple[Axis, Mask]]:
        if isinstance(constraint, Node):
            connections, (source, result) = self._connections[constraint], self.ends(constraint)
            outputs = kept[result].reshape(len(connections), -1)
            yield source, np.ravel((connections & outputs[..., None]).any(1))
            return
        sides = (constraint.whole, constraint.part)
        whole, part = (
            reduce(np.logical_and.outer, map(kept.__getitem__, it)).copy() for it in sides
        )
        window = whole.reshape(-1)[constraint.start : constraint.start + part.size]
        window |= part.reshape(-1)
        for axes, grid in zip(sides, (whole, window.reshape(part.shape)), strict=True):
            for at, axis in enumerate(axes):
                yield axis, np.asarray(np.moveaxis(grid, at, 0).reshape(grid.shape[at], -1).any(1))

    def _fillers(self, kept: Kept) -> Iterator[Kept]:
        """All groups of a layer that stay are equally wide, and no tensor becomes empty."""
        for node, layer in reversed([*self._layers.items()]):
            if layer.groups > 1:
                ends = {axis: kept[axis].reshape(layer.groups, -1) for axis in self.ends(node)}
                stays = np.any([groups.any(1) for groups in ends.values()], 0)
                for axis, groups in ends.items():
                    widths = stays * max(1, groups.sum(1).max())
                    if (groups.sum(1) < widths).any():
                        yield {axis: filled(groups, widths[:, None]).ravel()}
        for axis, mask in reversed(kept.items()):
            if mask.size and not mask.any():
                yield {axis: filled(mask, 1)}


def filled(mask: Mask, count: int | NDArray[np.int_]) -> Mask:
    """Adds the first entries that are missing, until the last axis has `count` of them."""
    return np.where(mask, True, (~mask).cumsum(-1) <= count - mask.sum(-1, keepdims=True))


def _parts_of_split(node: Node) -> list[Node]:
    return [] if is_tensor(node) else [it for it in node.users if is_tensor(it) and slice_of(it)]
