"""Finds out where a group of ops moves each value, by running them on the values' positions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from networkx.utils import UnionFind
from torch import Tensor
from torch.fx import Node

from deploykit.graph.nodes import (
    constant,
    dynamic_axes,
    elements,
    generic_shape,
    is_float,
    is_tensor,
    op_name,
    shape,
    variable_inputs,
)
from deploykit.graph.running import evaluate

GATHERS = ("index", "index_select", "gather", "flip", "unfold", "diagonal")
_MOVES = (
    *GATHERS, "reshape", "permute", "slice", "select", "cat", "expand", "repeat", "slice_scatter",
)  # fmt: skip
# Larger groups and tensors take seconds to trace, and a rule is asked about a node many times.
_MOST_OPS, _MOST_ELEMENTS = 48, 1 << 25


@dataclass(frozen=True)
class Lookup:
    """Some axes of a result, and the axes of the source that they alone index."""

    source_axes: tuple[int, ...]
    result_axes: tuple[int, ...]
    index: Tensor  # It has the result's axes, and counts along the flattened axes of the source.


@dataclass(frozen=True)
class Rearrangement:
    """Ops that only copy values of one tensor to places that are known in advance."""

    source: Node
    nodes: tuple[Node, ...]  # They are in program order, and the last one is the result.

    @cached_property
    def positions(self) -> Tensor | None:
        """Each value's position in the flattened source, or None if the result holds constants."""
        numbered = torch.arange(elements(self.source), dtype=torch.int32)
        values = {self.source: numbered.reshape(shape(self.source))}
        for node in self.nodes:
            for operand in node.all_input_nodes:
                if (value := constant(operand)) is not None:
                    marked = torch.full(value.shape, -1, dtype=torch.int32)
                    values[operand] = marked if value.is_floating_point() else value
            values[node] = evaluate(node, values)
        result = values[self.nodes[-1]]
        return result if result.min() >= 0 else None

    def coordinates(self, positions: Tensor) -> list[Tensor]:
        sizes = shape(self.source)
        return [positions // math.prod(sizes[at + 1 :]) % size for at, size in enumerate(sizes)]

    @cached_property
    def lookups(self) -> list[Lookup] | None:
        """Splits it into independent lookups, in the order of the source's axes.

        Returns None unless every dynamic axis is passed on whole.
        """
        if self.positions is None:
            return None
        coordinates = list(map(without_repeats, self.coordinates(self.positions)))
        linked, last = UnionFind(range(len(coordinates))), 0
        owners = []  # For each axis of the result, an axis of the source that it indexes.
        for axis in range(self.positions.dim()):
            varying = [at for at, each in enumerate(coordinates) if each.shape[axis] > 1]
            linked.union(*varying)
            spare = [at for at in range(last, len(coordinates)) if coordinates[at].numel() == 1]
            last = (varying or [at for at in spare if at not in owners] or [last])[0]
            owners.append(last)
        found = [
            self._lookup(group, [at for at, own in enumerate(owners) if own in group], coordinates)
            for group in sorted(map(sorted, linked.to_sets()))
        ]
        dynamic = [it for it in found if {*it.source_axes} & {*dynamic_axes(self.source)}]
        return found if all(map(self.is_whole, dynamic)) else None

    def is_whole(self, lookup: Lookup) -> bool:
        """Whether it passes one axis on as it is."""
        before = [generic_shape(self.source)[axis] for axis in lookup.source_axes]
        after = [generic_shape(self.nodes[-1])[axis] for axis in lookup.result_axes]
        is_one_axis = before == after and len(before) == 1
        return is_one_axis and torch.equal(lookup.index, torch.arange(len(lookup.index)))

    def _lookup(self, source: list[int], result: list[int], coordinates: list[Tensor]) -> Lookup:
        sizes, flat = shape(self.nodes[-1]), torch.zeros((), dtype=torch.int64)
        for axis in source:
            flat = flat * shape(self.source)[axis] + coordinates[axis].long()
        index = flat.expand([size if axis in result else 1 for axis, size in enumerate(sizes)])
        return Lookup(tuple(source), tuple(result), index.reshape([sizes[at] for at in result]))


def rearrangements(node: Node) -> Iterator[Rearrangement]:
    """Yields each group of ops that ends in `node` and has one source, from the smallest up."""
    pending, nodes = {node}, list[Node]()
    while pending and _is_move(latest := max(pending)) and len(nodes) < _MOST_OPS:
        nodes.insert(0, latest)
        pending = pending - {latest} | {*variable_inputs(latest)}
        if len(pending) == 1 and 0 < elements(source := min(pending)) <= _MOST_ELEMENTS:
            yield Rearrangement(source, tuple(nodes))


def without_repeats(values: Tensor) -> Tensor:
    """Shrinks each axis along which nothing changes to a size of one."""
    for axis in range(values.dim()):
        first = values.narrow(axis, 0, 1)
        if torch.equal(values, first.expand_as(values)):
            values = first
    return values


def _is_move(node: Node) -> bool:
    if op_name(node) not in _MOVES or not is_float(node):
        return False
    if not (all(map(is_tensor, node.all_input_nodes)) and 0 < elements(node) <= _MOST_ELEMENTS):
        return False
    return all(is_float(source) and shape(source) for source in variable_inputs(node))
