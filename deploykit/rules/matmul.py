"""DK115 A matrix product that is not a Linear

What: `@`, `matmul`, `mm` or `addmm`: with a constant, as in a tied embedding, or of two
activations.
Why: The quantizer knows only Linear, so the product stays in float, and often outside XNNPACK.
Example:
    hidden @ self.table.weight.t()
Remedy: `export` writes a product with a constant as Linear, and any other as one `bmm`.
"""

import math

from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    arguments,
    aten,
    constant,
    generic_shape,
    is_float_op,
    open_shape,
    rank,
)
from deploykit.rules.rulebook.rule import Context, Match, Phase

KERNELS = "GEMM"
PHASE = Phase.EARLY
_PRODUCTS = (aten.matmul.default, aten.mm.default, aten.bmm.default, aten.addmm.default)


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, *_PRODUCTS):
        return None
    given = arguments(node)
    left, right = (side for side in node.args[-2:] if isinstance(side, Node))
    if given.get("alpha", 1) != 1 or given.get("beta", 1) != 1 or min(rank(left), rank(right)) < 2:
        return None

    def with_addend(build: Builder, product: Node) -> Node:
        return build.add(product, given["self"]) if node.target is aten.addmm.default else product

    weight = constant(right)
    if weight is not None and math.prod(weight.shape[:-2]) == 1 and rank(left) >= rank(right):
        matrix = weight.reshape(weight.shape[-2:]).T
        message = "a product with a constant matrix is not quantized"
        return Match(message, lambda build: with_addend(build, build.linear(left, matrix)))
    shapes = list(map(generic_shape, (left, right, node)))
    if node.target is aten.bmm.default or not _can_batch(*shapes[:2]):
        return None
    batch = math.prod(shapes[1][:-2])
    batched = [[batch, math.prod(sizes[:-1]) // batch, sizes[-1]] for sizes in shapes]
    if not all(map(open_shape, batched + shapes[2:])):
        return None

    def as_bmm(build: Builder) -> Node:
        product = build(aten.bmm.default, *map(build.reshape, (left, right), batched))
        return with_addend(build, build.reshape(product, shapes[2]))

    return Match(
        "a product of activations is wrapped in copies, or runs outside XNNPACK", as_bmm, waste=0.1
    )


def _can_batch(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    """Where the right side broadcasts along the last batch axes, those become rows of the left."""
    batch = list(right[:-2])
    while batch and batch[-1] == 1:
        batch.pop()
    return len(left) == len(right) and 0 not in batch and list(left[: len(batch)]) == batch
