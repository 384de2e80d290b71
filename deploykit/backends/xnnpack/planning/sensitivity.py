"""Estimates how much of the output's error each rounding would cause.

One backward pass from a random direction in the outputs gives, for every tensor at once, how
strongly an error there reaches them. The cost is linear in the model's depth.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from deploykit.backends.xnnpack.kernels.units import Kind, Unit
from deploykit.backends.xnnpack.lowering.half import FP16_RELATIVE_NOISE, SMALLEST_FP16
from deploykit.backends.xnnpack.lowering.quantize import rounded_layer
from deploykit.backends.xnnpack.planning.half_sums import summation_error
from deploykit.backends.xnnpack.planning.kernels import Kernel
from deploykit.backends.xnnpack.planning.qparams import own_qparams
from deploykit.backends.xnnpack.planning.simulator import simulator_of
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.frontend.structure import Tensors
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    FLOAT_ONLY,
    arguments,
    constant_inputs,
    is_float,
    is_tensor,
    op_name,
)
from deploykit.graph.running import run_with_gradients
from deploykit.quantization.calibration import Ranges
from deploykit.quantization.int8 import dynamic_step, rounded_dynamically
from deploykit.quantization.rounding.int4 import IN_INT4
from deploykit.verification.directions import Direction

_PROBES_PER_SAMPLE = 2
# Gives a tensor that no gradient reaches some weight, so that enough caution ends in fp32.
_UNSEEN_SHARE = 1e-4
_NEVER_INT8 = (Kind.FLOAT, Kind.OUTSIDE)


class Noise:
    """The error that each rounding causes, as a share of the error that the outputs may have."""

    def __init__(self) -> None:
        self.of_tensor: dict[tuple[Node, NumberFormat], float] = defaultdict(float)
        self.of_unit: dict[tuple[Unit, NumberFormat], float] = defaultdict(float)
        self.of_tiled: dict[Kernel, float] = defaultdict(float)

    def of(self, unit: Unit, kernel: Kernel) -> float:
        return self.of_tiled[kernel] if kernel.tiling else self.of_unit[unit, kernel.precision]


def estimate_noise(
    module: GraphModule,
    units: Sequence[Unit],
    offers: Mapping[Unit, Sequence[Kernel]],
    ranges: Ranges,
    samples: Sequence[Tensors],
    direction: Direction,
    formats: AllowedFormats,
    *,
    coherent: bool,
) -> Noise:
    """With `coherent`, int8 errors are not taken for independent, which takes more time."""
    noise, generator = Noise(), torch.Generator().manual_seed(0)
    outputs: Any = module.graph.output_node().args[0]
    layers = {unit.head: layer for unit in units if (layer := LinearMap.of(unit.head))}
    only_linears = formats.keeps_activations and not any(layer.kernel for layer in layers.values())
    weights_and_tables = {unit.head.args[1] for unit in units if unit.head in layers} | {
        unit.head.args[0] for unit in units if op_name(unit.head) == "embedding"
    }.intersection(module.graph.find_nodes(op="get_attr"))
    rounded_layers = cache(lambda head, precision: rounded_layer(head, layers[head], precision))

    def add(sample: Tensors) -> None:
        """A sample's values and gradients can take gigabytes, and are freed before the next."""
        values = run_with_gradients(module, sample)
        judged: list[tuple[Node, int | None]] = [
            (node, index) for index, node in enumerate(outputs) if is_float(node)
        ]
        judged += [(node, None) for node in ranges if _decides_integers(node)]
        leaves = [node for node, value in values.items() if value.requires_grad]
        # The errors of weights are judged at their layer's result, which takes far less memory.
        leaves = [node for node in leaves if node not in weights_and_tables]
        if only_linears:  # A language model's other gradients would take gigabytes.
            leaves = list(layers)
        sensitivity = {node: torch.zeros(()) for node in leaves}
        kept: dict[Node, list[Tensor]] = {node: [] for node in leaves}
        directions = [_directions(values[node].shape, generator) for node, _ in judged]
        for probe in range(_PROBES_PER_SAMPLE):
            score = torch.zeros((), requires_grad=True)
            for (node, index), signs in zip(judged, directions, strict=True):
                weights = direction(values[node].detach(), index, signs[probe])
                score = score + (values[node].nan_to_num(0, 0, 0) * weights).sum()
            gradients = torch.autograd.grad(
                score, [values[node] for node in leaves], retain_graph=True, allow_unused=True
            )
            for node, gradient in zip(leaves, gradients, strict=True):
                if gradient is not None:
                    sensitivity[node] = sensitivity[node] + gradient.nan_to_num(0).square()
                    kept[node] += [gradient] if coherent else []
        weight = 1 / (_PROBES_PER_SAMPLE * len(samples))
        detached = {node: value.detach() for node, value in values.items()}
        kind = _CoherentTally if coherent else _Tally
        tally = kind(noise, detached, sensitivity, kept, ranges, weight, rounded_layers)
        with torch.no_grad():
            tally.add_linears(units) if only_linears else tally.add(units)
            tally.add_tiled(offers)

    for sample in samples:
        add(sample)
    return noise


