"""DK116 A chain of reshapes and permutes

What: Reshapes and permutes in a row that fewer of them would equal.
Why: Inside the delegate, each one copies the tensor.
Example:
    x.transpose(0, 1).reshape(t, heads, -1).transpose(0, 1).transpose(1, 2)
Remedy: `export` replaces the chain with at most one permute.
"""

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.support import MAX_RANK
from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    REARRANGEMENTS,
    arguments,
    aten,
    first_input,
    generic_shape,
    is_float_op,
    is_op,
    only_user,
    open_shape,
)
from deploykit.graph.rearranging import combined
from deploykit.rules.rulebook.rule import Context, Match

_PERMUTE_WEIGHT = 3  # A permute costs as much as this many reshapes.


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, *REARRANGEMENTS):
        return None
    chain = [node]
    while is_op(earlier := first_input(chain[0]), *REARRANGEMENTS) and only_user(earlier):
        chain.insert(0, earlier)
    source, result = first_input(chain[0]), generic_shape(node)
    steps = [
        (generic_shape(first_input(move)), arguments(move)["dims"])
        for move in chain
        if move.target is aten.permute.default
    ]
    whole = None if 0 in result else combined(generic_shape(source), steps)
    if whole is None or len(whole.order) > MAX_RANK:
        return None
    sizes, order, permutes = whole.sizes, whole.order, whole.moves
    reshapes = (
        (sizes != generic_shape(source)) + (whole.permuted != result)
        if permutes
        else result != generic_shape(source)
    )
    before = sum(_PERMUTE_WEIGHT if move.target is aten.permute.default else 1 for move in chain)
    after = reshapes + (_PERMUTE_WEIGHT if permutes else 0)
    if after >= before or open_shape(sizes) is None or open_shape(result) is None:
        return None

    def rewrite(build: Builder) -> Node:
        moved = build.permute(build.reshape(source, sizes), order) if permutes else source
        return build.reshape(moved, result)

    return Match(
        f"{len(chain)} reshape(s) and permute(s) each copy the tensor", rewrite, nodes=chain
    )
