"""DK138 Work in float64 or on bytes whose result becomes float32

What: Arithmetic in float64, often only because NumPy made a constant, or a permute or flip of an
integer image, before `.float()`.
Why: XNNPACK takes neither type. A portable kernel that broadcasts or permutes is ten to twenty
times slower, and no other rule applies to it.
Example:
    ((frame / 255 - self.mean64) / self.std64).permute(0, 3, 1, 2).float()
Remedy: `export` converts first, and works in float32. It keeps float64 for running sums, rounding,
exponentials, periodic functions, large offsets and differences of products, and wherever float32
changes the outputs on your samples.
"""

import torch
from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    SMALL_INTEGERS,
    STATE,
    arguments,
    aten,
    constant,
    elements,
    first_input,
    is_float_op,
    is_tensor,
    op_name,
    tensor_inputs,
    variable_inputs,
)
from deploykit.rules.rulebook.rule import Context, Match, Phase

PHASE = Phase.EARLY
APPROXIMATE = True
_MOVES = ("reshape", "permute", "flip", "index", "index_select", "slice", "select", "cat", "expand")
_PRODUCTS = ("mul", "pow", "matmul", "mm", "bmm")
# A small error in the input of one of these stays small in its result. `exp` is not among them, as
# float64 may be there to keep it from overflowing.
_STEADY = (
    *_MOVES, *_PRODUCTS, "to", "add", "sub", "div", "neg", "abs", "relu", "clamp", "hardtanh",
    "maximum", "minimum", "sqrt", "rsqrt", "reciprocal", "log", "mean", "sum", "var", "amax",
    "amin", "linear", "convolution", "repeat", "constant_pad_nd", "avg_pool2d",
    "upsample_bilinear2d", "upsample_bicubic2d",
)  # fmt: skip
# Beside a larger constant, float32 keeps under three decimals of a value near one.
_LARGEST = 1e4
_SMALLEST = 1e-30  # This leaves room above the smallest normal float32.
_MOST_GROWTH = 2  # Converting before a crop converts more values. Up to this factor it still pays.


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, aten._to_copy.default):
        return None
    kind = _dtype(first_input(node))
    region = _region(node, kind) if kind in (torch.float64, *SMALL_INTEGERS) else []
    if not region or (kind != torch.float64 and not _pays_on_integers(region, node)):
        return None

    def rewrite(build: Builder) -> Node:
        made: dict[Node, Node] = {}
        for inner in region:
            for source in tensor_inputs(inner):
                if source not in made and not _is_index(source, inner):
                    made[source] = _in_float32(Builder(inner), source)
            is_cast = op_name(inner) == "to"
            made[inner] = made[first_input(inner)] if is_cast else Builder(inner).again(inner, made)
        return made[first_input(node)]

    name = str(kind).removeprefix("torch.")
    return Match(f"{len(region)} op(s) run in {name}", rewrite, waste=0.9, nodes=[*region, node])


def _region(cast: Node, kind: torch.dtype) -> list[Node]:
    """Returns the ops of this type that lead to the cast, or nothing if one needs that type."""
    region, pending = set[Node](), [first_input(cast)]
    allowed = _STEADY if kind == torch.float64 else _MOVES
    while pending:
        node = pending.pop()
        if node in region or _dtype(node) != kind:
            continue
        if op_name(node) in allowed and _suits_float32(node):
            region.add(node)
            pending += variable_inputs(node)
        elif kind == torch.float64 and (node.op != "placeholder" or node.meta.get(STATE)):
            return []
    return [] if _may_cancel(sorted(region)) else sorted(region)


def _may_cancel(region: list[Node]) -> bool:
    """Whether it takes differences of values with more digits than float32 has.

    Those are wide inputs such as timestamps, and products, as in E[x * x] - E[x] ** 2.
    """
    sources = {source for node in region for source in variable_inputs(node)} - {*region}
    wide = {it for it in sources if _dtype(it) in (torch.float64, torch.int64, torch.int32)}
    for node in region:
        name, varies = op_name(node), all(constant(it) is None for it in node.args[:2])
        reads_wide = not wide.isdisjoint(node.all_input_nodes)
        if reads_wide and (name == "var" or (name == "sub" and varies)):
            return True
        if reads_wide or name == "pow" or (name in _PRODUCTS and varies):
            wide.add(node)
    return False


def _suits_float32(node: Node) -> bool:
    given = arguments(node)
    if given.get("rounding_mode") or (given.get("dtype") and op_name(node) != "to"):
        return False
    constants = (constant(it) for it in node.args if not _is_index(it, node))
    sizes = [each.abs().double() for each in constants if each is not None]
    largest = _LARGEST if op_name(node) in ("add", "sub") else 1 / _SMALLEST
    return all(((each == 0) | (each >= _SMALLEST) & (each <= largest)).all() for each in sizes)


def _pays_on_integers(region: list[Node], cast: Node) -> bool:
    is_slow = any(op_name(node) in ("permute", "flip", "index", "index_select") for node in region)
    sources = (source for node in region for source in variable_inputs(node))
    return is_slow and max(map(elements, sources), default=0) <= _MOST_GROWTH * elements(cast)


def _in_float32(build: Builder, x: Node) -> Node:
    if (value := constant(x)) is not None:
        return build.constant(value.float())
    return x if _dtype(x) == torch.float32 else build(aten._to_copy.default, x, dtype=torch.float32)


def _is_index(operand: object, user: Node) -> bool:
    is_lookup = op_name(user) in ("index", "index_select")
    return is_lookup and is_tensor(operand) and operand is not user.args[0]


def _dtype(node: Node) -> torch.dtype:
    kind: torch.dtype = node.meta["val"].dtype
    return kind
