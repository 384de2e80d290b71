"""DK106 A channel shuffle

What: `channel_shuffle`, or its reshape, transpose and reshape, next to convolutions.
Why: It moves every value three times: to channels-first, through the shuffle, and back.
Example:
    x.view(n, groups, -1, h, w).transpose(1, 2).reshape(n, -1, h, w)
Remedy: `export` reorders the weights of the layers before or after it instead.
"""

import torch
from torch.fx import Node

from deploykit.graph.channels import ChannelSet
from deploykit.graph.nodes import (
    arguments,
    aten,
    elements,
    first_input,
    generic_shape,
    is_float,
    is_op,
    only_user,
    rank,
    shape,
)
from deploykit.rules.rulebook.rule import Context, Match, Phase

BACKENDS = ("xnnpack", "qnnpack")
KERNELS = "GEMM"
PHASE = Phase.EARLY
_MESSAGE = "a channel shuffle transposes the feature map three times"


def match(node: Node, context: Context) -> Match | None:
    found = _shuffle(node) if is_float(node) and rank(node) in (3, 4) else None
    if found is None:
        return None
    steps, groups = found
    source = first_input(steps[0])
    index = torch.arange(shape(node)[1]).reshape(groups, -1).T.flatten()
    stream, count = context.cpu.stream, elements(node)
    saving = 3 * min(stream("transpose", count, form) for form in context.layer_precisions)
    options = []
    if (before := ChannelSet.around(source, edge=steps[0])) and steps[0] not in before.tensors:
        cost = _extra_cost(before, index, context)
        options.append((cost, lambda _: before.reindex(index, {})[source]))
    if (after := ChannelSet.around(node, edge=node)) and source not in after.tensors:
        cost = _extra_cost(after, index, context)
        options.append((cost, lambda _: after.reindex(index.argsort(), {node: source})[node]))
    if options and (best := min(options, key=lambda option: option[0]))[0] < saving:
        return Match(_MESSAGE, best[1], waste=1.0, nodes=steps)
    return None


def _shuffle(node: Node) -> tuple[list[Node], int] | None:
    """Returns the shuffle's nodes in order and its group count, or None if it is no shuffle."""
    if is_op(node, aten.channel_shuffle.default):
        return [node], arguments(node)["groups"]
    if not (is_op(node, aten.reshape.default) and is_op(first_input(node), aten.permute.default)):
        return None
    swap = first_input(node)
    split = first_input(swap)
    unshared = only_user(split) and only_user(swap)
    if not (is_op(split, aten.reshape.default) and unshared and rank(split) >= 3):
        return None
    sizes, parts = generic_shape(node), generic_shape(split)
    swaps_groups = list(arguments(swap)["dims"]) == [0, 2, 1, *range(3, rank(swap))]
    splits_channels = (parts[0], parts[1] * parts[2]) == sizes[:2]
    if swaps_groups and splits_channels and generic_shape(first_input(split)) == sizes:
        return [split, swap, node], parts[1]
    return None


def _extra_cost(channels: ChannelSet, index: torch.Tensor, context: Context) -> float:
    """A grouped layer has to become dense before its channels can be reordered."""
    return sum(
        context.cost(channels.reindexed(node, layer, index), node) - context.cost(layer, node)
        for node, layer in channels.layers.items()
    )
