"""The mean and covariance of what a layer's weights are multiplied by, on calibration samples."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.frontend.structure import Tensors
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import aten, dynamic_axes, first_input, is_op, shape
from deploykit.graph.running import run_watched
from deploykit.quantization.importance import draw_rows, importance
from deploykit.support.progress import Note

_ROWS_PER_SAMPLE = 768
# One pass over the samples gathers this many covariances, and a larger layer gets none.
_VALUES_IN_MEMORY = 2**27
_LEAST_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.01, 0.05


class Moments:
    def __init__(self, layer: LinearMap) -> None:
        self._layer = layer
        self._total = self._squares = 0.0  # The sum of the rows' weights, and of their squares.
        width = layer.weight[0].numel()
        self._sums = torch.zeros(layer.groups, width)
        self._products = torch.zeros(layer.groups, width, width)

    def add(self, values: Tensor, importance: Tensor | None = None) -> None:
        rows, weights = self._sampled_rows(values, importance)
        self._total += weights.sum().item()
        self._squares += weights.square().sum().item()
        self._sums += weights @ rows
        self._products.baddbmm_(rows.transpose(1, 2), rows * weights[:, None])

    @property
    def is_usable(self) -> bool:
        return self._total > 0 and bool(self._products.isfinite().all())

    @property
    def mean(self) -> Tensor:
        return self._sums / self._total

    def covariance(self) -> Tensor:
        """Returns it with a heavier diagonal, so that correlations by chance count for little."""
        result, mean = self._products / self._total, self.mean
        energies = result.diagonal(dim1=1, dim2=2).clone()
        result.baddbmm_(mean[:, :, None], mean[:, None], alpha=-1)
        # Where an input never varies, rounding can leave its variance just below zero.
        variances = result.diagonal(dim1=1, dim2=2).clamp_(min=0)
        rows = self._total**2 / self._squares
        damping = _LEAST_DAMPING + _DAMPING_FOR_FEW_ROWS * mean.shape[1] / rows
        # An input that is silent here may not always be. The energies cover fp32's own error.
        typical = variances.median(1, keepdim=True).values + variances.mean(1, keepdim=True) / 10
        variances += damping * (variances + typical) + 1e-4 * energies + 1e-20
        return result

    def _sampled_rows(self, values: Tensor, importance: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns [groups, positions, inputs of one output], and how much each position counts."""
        layer = self._layer
        if layer.kernel:
            margins = [side for width in reversed(layer.padding) for side in (width, width)]
            values = torch.nn.functional.pad(values, margins)
            axes = zip(layer.kernel, layer.stride, layer.dilation, strict=True)
            for axis, (size, stride, dilation) in enumerate(axes, start=2):
                values = values.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
            values = values.movedim(1, 1 + len(layer.kernel))
        else:
            values = values.reshape(-1, layer.inputs)
        positions = values.shape[: 1 + len(layer.kernel)]
        chosen, weights = draw_rows(math.prod(positions), importance, _ROWS_PER_SAMPLE)
        rows = values[torch.unravel_index(chosen, positions)]
        return rows.reshape(len(chosen), *self._sums.shape).transpose(0, 1), weights


def layer_moments(
    module: GraphModule,
    layers: dict[Node, LinearMap],
    samples: Callable[[], Iterable[Tensors]],
    note: Note,
) -> Iterator[tuple[Node, Moments | None]]:
    """Yields each layer, with None if it is too wide or its inputs are not finite."""
    fitting = {node: each for node, each in layers.items() if 0 < _size(each) <= _VALUES_IN_MEMORY}
    yield from ((node, None) for node in layers if node not in fitting)
    for batch in _batches(fitting):
        for node, moments in _gather(module, batch, samples(), note).items():
            yield node, moments if moments.is_usable else None


def _size(layer: LinearMap) -> int:
    return layer.groups * layer.weight[0].numel() ** 2


def _batches(layers: dict[Node, LinearMap]) -> Iterator[dict[Node, LinearMap]]:
    batch, size = dict[Node, LinearMap](), 0
    for node, layer in layers.items():
        if size + _size(layer) > _VALUES_IN_MEMORY:
            yield batch
            batch, size = {}, 0
        batch[node], size = layer, size + _size(layer)
    if batch:
        yield batch


def _gather(
    module: GraphModule, layers: dict[Node, LinearMap], samples: Iterable[Tensors], note: Note
) -> dict[Node, Moments]:
    """Layers that read the same windows of one tensor, as attention's three do, share the work."""
    alike: dict[object, list[Node]] = {}
    for node, layer in layers.items():
        window = (layer.kernel, layer.stride, layer.padding, layer.dilation, layer.groups)
        alike.setdefault((_all_rows(layer), window), []).append(node)
    readers: dict[Node, dict[Moments, list[Node]]] = {}
    for nodes in alike.values():
        readers.setdefault(_all_rows(layers[nodes[0]]), {})[Moments(layers[nodes[0]])] = nodes
    calls = Counter[Node]()

    def add(source: Node, value: Tensor) -> None:
        for moments, nodes in readers[source].items():
            is_own = all(layers[node].input is source for node in nodes)
            moments.add(value, importance(nodes, calls[source]) if is_own else None)
        calls[source] += 1
        note(f"sample {calls[source]}")

    run_watched(module, samples, add, readers)
    shared = (pair for group in readers.values() for pair in group.items())
    return {node: moments for moments, nodes in shared for node in nodes}


def _all_rows(layer: LinearMap) -> Node:
    """A language model's head reads only the last token, but each token will once be the last."""
    source = layer.input
    while not layer.kernel and is_op(source, aten.slice.Tensor, aten.select.int):
        if shape(first_input(source))[-1] != layer.inputs or not dynamic_axes(first_input(source)):
            break
        source = first_input(source)
    return source
