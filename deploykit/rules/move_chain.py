"""DK116 A chain of reshapes and permutes

What: Reshapes and permutes in a row that fewer of them would equal.
Why: Inside the delegate, each one copies the tensor.
Example:
    x.transpose(0, 1).reshape(t, heads, -1).transpose(0, 1).transpose(1, 2)
Remedy: `export` replaces the chain with at most one permute.
"""

import math
from itertools import pairwise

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
from deploykit.rules.rulebook.rule import Context, Match

_PERMUTE_WEIGHT = 3  # A permute costs as much as this many reshapes.

Factor = tuple[int, int]  # A run of the source's memory: its size and its stride.


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, *REARRANGEMENTS):
        return None
    chain = [node]
    while is_op(earlier := first_input(chain[0]), *REARRANGEMENTS) and only_user(earlier):
        chain.insert(0, earlier)
    source, result = first_input(chain[0]), generic_shape(node)
    factors = _trace(chain)
    if factors is None or len(factors) > MAX_RANK or 0 in result:
        return None
    stored = sorted(factors, key=lambda factor: -factor[1])
    sizes, order = [size for size, _ in stored], [stored.index(factor) for factor in factors]
    permutes = len(factors) > 1
    reshapes = (
        (tuple(sizes) != generic_shape(source)) + (tuple(size for size, _ in factors) != result)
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


def _trace(chain: list[Node]) -> list[Factor] | None:
    """Describes the result as runs of the source's memory. Returns None if a reshape cuts one."""
    factors = [(math.prod(generic_shape(chain[0])), 1)]
    for node in chain:
        if node.target is aten.permute.default:
            axes = _by_axis(factors, generic_shape(first_input(node)))
            if axes is None:
                return None
            factors = _merged([factor for axis in arguments(node)["dims"] for factor in axes[axis]])
    return factors


def _by_axis(factors: list[Factor], sizes: tuple[int, ...]) -> list[list[Factor]] | None:
    pending, axes = factors[::-1], list[list[Factor]]()
    for wanted in sizes:
        axes.append([])
        while wanted > 1:
            size, stride = pending.pop()
            taken = min(size, wanted)
            if max(size, wanted) % taken:
                return None
            axes[-1].append((taken, stride * size // taken))
            pending += [(size // taken, stride)] if size > taken else []
            wanted //= taken
    return axes


def _merged(factors: list[Factor]) -> list[Factor]:
    merged = factors[:1]
    for (_, outer_stride), (size, stride) in pairwise(factors):
        if outer_stride == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        else:
            merged.append((size, stride))
    return merged
