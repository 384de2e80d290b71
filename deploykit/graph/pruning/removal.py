"""Chooses the widths of a pruned graph, and rebuilds it with them."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Graph, Node

from deploykit.graph import builder
from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import arguments, aten, constant, is_op, rank
from deploykit.graph.pruning.constants import known_values, with_constants_folded
from deploykit.graph.pruning.needs import Kept, Needs, filled
from deploykit.graph.pruning.ties import slice_of

_TILES = (4, 8, 16)  # Kernels take and make channels in these numbers.
_EQUAL_COST = 1.01  # A rounder width is taken even if the estimate is this much higher.


class Removal:
    """`cost` estimates a layer, given the node that it would replace."""

    def __init__(self, graph: Graph, cost: Callable[[LinearMap, Node], float]) -> None:
        self._graph, self._cost, known = graph, cost, known_values(graph)
        self._layers = {
            node: with_constants_folded(layer, known[layer.input])
            if layer.input in known
            else layer
            for node in graph.nodes
            if (layer := LinearMap.of(node))
        }
        self._needs = Needs(graph, self._layers)
        self._kept = self._needs.least()
        for node in self._layers:
            self._kept = self._rounded(node)

    @property
    def outlines(self) -> dict[Node, LinearMap]:
        """The layers that get narrower, in their new shapes and without values."""
        outlines = {node: self._outline(node, self._kept) for node in self._layers}
        return {
            node: outline
            for node, outline in outlines.items()
            if outline.weight.shape != self._layers[node].weight.shape
        }

    def apply(self) -> None:
        narrowed = {node for (node, _), mask in self._kept.items() if not mask.all()}
        parts = {node: part for node in self._graph.nodes if (part := slice_of(node))}
        made: dict[Node, Node] = {}
        whole: dict[Node, Node] = {}  # These keep their shapes, so their users need no change.
        for node in list(self._graph.nodes):
            sources = [parts[node].source] if node in parts else node.all_input_nodes
            is_split = is_op(node, aten.split_with_sizes.default)
            if is_split or not narrowed.intersection((node, *sources)):
                continue
            if part := parts.get(node):
                mask, bounds = self._kept.get((part.source, part.axis)), part.as_slice
                if mask is not None and bounds.step == 1:
                    start, stop = (int(mask[:end].sum()) for end in (bounds.start, bounds.stop))
                    part = replace(part, indices=range(start, stop))
                new = replace(part, source=made.get(part.source, part.source)).emit(Builder(node))
            else:
                new = self._rebuilt(node, made)
            (made if node in narrowed else whole)[node] = new
        for node, new in reversed(whole.items()):
            builder.replace(node, new)

    def _rounded(self, node: Node) -> Kept:
        """Leaves some dead channels in a layer's result, if they make the kernels cheaper."""
        best, axis = self._kept, self._needs.ends(node)[1]
        for tile in _TILES if self._layers[node].groups == 1 else ():
            if (count := int(best[axis].sum())) % tile and count < best[axis].size:
                wider = self._needs.adding(best, {axis: filled(best[axis], count + -count % tile)})
                changed = [
                    each
                    for each in self._layers
                    if any(wider[end] is not best[end] for end in self._needs.ends(each))
                ]
                if self._total(changed, wider) <= _EQUAL_COST * self._total(changed, best):
                    best = wider
        return best

    def _total(self, nodes: Iterable[Node], kept: Kept) -> float:
        return sum(self._cost(self._outline(node, kept), node) for node in nodes)

    def _outline(self, node: Node, kept: Kept) -> LinearMap:
        layer, (inputs, outputs) = self._layers[node], map(kept.__getitem__, self._needs.ends(node))
        groups = int(outputs.reshape(layer.groups, -1).any(1).sum())
        sizes = (int(outputs.sum()), int(inputs.sum()) // groups, *layer.kernel)
        return replace(layer, weight=torch.empty(sizes, device="meta"), groups=groups)

    def _rebuilt(self, node: Node, made: dict[Node, Node]) -> Node:
        build = Builder(node)
        if layer := self._layers.get(node):
            inputs, outputs = (torch.from_numpy(self._kept[it]) for it in self._needs.ends(node))
            return layer.narrowed(inputs, outputs).emit(build, made.get(layer.input))
        if (value := constant(node)) is not None:
            for axis, mask in self._narrowed_axes(node).items():
                value = value.index_select(axis, mask.nonzero().flatten())
            return build.constant(value)
        if name := {aten.reshape.default: "shape", aten.expand.default: "size"}.get(node.target):
            counts = {axis: int(mask.sum()) for axis, mask in self._narrowed_axes(node).items()}
            sizes = [counts.get(axis, size) for axis, size in enumerate(arguments(node)[name])]
            return build.again(node, made, **{name: sizes})
        return build.again(node, made)

    def _narrowed_axes(self, node: Node) -> dict[int, Tensor]:
        masks = {axis: self._kept.get((node, axis)) for axis in range(rank(node))}
        return {
            axis: torch.from_numpy(mask)
            for axis, mask in masks.items()
            if mask is not None and not mask.all()
        }
