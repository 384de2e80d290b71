"""Runs a graph in PyTorch with the roundings of a plan, to judge the plan without lowering it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from deploykit.backends.xnnpack.kernels.units import Kind, Unit
from deploykit.backends.xnnpack.lowering.half import SMALLEST_FP16
from deploykit.backends.xnnpack.lowering.quantize import rounded_layer
from deploykit.backends.xnnpack.planning.half_sums import summation_error
from deploykit.backends.xnnpack.planning.kernels import Kernel, Kernels
from deploykit.backends.xnnpack.planning.qparams import assign_qparams
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import constant_inputs, first_input, is_float, op_name
from deploykit.quantization.calibration import Ranges
from deploykit.quantization.int8 import rounded_dynamically


class Simulator(Interpreter):
    """Follows XNNPACK on ARM, whose fp16 kernels are less exact than this computer's."""

    def __init__(self, module: GraphModule, kernels: Kernels, ranges: Ranges) -> None:
        super().__init__(module)
        plan = kernels.formats
        self._tiled = {unit: simulator_of(kernel) for unit, kernel in kernels.tiled.items()}
        self._plan, self._qparams = plan, assign_qparams(plan, ranges)
        self._units = {node: unit for unit in plan for node in unit.nodes}
        self._in_int8 = {unit.output for unit in plan if plan[unit] is NumberFormat.INT8}
        self._generator = torch.Generator().manual_seed(0)
        self._weights: dict[Node, tuple[Tensor, Tensor | None]] = {}  # Rounded once for all calls.

    def run_node(self, n: Node) -> Any:
        unit = self._units.get(n)
        if unit in self._tiled:  # The form includes the unit's clamp.
            x = self.env[first_input(n)]
            return self._tiled[unit].run(x) if n is unit.head else x
        if unit is None or (precision := self._plan[unit]) is NumberFormat.FP32:
            return super().run_node(n)
        if precision is NumberFormat.FP16:
            return self._in_half(n, super().run_node(n))
        result = self._with_rounded_operands(n, unit, precision)
        is_gate = unit.kind is Kind.GATED_TABLE and n is unit.nodes[-2]
        is_stored = precision is NumberFormat.INT8 and (n is unit.output or is_gate)
        return self._qparams[n].round(result) if is_stored else result

    def _with_rounded_operands(self, node: Node, unit: Unit, precision: NumberFormat) -> Any:
        layer = LinearMap.of(node)

        def operand(source: Node) -> Any:
            value = self.env[source]
            if precision is not NumberFormat.INT8:
                is_input = layer and source is layer.input
                return rounded_dynamically(value, per_row=not layer.kernel) if is_input else value  # type: ignore[union-attr]
            is_ready = source in self._in_int8 or source in unit.nodes
            qparams = None if is_ready else self._qparams.get(source)
            return qparams.round(value) if qparams else value

        args: Any = map_arg(node.args, operand)
        if layer:
            if node not in self._weights:
                self._weights[node] = rounded_layer(node, layer, precision)
            args = (args[0], *self._weights[node], *args[3:])
        assert callable(node.target)
        return node.target(*args, **map_arg(node.kwargs, operand))

    def _is_unchanged(self, node: Node) -> bool:
        """Whether a node only moves values that are in fp16 already."""
        unit = self._units[node]
        sources = (self._units.get(source) for source in unit.inputs)
        are_halves = all(it and self._plan[it] is NumberFormat.FP16 for it in sources)
        return unit.kind is Kind.MOVE and are_halves and not constant_inputs(node)

    def _in_half(self, node: Node, result: Any) -> Any:
        if op_name(node) in ("linear", "convolution", "bmm"):
            deviation = summation_error(node, self.env, result)
            result = result + deviation * torch.randn(result.shape, generator=self._generator)
        if not is_float(node) or self._is_unchanged(node):
            return result
        return torch.nn.functional.hardshrink(result.half().float(), SMALLEST_FP16)


def simulator_of(kernel: Kernel) -> Simulator:
    """Simulates a layer in Winograd's form. No tensor in there has a fixed scale."""
    assert kernel.tiling is not None
    return Simulator(kernel.tiling.module, Kernels.inside(kernel), {})
