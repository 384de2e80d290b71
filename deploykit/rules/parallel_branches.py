"""DK137 Parallel linear branches

What: A sum of convolutions, Linear layers, batch norms, average pools or identities that all read
one tensor, as RepVGG, MobileOne, FastViT and LoRA have them for training.
Why: Each branch and each sum is a further pass over the tensor, though one layer equals them all.
Example:
    self.norm3(self.conv3x3(x)) + self.norm1(self.conv1x1(x)) + self.norm(x)
Remedy: `export` adds their weights up. The sum can have outliers that int8 rounds badly, so the
search also tries the branches as they are.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import combinations

from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.linear_maps import LinearMap, per_channel
from deploykit.graph.linear_sums import Branch, Sum, branches, is_linear_step, merged, outline_of
from deploykit.graph.nodes import aten, dynamic_axes, elements, is_float_op, only_user, rank
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match, Phase

BACKENDS = ("xnnpack", "qnnpack")
KERNELS = "GEMM|DWConv|Add"
PHASE = Phase.EARLY
MAY_ROUND_WORSE = True
_MAX_GROWTH = 1.5  # This lets a 1x3 and a 3x1 kernel become a 3x3.
_ENDS = (aten.add.Tensor, aten.sub.Tensor)


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, *_ENDS) or not rank(node):
        return None
    for axis in sorted({min(1, rank(node) - 1), rank(node) - 1} - {*dynamic_axes(node)}):
        if _is_inside_a_sum(node, axis):
            continue
        total = Sum.of(node, axis)
        for parallel in _candidates(total):
            if found := _match(node, total, parallel, context):
                return found
    return None


def _is_inside_a_sum(node: Node, axis: int) -> bool:
    while (user := only_user(node)) and is_linear_step(user, axis):
        if user.target in _ENDS:
            return True
        node = user
    return False


def _candidates(total: Sum) -> Iterator[list[Branch]]:
    """Yields all the branches of each tensor, and then pairs, as one branch may suit no other."""
    by_source: dict[Node, list[Branch]] = defaultdict(list)
    for term in total.terms:
        for branch in branches(term, total.axis):
            by_source[branch.source].append(branch)
    for parallel in by_source.values():
        if len(parallel) > 2:
            yield parallel
        yield from map(list, combinations(parallel, 2))


def _match(node: Node, total: Sum, parallel: list[Branch], context: Context) -> Match | None:
    if not (outline := outline_of(parallel)):
        return None
    layers = dict(each for branch in parallel for each in branch.layers)
    if outline.weight.numel() > _MAX_GROWTH * sum(it.weight.numel() for it in layers.values()):
        return None
    adding = min(context.cpu.stream("add", elements(node), it) for it in context.layer_precisions)
    before = sum(context.cost(layer, place) for place, layer in layers.items())
    before += (len(parallel) - 1) * adding
    after = context.cost(outline, node)
    # Merging a plain shortcut saves only a sum, and its weight of one dwarfs the layer's own.
    is_residual = sum(bool(it.layers) or bool((it.term.factor != 1).any()) for it in parallel) == 1
    if after >= before * (WORTHWHILE if is_residual else 1):
        return None
    return Match(
        f"{len(parallel)} branches that one layer equals are computed apart",
        partial(_emit, total, parallel, outline),
        waste=1 - after / before,
        nodes=[*layers, *total.steps],
    )


def _emit(total: Sum, parallel: list[Branch], outline: LinearMap, build: Builder) -> Node:
    layer = merged(outline, parallel).then_affine(total.shift.new_ones(()), total.shift)
    widest = max((it for branch in parallel for it in branch.layers), key=lambda it: it[1].taps)
    result = layer.emit(build.named_after(widest[0]))
    for term in total.terms:
        if all(term is not branch.term for branch in parallel):
            factor = per_channel(term.factor, rank(result), total.axis)
            result = build.add(
                result, term.node if (factor == 1).all() else build.mul(term.node, factor)
            )
    return result
