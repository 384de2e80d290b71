"""The kernels that a method runs. `check` reads this list from a model or from a written program.

Nothing here imports torch.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from deploykit.backends.xnnpack.kernels.kernel_costs import KERNEL_NAMES, MATRIX_KERNELS, Work
from deploykit.formats.findings import MethodSummary
from deploykit.formats.number_format import NumberFormat
from deploykit.formats.program import StepOrigin
from deploykit.graph.origin import Origin


class Role(Enum):
    OP = auto()
    CONVERSION = auto()
    TRANSPOSE = auto()  # The delegate adds these itself, for its channels-last layout.


@dataclass(frozen=True)
class Value:
    key: Hashable  # It is equal for the kernel that writes a tensor and for those that read it.
    shape: tuple[int, ...]
    is_constant: bool = False
    precision: str = ""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    op: str
    library: str  # The delegate's name, or the kind of kernel outside it, which may be "missing".
    delegated: bool
    inputs: tuple[Value, ...]
    output: Value
    precision: str  # A number format, or another type such as int64. A conversion has its input's.
    work: Work
    cost: float = 0.0
    role: Role = Role.OP
    origin: Origin | None = None
    window: tuple[int, ...] = ()  # The kernel size of a convolution that is not transposed.
    reason: str = ""  # Why the delegate refused it, if that is known.

    @property
    def name(self) -> str:
        special = KERNEL_NAMES.get(self.work.kernel) if self.delegated else None
        return f"{self.library} {special or self.op}"

    @property
    def shapes(self) -> str:
        inputs = [str(list(value.shape)) for value in self.inputs if not value.is_constant]
        shown = f"{', '.join(inputs[:3])} -> " if inputs and self.role is Role.OP else ""
        return f"{shown}{list(self.output.shape)}"

    @property
    def number_format(self) -> NumberFormat:
        """The format in which it is costed. A type that the tables lack counts as fp32."""
        return next((each for each in NumberFormat if each == self.precision), NumberFormat.FP32)

    @property
    def dequantizes(self) -> bool:
        return self.role is Role.CONVERSION and self.precision == NumberFormat.INT8


@dataclass(frozen=True, kw_only=True)
class KernelList:
    kernels: Sequence[Kernel]
    partitions: int = 0
    # Only a written program has these two. The second traces a profile's kernels to their places.
    summary: MethodSummary | None = None
    steps: tuple[StepOrigin, ...] = ()

    @property
    def cost(self) -> float:
        return sum(kernel.cost for kernel in self.kernels)

    @property
    def layers(self) -> list[Kernel]:
        """The convolutions and matrix products."""
        return [it for it in self.kernels if it.work.kernel in (*MATRIX_KERNELS, "depthwise")]


def by_origin(kernels: Iterable[Kernel]) -> list[list[Kernel]]:
    groups: dict[Origin | None, list[Kernel]] = {}
    for kernel in kernels:
        groups.setdefault(kernel.origin, []).append(kernel)
    return list(groups.values())
