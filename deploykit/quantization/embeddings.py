"""Stores large embedding tables in few bits. In a text model they are most of the file."""

from dataclasses import dataclass, field

from torch import Tensor, float16, float32, int8, uint8
from torch.fx import GraphModule, Node

from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.graph.builder import Builder, copy_module, replace, tidied
from deploykit.graph.memo import weight_digest
from deploykit.graph.nodes import (
    arguments,
    aten,
    constant,
    dynamic_axes,
    generic_shape,
    is_float_op,
    label,
)
from deploykit.quantization.rounding.int4 import GROUP_SIZE, LOWEST, group_scales, nearest_levels

_SMALLEST_BYTES = 1_000_000  # A smaller table is not worth its conversions.


@dataclass(frozen=True)
class Embeddings:
    module: GraphModule
    precisions: dict[str, str] = field(default_factory=dict)  # By the name of each table.
    bits: dict[str, int] = field(default_factory=dict)  # By the digest of its fp32 values.


def table_formats(module: GraphModule, formats: AllowedFormats) -> list[NumberFormat]:
    """The formats to try for the tables, smallest first. Four bits save no time, only space."""
    wants_int4 = formats.named is NumberFormat.INT4 or formats.byte_price > 0
    candidates = [NumberFormat.INT4] if wants_int4 and NumberFormat.INT4 in formats else []
    candidates += [NumberFormat.INT8] if formats.quantizes_weights else []
    digests = (weight_digest(arguments(node)["weight"]) for node in _lookups(module))
    stored = max((formats.stored_bits(digest) or 0 for digest in digests), default=32)
    return [each for each in (*candidates, NumberFormat.FP16) if each.weight_bits >= stored]


def _lookups(module: GraphModule) -> dict[Node, Tensor]:
    nodes = (node for node in module.graph.nodes if is_float_op(node, aten.embedding.default))
    tables = {node: constant(arguments(node)["weight"]) for node in nodes}
    return {
        node: table.detach()
        for node, table in tables.items()
        if table is not None and table.nbytes >= _SMALLEST_BYTES
    }


def with_tables_in(module: GraphModule, precision: NumberFormat | None) -> Embeddings:
    """Returns a copy that converts only the rows it looks up to fp32. None changes nothing."""
    if precision is None:
        tables = (arguments(node)["weight"] for node in _lookups(module))
        return Embeddings(module, bits=dict.fromkeys(map(weight_digest, tables), 32))
    module, precisions, bits = copy_module(module), dict[str, str](), {}
    for node, table in _lookups(module).items():
        has_groups = table.shape[1] % GROUP_SIZE == 0 and len(dynamic_axes(node)) <= 1
        own = NumberFormat.INT8 if precision is NumberFormat.INT4 and not has_groups else precision
        precisions[label(node)] = own
        bits[weight_digest(arguments(node)["weight"])] = precision.weight_bits
        replace(node, _lookup(node, table, own))
    return Embeddings(tidied(module), precisions, bits)


def _lookup(node: Node, table: Tensor, precision: NumberFormat) -> Node:
    if precision is NumberFormat.INT4:
        return _lookup_in_4_bits(node, table)
    build = Builder(node).in_float
    if precision is NumberFormat.FP16:
        return _rows_of(table.half(), node, build)
    scales = (table.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    integers = (table / scales).round().to(int8)
    return build.mul(_rows_of(integers, node, build), _rows_of(scales, node, build))


def _lookup_in_4_bits(node: Node, table: Tensor) -> Node:
    """Each byte holds a value from either half of a row. Plain ops unpack it, on any runtime."""
    build, mean = Builder(node).in_fp32, table.mean(0)
    scales = group_scales(table := table - mean, float16, signed=True)
    levels = nearest_levels(table.reshape(*scales.shape, -1), scales[..., None])
    first, second = levels.sub_(LOWEST).to(uint8).view(table.shape).chunk(2, 1)
    packed = build.reshape(_rows_of(first * 16 + second, node, build), [-1, first.shape[1]])
    high = build(aten.floor.default, build.mul(packed, 1 / 16))
    rows = build.add(build.cat([high, build.sub(packed, build.mul(high, 16.0))], 1), LOWEST)
    groups = build.reshape(rows, [-1, scales.shape[1], GROUP_SIZE])
    steps = build.reshape(_rows_of(scales.half(), node, build), [-1, scales.shape[1], 1])
    return build.add(build.reshape(build.mul(groups, steps), generic_shape(node)), mean)


def _rows_of(stored: Tensor, lookup: Node, build: Builder) -> Node:
    rows = build(aten.embedding.default, stored, arguments(lookup)["indices"])
    return rows if stored.dtype is float32 else build(aten._to_copy.default, rows, dtype=float32)
