"""Finds how much each position of a Linear's result matters to the outputs.

Tokens differ by orders of magnitude: padding does not count at all, and a class token for a lot.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.frontend.structure import Tensors
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import elements, is_float
from deploykit.graph.running import run_with_gradients
from deploykit.support.progress import Note, log, unshown

IMPORTANCE = "deploykit_importance"  # This key of a layer's meta holds a vector for each sample.
_TEMPERING, _LEAST = 0.75, 0.05  # What matters little in these samples may matter more in others.


def note_importance(module: GraphModule, samples: Iterable[Tensors], note: Note = unshown) -> None:
    """Gives each row of each Linear a weight. The weights of a layer have a mean near one."""
    layers = [node for node in module.graph.nodes if _has_tokens(node)]
    outputs = list(filter(is_float, module.graph.output_node().all_input_nodes))
    found: dict[Node, list[Tensor]] = {node: [] for node in layers}
    generator = torch.Generator().manual_seed(0)
    for number, sample in enumerate(samples if layers else (), start=1):
        note(f"sample {number}")
        values, score = run_with_gradients(module, sample), torch.zeros((), requires_grad=True)
        for output in outputs:
            value = values[output].nan_to_num(0, 0, 0)
            signs = torch.randint(2, value.shape, generator=generator) * 2 - 1
            score = score + (value * signs).sum() / (value.detach().norm() + 1e-30)
        results = [values[node] for node in layers]
        try:
            gradients = torch.autograd.grad(score, results, materialize_grads=True)
        except RuntimeError:
            log.debug("An op has no gradient, so all tokens count alike", exc_info=True)
            return
        for node, gradient in zip(layers, gradients, strict=True):
            energies = gradient.square().sum(-1).flatten().nan_to_num(0, 0, 0)
            found[node].append(energies**_TEMPERING)
    for node, weights in found.items():
        mean = torch.cat(weights).mean() + 1e-30
        node.meta[IMPORTANCE] = [each / mean + _LEAST for each in weights]


def importance(layers: Iterable[Node], sample: int) -> Tensor | None:
    """The weight of each row of a tensor that these layers read, if that is known."""
    known = [it for layer in layers for it in layer.meta.get(IMPORTANCE, ())[sample : sample + 1]]
    return torch.stack(known).mean(0) if known else None


def draw_rows(count: int, weights: Tensor | None, most: int) -> tuple[Tensor, Tensor]:
    """Returns the indices of some rows, and the weights with which they stand for all."""
    weights = torch.ones(count) if weights is None else weights
    if count <= most:
        return torch.arange(count), weights
    # One row is drawn from each of `most` parts of equal weight.
    totals = weights.double().cumsum(0)
    offsets = torch.rand(most, generator=torch.Generator().manual_seed(0))
    marks = (torch.arange(most) + offsets) * totals[-1] / most
    rows, draws = torch.searchsorted(totals, marks).clamp(max=count - 1).unique(return_counts=True)
    return rows, draws * weights.sum() / most


def _has_tokens(node: Node) -> bool:
    layer = LinearMap.of(node)
    return bool(layer and not layer.kernel and elements(node) > layer.outputs)
