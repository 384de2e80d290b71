"""What a rule may ask before it rewrites: the formats in play, and what a layer would cost."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from deploykit.formats.number_format import NumberFormat

if TYPE_CHECKING:  # Checking a written program loads some rules, and must not load torch.
    from torch.fx import Node

    from deploykit.backends.xnnpack.kernels.cost import Cpu
    from deploykit.graph.linear_maps import LinearMap

# The cost model is good to about this, so a smaller gain is no reason to change a model.
WORTHWHILE = 0.93


@dataclass(frozen=True)
class Context:
    cpu: "Cpu"  # Every backend compares layers by the XNNPACK table that is most like its kernels.
    layer_precisions: Collection[NumberFormat]  # The formats that a layer with weights may get.
    float_precision: NumberFormat  # The most likely format of the ops between layers.
    abi: str = "arm64-v8a"  # It selects QNNPACK's cost table.

    def cost(self, layer: "LinearMap", like: "Node") -> float:
        """Estimates the cost of `layer` if its output has as many positions as that of `like`."""
        from deploykit.graph.nodes import FLOAT_ONLY, elements, shape

        pixels = elements(like) // shape(like)[1 if layer.kernel else -1]
        precisions = [self.float_precision] if like.meta.get(FLOAT_ONLY) else self.layer_precisions
        return min(self.cpu.linear_map(layer, pixels, precision) for precision in precisions)

    @property
    def quantizes(self) -> bool:
        return NumberFormat.INT8 in self.layer_precisions
