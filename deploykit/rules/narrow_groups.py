"""DK105 A grouped convolution whose groups are too narrow

What: A grouped or channel-multiplying convolution that would cost less with fewer, wider groups.
Why: Each group is a matrix product of its own. With fewer channels than the kernel's tile (8 to
16), most of each tile is padding, and the time goes into starting and finishing tiles.
Example:
    nn.Conv2d(24, 36, 1, groups=4)
Remedy: `export` merges groups, filling the weights with zeros. The file grows by those zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from deploykit.backends.kernel_list import Kernel
from deploykit.backends.xnnpack.kernels.kernel_costs import Work
from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match, Observation

if TYPE_CHECKING:
    from torch.fx import Node


BACKENDS = ("xnnpack", "qnnpack")
KERNELS = "GEMM"
_MAX_WEIGHTS = 1 << 22  # Merging fills the weights with zeros, and the file grows by at most this.


def inspect(survey: Survey) -> Iterator[Observation]:
    for layer in survey.layers:
        if layer.work.kernel != "igemm" or (layer.window and layer.work.sizes[1:3] == (1, 1)):
            continue  # A depthwise layer is DK101's.
        _, depth, columns, taps, groups = layer.work.sizes
        cost = partial(_merged_cost, survey, layer)
        if merge := _best_merge(groups, depth * columns * taps * groups, cost):
            message, waste = _message(groups, depth, columns, merge), layer.cost - cost(merge)
            yield Observation(message, layer.origin, layer.shapes, layer.cost, waste)


def match(node: Node, context: Context) -> Match | None:
    from deploykit.graph.linear_maps import LinearMap

    layer = LinearMap.of(node)
    if layer is None or layer.groups == 1 or layer.is_depthwise or len(layer.kernel) > 2:
        return None

    def cost(merge: int) -> float:
        sizes = (layer.outputs, layer.inputs // layer.groups * merge, *layer.kernel)
        weight = layer.weight.new_empty(sizes, device="meta")
        return context.cost(replace(layer, weight=weight, groups=layer.groups // merge), node)

    if not (merge := _best_merge(layer.groups, layer.weight.numel(), cost)):
        return None
    return Match(
        _message(layer.groups, layer.weight.shape[1], layer.outputs // layer.groups, merge),
        layer.regrouped(layer.groups // merge).emit,
        waste=1 - cost(merge) / cost(1),
    )


def _best_merge(groups: int, weights: int, cost: Callable[[int], float]) -> int | None:
    """Returns how many groups to merge into one, or None if merging does not pay."""
    largest = min(groups, _MAX_WEIGHTS // max(1, weights))
    best = min(
        (merge for merge in range(1, largest + 1) if groups % merge == 0), key=cost, default=1
    )
    return best if best > 1 and cost(best) <= WORTHWHILE * cost(1) else None


def _merged_cost(survey: Survey, layer: Kernel, merge: int) -> float:
    pixels, depth, columns, taps, groups = layer.work.sizes
    work = Work("igemm", (pixels, depth * merge, columns * merge, taps, groups // merge))
    return survey.cpu.cost(work, layer.number_format)


def _message(groups: int, depth: int, columns: int, merge: int) -> str:
    return (
        f"each of {groups} groups maps only {depth} channels to {columns}; "
        f"{groups // merge} would be cheaper"
    )
