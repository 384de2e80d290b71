"""DK114 Scaled dot-product attention

What: `scaled_dot_product_attention`, also inside `nn.MultiheadAttention`, with or without a mask.
Why: It is decomposed into two scalings, expansions, and a softmax that guards against fully masked
rows with five ops that XNNPACK lacks. One layer becomes several partitions.
Example:
    F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
Remedy: `export` writes it as two batched products and a plain softmax. The guard is computed once,
from the mask alone.
"""

import math

import torch
from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    arguments,
    aten,
    dynamic_axes,
    generic_shape,
    is_float,
    is_float_op,
    is_static,
    rank,
    shape,
)
from deploykit.rules.rulebook.rule import Context, Match, Phase

KERNELS = "Batch Matrix|Softmax"
PHASE = Phase.EARLY
_LOWEST = torch.finfo(torch.float32).min


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, aten.scaled_dot_product_attention.default):
        return None
    given = arguments(node)
    operands = [given[name] for name in ("query", "key", "value")]
    same_heads = len({generic_shape(operand)[:-2] for operand in operands}) == 1
    only_length_varies = all(
        dynamic_axes(operand) in ([], [rank(operand) - 2]) for operand in operands
    )
    if given["dropout_p"] or rank(node) < 3 or 0 in shape(node) or not only_length_varies:
        return None
    if not (same_heads or _shares_keys(node)):
        return None
    message = "attention is decomposed into ops that XNNPACK partly lacks"
    return Match(message, lambda build: _emit(build, node), waste=0.5)


def _shares_keys(node: Node) -> bool:
    """Whether several heads read each key without a mask, so that they are only further queries."""
    given = arguments(node)
    query, key, value = (generic_shape(given[name])[:-2] for name in ("query", "key", "value"))
    is_grouped = len(query) == len(key) > 0 and query[:-1] == key[:-1] and query[-1] % key[-1] == 0
    return is_grouped and key == value and given["attn_mask"] is None and not given["is_causal"]


def _emit(build: Builder, node: Node) -> Node:
    given, result = arguments(node), generic_shape(node)
    heads = math.prod(generic_shape(given["key"])[:-2])

    def by_head(x: Node) -> Node:
        sizes = generic_shape(x)
        return build.reshape(x, [heads, math.prod(sizes[:-1]) // heads, sizes[-1]])

    query, key, value = (by_head(given[name]) for name in ("query", "key", "value"))
    scale = shape(query)[-1] ** -0.5 if given["scale"] is None else given["scale"]
    scores = build(aten.bmm.default, build.mul(query, scale), build.permute(key, (0, 2, 1)))

    def attend(logits: Node) -> Node:
        weights = build(aten._softmax.default, logits, -1, False)
        return build.reshape(build(aten.bmm.default, weights, value), result)

    mask = given["attn_mask"]
    if given["is_causal"]:
        mask = _causal(build, scores)
    if mask is None:
        return attend(scores)
    bias, open_rows = _additive(build, mask)
    if math.prod(result[:-3]) == 1:
        masked = build.add(scores, _with_rank(build, bias, 3))
    elif not is_static(scores):  # The delegate cannot reshape scores with two dynamic axes.
        bias = _with_rank(build, bias, len(result))
        last = build.sizes(bias)[-2:]
        for_each_head = build(aten.expand.default, bias, [*result[:-2], *last])
        masked = build.add(scores, build.view(for_each_head, [heads, *last]))
    else:
        apart = build.reshape(scores, [*result[:-1], shape(scores)[-1]])
        biased = build.add(apart, _with_rank(build, bias, len(result)))
        masked = build.reshape(biased, shape(scores))
    return build.mul(attend(masked), _with_rank(build, open_rows, len(result)))


def _causal(build: Builder, scores: Node) -> Node:
    if is_static(scores):
        return build.constant(torch.ones(shape(scores)[1:], dtype=torch.bool).tril())
    rows, columns = (build(aten.arange.start_step, 0, size) for size in build.sizes(scores)[1:])
    return build(aten.ge.Tensor, build.view(rows, [-1, 1]), columns)


def _additive(build: Builder, mask: Node) -> tuple[Node, Node]:
    """Returns a finite bias for the scores, and a factor that zeroes each fully masked row."""
    if is_float(mask):
        allowed = build(aten.ne.Scalar, mask, -math.inf)
        bias = build(aten.clamp.default, mask, _LOWEST)
    else:
        allowed = mask
        ones = build(aten._to_copy.default, mask, dtype=torch.float32)
        bias = build.mul(build.sub(ones, 1.0), -_LOWEST)
    rows = build(aten.any.dim, allowed, -1, True)
    return bias, build(aten._to_copy.default, rows, dtype=torch.float32)


def _with_rank(build: Builder, x: Node, wanted: int) -> Node:
    while rank(x) != wanted:
        x = build(aten.unsqueeze.default if rank(x) < wanted else aten.squeeze.dim, x, 0)
    return x
