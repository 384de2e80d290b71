"""Estimates how much of the output's error each rounding would cause.

One backward pass from a random direction in the outputs gives, for every tensor at once, how
strongly an error there reaches them. The cost is linear in the model's depth.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from deploykit.backends.xnnpack.grids import own_grid
from deploykit.backends.xnnpack.half import FP16_RELATIVE_NOISE, SMALLEST_FP16
from deploykit.backends.xnnpack.half_sums import summation_noise
from deploykit.backends.xnnpack.modes import Mode
from deploykit.backends.xnnpack.quantize import weight_scales
from deploykit.backends.xnnpack.ranges import Ranges
from deploykit.backends.xnnpack.simulate import dynamic_step
from deploykit.backends.xnnpack.units import Kind, Unit
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import arguments, aten, constant, is_float, is_tensor, op_name
from deploykit.model.structure import Tensors

_PROBES_PER_SAMPLE = 2
# Gives a tensor that no gradient reaches some weight, so that enough caution ends in fp32.
_UNSEEN_SHARE = 1e-4

# For a tensor that is judged, and its index among the outputs: the weight of each value's error.
Weigh = Callable[[Tensor, int | None], Tensor]


@dataclass
class Noise:
    """In shares of the error that the outputs may have."""

    of_tensor: dict[tuple[Node, Mode], float] = field(default_factory=lambda: defaultdict(float))
    of_unit: dict[tuple[Unit, Mode], float] = field(default_factory=lambda: defaultdict(float))


def estimate_noise(
    module: GraphModule,
    units: Sequence[Unit],
    ranges: Ranges,
    samples: Sequence[Tensors],
    weigh: Weigh,
) -> Noise:
    noise, generator = Noise(), torch.Generator().manual_seed(0)
    outputs: Any = module.graph.output_node().args[0]
    for sample in samples:
        values = _run_keeping_values(module, sample)
        judged: list[tuple[Node, int | None]] = [
            (node, index) for index, node in enumerate(outputs) if is_float(node)
        ]
        judged += [(node, None) for node in ranges if _decides_integers(node)]
        leaves = [node for node, value in values.items() if value.requires_grad]
        sensitivity = {node: torch.zeros(()) for node in leaves}
        for _ in range(_PROBES_PER_SAMPLE):
            score = torch.zeros((), requires_grad=True)
            for node, index in judged:
                signs = torch.randint(2, values[node].shape, generator=generator) * 2 - 1
                weights = weigh(values[node].detach(), index)
                score = score + (values[node].nan_to_num(0, 0, 0) * signs * weights.sqrt()).sum()
            gradients = torch.autograd.grad(
                score, [values[it] for it in leaves], retain_graph=True, allow_unused=True
            )
            for node, gradient in zip(leaves, gradients, strict=True):
                if gradient is not None:
                    sensitivity[node] = sensitivity[node] + gradient.nan_to_num(0).square()
        _Tally(noise, values, sensitivity, ranges, 1 / (_PROBES_PER_SAMPLE * len(samples))).add(
            units
        )
    return noise


def _decides_integers(node: Node) -> bool:
    """No gradient passes an argmax or a comparison, so their inputs are judged like outputs."""
    return any(is_tensor(user) and not user.meta["val"].is_floating_point() for user in node.users)


def _run_keeping_values(module: GraphModule, sample: Tensors) -> dict[Node, Tensor]:
    values: dict[Node, Tensor] = {}

    class Keeper(Interpreter):
        def run_node(self, n: Node) -> Any:
            if n.target is aten.copy_.default:
                return None  # State stays as it is.
            result = super().run_node(n)
            if is_float(n):
                result = values[n] = (
                    result if result.requires_grad else result.detach().requires_grad_()
                )
            return result

    with torch.enable_grad():
        Keeper(module).run(*sample)
    return values


@dataclass(frozen=True)
class _Tally:
    noise: Noise
    values: dict[Node, Tensor]
    sensitivity: dict[Node, Tensor]
    ranges: Ranges
    weight: float

    def add(self, units: Sequence[Unit]) -> None:
        for node in self.ranges:
            self.noise.of_tensor[node, Mode.INT8] += self._int8(node)
            self.noise.of_tensor[node, Mode.FP16] += self._fp16(node) + self._flushed(node)
        for unit in units:
            if unit.kind is not Kind.OUTSIDE:
                for mode, share in self._within(unit).items():
                    self.noise.of_unit[unit, mode] += share

    def _within(self, unit: Unit) -> dict[Mode, float]:
        """The roundings that a unit adds to those of its inputs."""
        head, output = unit.head, unit.output
        if unit.kind is Kind.MOVE:  # Only a join changes the grid that its inputs get.
            joined = unit.inputs if op_name(head) == "cat" else []
            return {
                Mode.INT8: sum(max(0, self._int8(it, output) - self._int8(it)) for it in joined)
            }
        int8, fp16 = self._int8(output), sum(map(self._fp16, unit.nodes))
        if layer := LinearMap.of(head):
            weights = self._weights(head.all_input_nodes[1], layer)
            dynamic = weights + self._dynamic(layer)
            sums = fp16 * summation_noise(head, self.values) / FP16_RELATIVE_NOISE
            return {Mode.INT8: int8 + weights, Mode.FP16: fp16 + sums, Mode.DYNAMIC: dynamic}
        if unit.kind is Kind.GATED_TABLE:
            int8 += self._int8(unit.nodes[-2])
        if unit.kind is Kind.ARITHMETIC:
            int8 += sum(self._int8(it) for it in head.all_input_nodes if constant(it) is not None)
        if op_name(head) == "bmm":
            fp16 *= summation_noise(head, self.values) / FP16_RELATIVE_NOISE
        return {Mode.INT8: int8, Mode.FP16: fp16 + self._flushed(output)}

    def _int8(self, node: Node, grid_of: Node | None = None) -> float:
        value = self.values[node].detach()
        return self._share(node, own_grid(grid_of or node, self.ranges).round(value) - value)

    def _fp16(self, node: Node) -> float:
        value = self.values[node].detach()
        return self._share(node, value.abs() * FP16_RELATIVE_NOISE**0.5 + 2.0**-26)

    def _flushed(self, node: Node) -> float:
        """What is too small for fp16. A softmax's lost weights add up instead of cancelling."""
        value = self.values[node].detach()
        lost = value * (value.abs() < SMALLEST_FP16)
        if op_name(node) != "softmax":
            return self._share(node, lost)
        count = (lost != 0).sum(arguments(node)["dim"], keepdim=True)
        return self._share(node, lost * count.sqrt())

    def _weights(self, node: Node, layer: LinearMap) -> float:
        weight, scales = self.values[node].detach(), weight_scales(layer)
        if layer.transposed:
            return self._share(node, torch.full_like(weight, scales.mean().item() / 12**0.5))
        scales = scales.reshape(-1, *(1,) * (weight.dim() - 1))
        return self._share(node, (weight / scales).round() * scales - weight)

    def _dynamic(self, layer: LinearMap) -> float:
        value = self.values[layer.input].detach()
        step = dynamic_step(value, per_row=not layer.kernel)
        return self._share(layer.input, (value != 0) * step / 12**0.5)

    def _share(self, node: Node, error: Tensor) -> float:
        squares = error.nan_to_num(0, 0, 0).square()
        seen = (self.sensitivity[node] * squares).sum().item()
        local = squares.sum().item() / (self.values[node].detach().square().sum().item() + 1e-30)
        return float(min(1e12, self.weight * (seen + _UNSEEN_SHARE * local)))
