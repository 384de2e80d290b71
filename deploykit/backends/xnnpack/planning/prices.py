"""What each unit of a graph costs in each number format, and what the conversions between cost."""

from functools import cache

from torch.fx import Graph, Node

from deploykit.backends.xnnpack.kernels.cost import Cpu
from deploykit.backends.xnnpack.kernels.kernel_costs import product_work
from deploykit.backends.xnnpack.kernels.support import (
    channels_last_nodes,
    is_mean_of_squares,
    requires_channels_last,
    stays_channels_last,
)
from deploykit.backends.xnnpack.kernels.units import Kind, Unit
from deploykit.backends.xnnpack.kernels.work import delegated_work, outside_work
from deploykit.backends.xnnpack.planning.kernels import Kernel, Kernels
from deploykit.backends.xnnpack.planning.storage import layer_bytes
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.nodes import (
    elements,
    first_input,
    is_float,
    only_user,
    op_name,
    rank,
    variable_inputs,
)

_INDIRECTION = 1.03  # A convolution reads its rows through pointers, which costs this factor.
_BYTES_OF_A_NODE = 400  # These describe it and its tensors in the file.


class Prices:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self.cpu, self._channels_last = cpu, channels_last_nodes(graph)
        self.results = set(filter(is_float, variable_inputs(graph.output_node())))
        self.cost, self.conversion = cache(self._cost), cache(cpu.conversion)
        self.bytes = cache(self._bytes)

    def total(self, plan: Kernels, edges: NumberFormat = NumberFormat.FP32) -> float:
        """What a plan costs with its conversions. `edges` is the format of inputs and results."""
        made_in = {unit.output: kernel.activations for unit, kernel in plan.of.items()}
        wanted = [
            (it, kernel.activations) for unit, kernel in plan.of.items() for it in unit.inputs
        ]
        wanted += [(result, edges) for result in self.results]
        conversions = (
            self.conversion(tensor, source, result)
            for tensor, result in dict.fromkeys(wanted)
            if (source := made_in.get(tensor, edges)) is not result
        )
        return sum(self.cost(*each) for each in plan.of.items()) + sum(conversions)

    def _bytes(self, unit: Unit, kernel: Kernel) -> float:
        if not kernel.tiling:
            return layer_bytes(unit.head, kernel.precision)
        parts = Kernels.inside(kernel).formats
        return sum(layer_bytes(part.head, parts[part]) + _BYTES_OF_A_NODE for part in parts)

    def _cost(self, unit: Unit, kernel: Kernel) -> float:
        precision, activations, tiling = kernel
        if tiling:
            inner = Prices(tiling.module.graph, self.cpu)
            inner._channels_last.add(tiling.input)
            return inner.total(Kernels.inside(kernel), activations) + self._transposes(unit, kernel)
        if unit.kind is Kind.OUTSIDE:
            return self.cpu.cost(outside_work(unit.head)) + self.cpu.partition_cost
        if precision is NumberFormat.INT8_DYNAMIC:
            return self._dynamic(unit, activations) + self._transposes(unit, kernel)
        return self._unit(unit, precision) + self._transposes(unit, kernel)

    def _dynamic(self, unit: Unit, activations: NumberFormat) -> float:
        """The input is read twice, for its range and to be quantized.

        Only the table's entry for a plain matrix product includes that.
        """
        work = delegated_work(unit.head, channels_last=True)
        cost = self.cpu.cost(work, NumberFormat.INT8_DYNAMIC)
        if work.kernel != "igemm":
            return cost
        # The entry was fitted to larger kernels, and with one tap falls below the plain product.
        rows, depth, columns, taps, groups = work.sizes
        plain = self.cpu.cost(product_work(rows, depth, columns, groups), NumberFormat.INT8)
        cost = max(cost, _INDIRECTION * plain) if taps == 1 else cost
        return cost + 2 * self.conversion(first_input(unit.head), activations, NumberFormat.INT8)

    def _unit(self, unit: Unit, precision: NumberFormat) -> float:
        cpu, head = self.cpu, unit.head
        if precision is NumberFormat.INT8 and unit.kind in (Kind.TABLE, Kind.GATED_TABLE):
            return cpu.stream("table", elements(head), precision)
        if precision is NumberFormat.FP32 and all(map(is_mean_of_squares, head.users)):
            return 0.0  # Fused into the mean.
        if self._is_folded_padding(head):
            return 0.0
        if (
            op_name(head) == "reshape"
            and stays_channels_last(head)
            and only_user(first_input(head))
        ):
            return cpu.stream("copy", 0, precision)  # XNNPACK leaves the values where they are.
        fuses_clamp = unit.kind is Kind.LINEAR_MAP or precision is NumberFormat.INT8
        kernels = (head,) if fuses_clamp else unit.nodes
        cost = sum(
            cpu.cost(delegated_work(node, channels_last=node in self._channels_last), precision)
            for node in kernels
        )
        if precision is NumberFormat.FP16 and is_mean_of_squares(head):
            cost += cpu.stream("clamp", elements(unit.inputs[0]), precision)
        return cost

    def _transposes(self, unit: Unit, kernel: Kernel) -> float:
        """The cost of giving a unit its inputs in the layout that it requires."""
        wanted = requires_channels_last(unit.head)
        return sum(
            self.cpu.stream("transpose", elements(source), kernel.activations)
            for source in (() if wanted is None else unit.inputs)
            if rank(source) == 4 and (source in self._channels_last) != wanted
        )

    def _is_folded_padding(self, node: Node) -> bool:
        if op_name(node) != "constant_pad_nd" or node not in self._channels_last:
            return False
        widths, *value = node.args[1:]
        assert isinstance(widths, list | tuple)
        is_read_by_layers = all(op_name(user) == "convolution" for user in node.users)
        return is_read_by_layers and not any((*widths[4:], *value))
