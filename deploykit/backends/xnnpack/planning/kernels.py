"""What the planner decides for a unit, and for a whole graph."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

from torch.fx import GraphModule

from deploykit.backends.xnnpack.kernels.units import Kind, Unit
from deploykit.backends.xnnpack.planning.qparams import UnitFormats
from deploykit.backends.xnnpack.planning.tiling import ONE_ROW, Tiling, with_tilings
from deploykit.formats.number_format import NumberFormat
from deploykit.formats.plan import LayerForm
from deploykit.quantization.calibration import Ranges


class Kernel(NamedTuple):
    """One way to run a unit. With a tiling, `precision` is the format of the products."""

    precision: NumberFormat
    # The format of the tensors that go in and come out, and of a tiling's transforms. A dynamic
    # int8 convolution can have them in fp32 or in fp16.
    activations: NumberFormat
    tiling: Tiling | None = None

    @property
    def is_winograd(self) -> bool:
        return self.tiling is not None and self.tiling.tile != ONE_ROW

    @property
    def form(self) -> LayerForm:
        assert self.tiling is not None
        return LayerForm(
            tile=self.tiling.tile, transforms=self.activations, products=self.precision
        )

    @property
    def computes_in_fp16(self) -> bool:
        return (self.activations if self.tiling else self.precision) is NumberFormat.FP16

    @classmethod
    def plain(cls, precision: NumberFormat) -> Self:
        return cls(precision, precision.activations)


@dataclass(frozen=True)
class Kernels:
    of: Mapping[Unit, Kernel]
    for_growth: float = field(default=0.0, compare=False)  # The price of the bytes of its tilings.

    @classmethod
    def in_fp32(cls, units: Iterable[Unit]) -> Self:
        return cls(dict.fromkeys(units, Kernel.plain(NumberFormat.FP32)))

    @classmethod
    def inside(cls, kernel: Kernel) -> Self:
        """The kernels of a tiling's own graph."""
        assert kernel.tiling is not None
        products, transform = kernel.tiling.products, Kernel.plain(kernel.activations)
        by_kind = {Kind.OUTSIDE: Kernel.plain(NumberFormat.FP32)}  # Dynamic sizes bring such ops.
        product = kernel._replace(tiling=None)
        return cls(
            {
                unit: product if unit.head in products else by_kind.get(unit.kind, transform)
                for unit in kernel.tiling.units
            }
        )

    @cached_property
    def formats(self) -> UnitFormats:
        return {unit: kernel.precision for unit, kernel in self.of.items()}

    @cached_property
    def tiled(self) -> dict[Unit, Kernel]:
        return {unit: kernel for unit, kernel in self.of.items() if kernel.tiling}

    @cached_property
    def key(self) -> object:
        """Plans with equal keys give the same program."""
        return (*self.formats.values(), *self.tiled.values())

    def expanded(
        self, module: GraphModule, ranges: Ranges
    ) -> tuple[GraphModule, UnitFormats, Ranges]:
        """Returns the graph in which the layers have their forms, with its formats and ranges."""
        if not self.tiled:
            return module, self.formats, ranges
        result, twins = with_tilings(module, (it.tiling for it in self.of.values() if it.tiling))
        formats = dict[Unit, NumberFormat]()
        for unit, kernel in self.of.items():
            parts = Kernels.inside(kernel).formats if kernel.tiling else {unit: kernel.precision}
            for part, precision in parts.items():
                formats[Unit(part.kind, tuple(twins[node] for node in part.nodes))] = precision
        return result, formats, {twins[node]: seen for node, seen in ranges.items()}