def _directions(shape: torch.Size, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Returns random signs, and the same signs with every other one turned.

    Two logits often move in opposite ways, which two independent draws could both miss.
    """
    signs = torch.randint(2, shape, generator=generator) * 2 - 1
    return signs, signs * (1 - torch.arange(shape.numel()).view(shape) % 2 * 2)


def _decides_integers(node: Node) -> bool:
    """No gradient passes an argmax or a comparison, so their inputs are judged like outputs."""
    return any(is_tensor(user) and not user.meta["val"].is_floating_point() for user in node.users)


def _remembered(method: Callable[..., float]) -> Callable[..., float]:
    """A tensor is asked about as a result and as an input, and each pass over it is slow."""

    def remembering(tally: "_Tally", *nodes: Node) -> float:
        if (key := (method, *nodes)) not in tally.known:
            tally.known[key] = method(tally, *nodes)
        return tally.known[key]

    return remembering


@dataclass(frozen=True)
class _Tally:
    noise: Noise
    values: dict[Node, Tensor]
    sensitivity: dict[Node, Tensor]  # The sum of the squared gradients.
    gradients: dict[Node, list[Tensor]]
    ranges: Ranges
    weight: float
    rounded: Callable[[Node, NumberFormat], tuple[Tensor, Tensor | None]]
    known: dict[object, float] = field(default_factory=dict)

    def add(self, units: Sequence[Unit]) -> None:
        may_be_int8 = {
            node for unit in units if unit.kind not in _NEVER_INT8 for node in unit.inputs
        }
        for node in self.ranges:
            if node in may_be_int8:
                self.noise.of_tensor[node, NumberFormat.INT8] += self._int8(node)
            self.noise.of_tensor[node, NumberFormat.FP16] += self._fp16(node) + self._flushed(node)
        for unit in units:
            if unit.kind is not Kind.OUTSIDE:
                for precision, share in self._within(unit).items():
                    self.noise.of_unit[unit, precision] += share

    def add_tiled(self, offers: Mapping[Unit, Sequence[Kernel]]) -> None:
        for unit, kernels in offers.items():
            x, exact = self.values[unit.inputs[0]], self.values[unit.output]
            for kernel in (it for it in kernels if it.precision is not NumberFormat.FP32):
                error = simulator_of(kernel).run(x) - exact
                self.noise.of_tiled[kernel] += self._share_of_actual(unit.output, error)

    def add_linears(self, units: Sequence[Unit]) -> None:
        for unit in units:
            if (layer := LinearMap.of(unit.head)) and not unit.head.meta.get(FLOAT_ONLY):
                for precision in (NumberFormat.INT8_DYNAMIC, NumberFormat.INT4):
                    self.noise.of_unit[unit, precision] += self._linear(unit.head, layer, precision)

    def _linear(self, head: Node, layer: LinearMap, precision: NumberFormat) -> float:
        """Runs a Linear as its dynamic kernel would, since its weights' errors cancel by design."""
        if precision is NumberFormat.INT4 and IN_INT4 not in head.meta:
            return 0.0  # No plan can choose it.
        rounded = rounded_dynamically(self.values[layer.input], per_row=True)
        result = torch.nn.functional.linear(rounded, *rounded_layer(head, layer, precision))
        return self._share_of_actual(head, result - self.values[head])

    def _within(self, unit: Unit) -> dict[NumberFormat, float]:
        """Returns the noise that a unit adds in each format, beyond the rounding of its inputs."""
        head, output = unit.head, unit.output
        if unit.kind is Kind.MOVE:  # Only a concatenation changes the scale of its inputs.
            joined = unit.inputs if op_name(head) == "cat" else []
            added = (self._int8(source, output) - self._int8(source) for source in joined)
            return {NumberFormat.INT8: sum(max(0, share) for share in added)}
        int8 = 0.0 if unit.kind in _NEVER_INT8 else self._int8(output)
        fp16 = sum(map(self._fp16, unit.nodes))
        if layer := LinearMap.of(head):
            weights = self._weights(head, layer)
            return {
                NumberFormat.INT8: int8 + weights,
                NumberFormat.FP16: fp16 + self._sums(head),
                NumberFormat.INT8_DYNAMIC: weights + self._dynamic(head, layer),
                NumberFormat.INT4: self._linear(head, layer, NumberFormat.INT4),
            }
        if unit.kind is Kind.GATED_TABLE:
            int8 += self._int8(unit.nodes[-2])
        if unit.kind is Kind.ARITHMETIC:
            int8 += sum(map(self._int8, constant_inputs(head)))
        if op_name(head) == "bmm":
            fp16 += self._sums(head)
        return {NumberFormat.INT8: int8, NumberFormat.FP16: fp16 + self._flushed(output)}

    @_remembered
    def _int8(self, node: Node, qparams_of: Node | None = None) -> float:
        value = self.values[node]
        rounded = own_qparams(qparams_of or node, self.ranges).round(value)
        return self._share_of_actual(node, rounded - value)

    @_remembered
    def _fp16(self, node: Node) -> float:
        value = self.values[node]
        return self._share(node, value.abs() * FP16_RELATIVE_NOISE**0.5 + 2.0**-26)

    def _sums(self, node: Node) -> float:
        return self._share(node, summation_error(node, self.values, self.values[node]))

    @_remembered
    def _flushed(self, node: Node) -> float:
        """Estimates the error from values that fp16 flushes to zero.

        The weights that a softmax loses add up instead of cancelling.
        """
        value = self.values[node]
        lost = value * (value.abs() < SMALLEST_FP16)
        if op_name(node) != "softmax":
            return self._share(node, lost)
        count = (lost != 0).sum(arguments(node)["dim"], keepdim=True)
        return self._share(node, lost * count.sqrt())

    def _weights(self, head: Node, layer: LinearMap) -> float:
        weights = self.rounded(head, NumberFormat.INT8)
        assert callable(head.target)
        result = head.target(self.values[layer.input], *weights, *head.args[3:])
        return self._share_of_actual(head, result - self.values[head])

    def _dynamic(self, head: Node, layer: LinearMap) -> float:
        value = self.values[layer.input]
        step = dynamic_step(value, per_row=not layer.kernel)
        return self._share(layer.input, (value != 0) * step / 12**0.5)

    def _share_of_actual(self, node: Node, error: Tensor) -> float:
        """Takes the very errors that a rounding makes, and not only their usual size."""
        return self._share(node, error)

    def _share(self, node: Node, error: Tensor) -> float:
        squares = error.nan_to_num(0, 0, 0).square()
        return self._weighed(node, (self.sensitivity[node] * squares).sum().item(), squares)

    @_remembered
    def _energy(self, node: Node) -> float:
        return self.values[node].square().sum().item()

    def _weighed(self, node: Node, seen: float, squares: Tensor) -> float:
        local = squares.sum().item() / (self._energy(node) + 1e-30)
        return float(min(1e12, self.weight * (seen + _UNSEEN_SHARE * local)))


class _CoherentTally(_Tally):
    """Adds up each channel's errors with their signs.

    Over a flat part of an image, or a silence, a channel is rounded the same way everywhere. And
    compensated weights have errors that are large and cancel.
    """

    def _share_of_actual(self, node: Node, error: Tensor) -> float:
        error = torch.atleast_1d(error.nan_to_num(0, 0, 0))
        channels = 1 if error.dim() == 4 else error.dim() - 1
        others = [axis for axis in range(error.dim()) if axis != channels]
        products = (gradient.nan_to_num(0) * error for gradient in self.gradients[node])
        sums = (product.sum(others) if others else product for product in products)
        return self._weighed(node, sum(each.square().sum().item() for each in sums), error.square())

    def _dynamic(self, head: Node, layer: LinearMap) -> float:
        value, weight = self.values[layer.input], self.values[head.all_input_nodes[1]]
        error = rounded_dynamically(value, per_row=not layer.kernel) - value
        assert callable(head.target)
        return self._share_of_actual(head, head.target(error, weight, None, *head.args[3:]))
