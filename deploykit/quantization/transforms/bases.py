"""Changes the basis of the tensor that a Linear reads, and moves the inverse into its weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.frontend.structure import Tensors
from deploykit.graph import builder
from deploykit.graph.builder import Builder, copy_module, tidied
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    FLOAT_ONLY,
    arguments,
    constant,
    generic_shape,
    label,
    open_shape,
    shape,
)
from deploykit.graph.running import run_watched
from deploykit.quantization.importance import IMPORTANCE

_NARROWEST = 64  # With fewer outputs, a change of basis would cost too much beside the layer.
_SAMPLES, _ROWS_PER_SAMPLE = 32, 64  # These are enough for the second moments of one head.
# A Hadamard matrix of 16 rows is its own inverse, and exact in fp16. Larger ones gain little more.
_ROTATION = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 4) / 4
BLOCK = len(_ROTATION)


@dataclass(frozen=True)
class Equalized:
    """A module that is equivalent to the original, with the names of the layers that changed."""

    module: GraphModule
    layers: tuple[str, ...] = ()

    def then(self, later: "Equalized") -> "Equalized":
        return Equalized(later.module, tuple(dict.fromkeys(self.layers + later.layers)))


@dataclass(frozen=True)
class Basis:
    """A layer's input has `shift` subtracted, is divided by `scale`, and may then be rotated."""

    scale: Tensor | None
    rotates: bool = False
    shift: Tensor | None = None
    in_norm: bool = False  # Whether the LayerNorm that makes the input takes on the first two.

    @property
    def form(self) -> str:
        """Names the ops that it adds to a graph."""
        steps = {"shift": self.shift is not None, "scale": self.scale is not None}
        return "+".join(name for name, is_on in (steps | {"rotate": self.rotates}).items() if is_on)

    def of_rows(self, rows: Tensor) -> Tensor:
        rows = rows if self.shift is None else rows - self.shift
        return self._rotated(rows if self.scale is None else rows / self.scale)

    def of_weight(self, weight: Tensor) -> Tensor:
        return self._rotated(weight if self.scale is None else weight * self.scale)

    def of_layer(self, layer: LinearMap) -> LinearMap:
        if self.shift is not None:
            layer = layer.after_affine(torch.ones_like(self.shift), self.shift)
        return replace(layer, weight=self.of_weight(layer.weight))

    def emit(self, build: Builder, source: Node) -> Node:
        if self.in_norm:
            return self._norm(source)
        result = source if self.shift is None else build.sub(source, self.shift)
        result = result if self.scale is None else build.mul(result, 1 / self.scale)
        if not self.rotates:
            return result
        blocks = build.reshape(result, (-1, BLOCK))
        return build.reshape(build.linear(blocks, _ROTATION), generic_shape(source))

    def _norm(self, norm: Node) -> Node:
        weight, bias = (constant(arguments(norm)[name]) for name in ("weight", "bias"))
        assert weight is not None
        assert bias is not None
        changes = {"weight": Basis(self.scale).of_rows(weight), "bias": self.of_rows(bias)}
        return Builder(norm).again(norm, {}, **changes)

    def _rotated(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, BLOCK) @ _ROTATION).view_as(rows) if self.rotates else rows


def linear_readers(module: GraphModule) -> dict[Node, dict[Node, LinearMap]]:
    """The layers that are worth changing, by the tensor that they read."""
    users: dict[Node, dict[Node, LinearMap]] = {}
    for node in module.graph.nodes:
        layer = None if node.meta.get(FLOAT_ONLY) else LinearMap.of(node)
        if layer and not layer.kernel and layer.outputs >= _NARROWEST:
            users.setdefault(layer.input, {})[node] = layer
    return users


def rebased(module: GraphModule, bases: dict[Node, Basis]) -> Equalized:
    if not bases:
        return Equalized(module)
    result = copy_module(module)
    twin = dict(zip(module.graph.nodes, result.graph.nodes, strict=True))
    users, changed = linear_readers(result), []
    # Going backwards, no tensor is replaced before its own readers are.
    for source in sorted(bases, reverse=True):
        basis, layers = bases[source], users[twin[source]]
        evened = basis.emit(Builder(min(layers)).in_float, twin[source])
        for node, layer in layers.items():
            changed.append(label(node))
            successor = basis.of_layer(layer).emit(Builder(node), evened)
            if IMPORTANCE in node.meta:
                successor.meta[IMPORTANCE] = node.meta[IMPORTANCE]
            builder.replace(node, successor)
    return Equalized(tidied(result), tuple(changed[::-1]))


def with_layers(module: GraphModule, layers: Mapping[Node, LinearMap]) -> GraphModule:
    """Returns a copy in which these layers have other weights."""
    if not layers:
        return module
    result = copy_module(module)
    twin = dict(zip(module.graph.nodes, result.graph.nodes, strict=True))
    for node in sorted(layers):
        old = twin[node]
        builder.replace(old, layers[node].emit(Builder(old), old.all_input_nodes[0]))
    return tidied(result)


def may_rotate(source: Node) -> bool:
    return shape(source)[-1] % BLOCK == 0 and open_shape(generic_shape(source)) is not None


def sample_rows(
    module: GraphModule, sources: Iterable[Node], samples: Iterable[Tensors]
) -> dict[Node, Tensor]:
    kept: dict[Node, list[Tensor]] = {source: [] for source in sorted(sources)}

    def keep_rows(node: Node, value: Tensor) -> None:
        rows = value.reshape(-1, value.shape[-1])
        kept[node].append(rows[:: max(1, -(-len(rows) // _ROWS_PER_SAMPLE))].clone())

    run_watched(module, islice(samples, _SAMPLES if kept else 0), keep_rows, kept)
    return {source: torch.cat(parts) for source, parts in kept.items()}
