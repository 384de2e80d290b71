"""Assigns a scale and zero point to each int8 tensor of a plan."""

from collections.abc import Mapping

from networkx.utils import UnionFind
from torch.fx import Node

from deploykit.backends.xnnpack.kernels.units import Kind, Unit
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.nodes import constant, is_float, op_name
from deploykit.quantization.calibration import QParams, Ranges

UnitFormats = Mapping[Unit, NumberFormat]


def own_qparams(node: Node, ranges: Ranges) -> QParams:
    value = constant(node)
    if value is None:
        return ranges[node].qparams
    return QParams.covering(value.min().item(), value.max().item())


def assign_qparams(plan: UnitFormats, ranges: Ranges) -> dict[Node, QParams]:
    """Tensors that an int8 move connects share parameters that cover all of their ranges."""
    shared, derived = UnionFind(), set()
    for unit, precision in plan.items():
        if precision is not NumberFormat.INT8:
            continue
        operands = list(filter(is_float, unit.head.all_input_nodes))
        if unit.kind is Kind.MOVE:
            shared.union(unit.output, *operands)
            if op_name(unit.head) != "constant_pad_nd":
                derived.add(unit.output)
        sources = operands if unit.kind is Kind.ARITHMETIC else unit.inputs
        for node in (*sources, *unit.nodes[-2:]):
            shared.union(node)
    qparams: dict[Node, QParams] = {}
    for members in shared.to_sets():
        parts = [own_qparams(node, ranges) for node in members - derived]
        joint = QParams.covering(min(part.low for part in parts), max(part.high for part in parts))
        qparams |= dict.fromkeys(members, parts[0] if len(parts) == 1 else joint)
    return qparams
