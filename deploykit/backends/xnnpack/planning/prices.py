"""What each unit of a graph costs in each number format, and what the conversions between cost."""

from collections.abc import Iterator
from functools import cache

from torch.fx import Graph, Node

from deploykit.backends.xnnpack.kernels.cost import Cpu
from deploykit.backends.xnnpack.kernels.support import (
    channels_last_nodes,
    is_mean_of_squares,
    requires_channels_last,
)
from deploykit.backends.xnnpack.kernels.units import Kind, Unit
from deploykit.backends.xnnpack.kernels.work import delegated_work, outside_work
from deploykit.backends.xnnpack.planning.qparams import UnitFormats
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.nodes import elements, is_float, op_name, rank, variable_inputs


class Prices:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self.cpu, self.channels_last = cpu, channels_last_nodes(graph)
        self.results = set(filter(is_float, variable_inputs(graph.output_node())))
        self.unit, self.conversion = cache(self._unit), cache(cpu.conversion)

    def conversions(self, plan: UnitFormats, edges: NumberFormat = NumberFormat.FP32) -> float:
        """`edges` is the format of the graph's inputs and results."""
        return sum(self.conversion(*each) for each in self._conversions(plan, edges))

    def _conversions(
        self, plan: UnitFormats, edges: NumberFormat
    ) -> Iterator[tuple[Node, NumberFormat, NumberFormat]]:
        made_in = {unit.output: precision.activations for unit, precision in plan.items()}
        wanted = [(source, plan[unit].activations) for unit in plan for source in unit.inputs]
        wanted += [(result, edges) for result in self.results]
        for tensor, result in dict.fromkeys(wanted):
            if (source := made_in.get(tensor, edges)) is not result:
                yield tensor, source, result

    def _unit(self, unit: Unit, precision: NumberFormat) -> float:
        cpu, head = self.cpu, unit.head
        if unit.kind is Kind.OUTSIDE:
            return cpu.cost(outside_work(head)) + cpu.partition_cost
        if precision is NumberFormat.INT8 and unit.kind in (Kind.TABLE, Kind.GATED_TABLE):
            return cpu.stream("table", elements(head), precision)
        if precision is NumberFormat.FP32 and all(map(is_mean_of_squares, head.users)):
            return 0.0  # Fused into the mean.
        if self._is_folded_padding(head):
            return 0.0
        fuses_clamp = unit.kind is Kind.LINEAR_MAP or precision is NumberFormat.INT8
        kernels = (head,) if fuses_clamp else unit.nodes
        cost = sum(
            cpu.cost(delegated_work(node, channels_last=node in self.channels_last), precision)
            for node in kernels
        )
        if precision is NumberFormat.FP16 and is_mean_of_squares(head):
            cost += cpu.stream("clamp", elements(unit.inputs[0]), precision)
        return cost + self.transposes(unit, precision)

    def transposes(self, unit: Unit, precision: NumberFormat) -> float:
        """The cost of giving a unit its inputs in the layout that it requires."""
        wanted = requires_channels_last(unit.head)
        return sum(
            self.cpu.stream("transpose", elements(source), precision.activations)
            for source in (() if wanted is None else unit.inputs)
            if rank(source) == 4 and (source in self.channels_last) != wanted
        )

    def _is_folded_padding(self, node: Node) -> bool:
        if op_name(node) != "constant_pad_nd" or node not in self.channels_last:
            return False
        widths, *value = node.args[1:]
        assert isinstance(widths, list | tuple)
        is_read_by_layers = all(op_name(user) == "convolution" for user in node.users)
        return is_read_by_layers and not any((*widths[4:], *value))
