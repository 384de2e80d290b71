"""DK135 Channels that pruning has zeroed, and that are still computed

What: Channels and attention heads that are constant or that nothing reads, as structured pruning
leaves them, whether its masks are still attached or not.
Why: Pruning only sets weights to zero. Every kernel multiplies by a zero as by any other weight, so
the model is as slow and as large as before. With masks attached, the stock flow even leaves the
layers outside XNNPACK.
Example:
    prune.ln_structured(conv, "weight", amount=0.5, n=1, dim=0)
Remedy: `export` removes them, which is exact. A constant channel moves into the next layer's bias,
or into a few channels that stay where that layer reads padding. More stay where they fill a tile.
"""

from collections.abc import Iterator

from torch.fx import Node

from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import label
from deploykit.graph.pruning.constants import multiplies_by_a_mask
from deploykit.graph.pruning.removal import Removal
from deploykit.rules.rulebook.rule import Context, Match, Phase

BACKENDS = ("xnnpack", "qnnpack")
PHASE = Phase.EARLY


def match(node: Node, context: Context) -> Match | None:
    """Dead channels reach from layer to layer, so the first pruned op stands for all."""
    if not _is_pruned(node) or any(map(_is_pruned, _earlier(node))):
        return None
    removal = Removal(node.graph, context.cost)
    if not (narrow := removal.outlines):
        return None
    wide = {each: layer for each in narrow if (layer := LinearMap.of(each))}
    before, after = (sum(context.cost(it[each], each) for each in it) for it in (wide, narrow))
    had, left = (sum(layer.weight.numel() for layer in it.values()) for it in (wide, narrow))
    return Match(
        f"{1 - left / had:.0%} of the weights of {len(set(map(label, narrow)))} layer(s) belong to "
        "channels that are constant or unused",
        lambda _: removal.apply(),
        waste=max(0.0, 1 - after / before),
        nodes=list(narrow),
    )


def _is_pruned(node: Node) -> bool:
    layer = LinearMap.of(node)
    return layer.has_zeroed_channels if layer else multiplies_by_a_mask(node)


def _earlier(node: Node) -> Iterator[Node]:
    while (node := node.prev).op != "root":
        yield node
