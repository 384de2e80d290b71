"""What the layers and conversions of a graph cost on a CPU."""

import math
from dataclasses import dataclass

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.kernel_costs import (
    KernelCosts,
    Work,
    convolution_work,
    product_work,
)
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import elements, shape
from deploykit.quantization.transforms.bases import BLOCK, Basis

_ROWS_OF_A_TILE = 4


@dataclass(frozen=True)
class Cpu(KernelCosts):
    def linear_map(self, layer: LinearMap, pixels: int, precision: NumberFormat) -> float:
        """Estimates the cost of a layer, which need not be in any graph yet."""
        weight = tuple(layer.weight.shape)
        if layer.transposed:
            taps = max(1, round(layer.taps / math.prod(layer.stride)))
            sizes = (pixels, weight[1], layer.outputs // layer.groups, taps, layer.groups)
            return self.cost(Work("igemm", sizes), precision)
        work = convolution_work(weight, layer.groups, pixels, pointwise=layer.is_pointwise)
        return self.cost(work, precision)

    def change_of_basis(self, source: Node, basis: Basis) -> float:
        count = elements(source)
        sizes = (count, count // shape(source)[-1])
        passes = {"add": basis.shift, "mul": basis.scale}
        steps = [Work(kernel, sizes) for kernel, operand in passes.items() if operand is not None]
        if basis.rotates:
            steps += [product_work(count // BLOCK, BLOCK, BLOCK), *[Work("copy", (count, 0))] * 2]
        return sum(map(self.cost, steps))

    def pieces(self, linear: Node) -> int:
        """Into how many layers a dynamic int8 Linear should be split, so that each fits the cache.

        Its kernel reads all the weights again for each tile of rows. Without dot products it is so
        slow that fetching them costs less than quantizing the input once for each piece.
        """
        cache, rows = self.last_cache_bytes, elements(linear) // shape(linear)[-1]
        weights = elements(linear.all_input_nodes[1])
        if not cache or self.lacks_dot_product or rows <= _ROWS_OF_A_TILE or weights <= cache:
            return 1
        return math.ceil(weights / (cache / 2))

    def conversion(self, tensor: Node, source: NumberFormat, result: NumberFormat) -> float:
        return self.stream(f"to_{result}", elements(tensor), source)
