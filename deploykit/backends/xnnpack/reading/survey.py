"""XNNPACK's list of kernels, and what its two readers share. Nothing here imports torch.

surveyor.py reads a model as the stock flow partitions it, and program_kernels.py reads a .pte.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from deploykit.backends.kernel_list import Kernel, KernelList, Role
from deploykit.backends.xnnpack.kernels.kernel_costs import KERNEL_OF, KernelCosts, Work
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.origin import Origin


@dataclass(frozen=True, kw_only=True)
class Survey(KernelList):
    cpu: KernelCosts
    quantized: bool  # Whether its layers were meant to be quantized.
    stock_failure: str | None = None
    bool_tensors: Sequence[str] = ()  # The names of such inputs and outputs.
    # For each layer of the model, the share of zeros among the weights of its live channels.
    scattered_zeros: Mapping[Origin, float] = field(default_factory=dict)

    @property
    def cost(self) -> float:
        return super().cost + self.partitions * self.cpu.partition_cost


def library_of(
    operator: str, result: Sequence[int], optimized: Container[str], portable: Container[str]
) -> str:
    """Says which of ExecuTorch's libraries runs an operator such as aten::add, given its shape."""
    space, _, bare = operator.rpartition("::")
    if space != "aten":
        return "quantized" if space == "quantized_decomposed" else "custom"
    if bare == "convolution" and len(result) > 4:
        return "missing"  # The kernel exists, and rejects 3-D.
    if bare.strip("_") in optimized:
        return "optimized"
    return "portable" if operator in portable else "missing"


def fused_and_costed(kernels: Sequence[Kernel], cpu: KernelCosts) -> list[Kernel]:
    """Fuses each dequantize, functions of one value and quantize into a table, as XNNPACK does."""
    users: dict[Hashable, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        for key in {value.key for value in kernel.inputs}:
            users[key].append(kernel)
    result = {kernel: kernel for kernel in kernels}
    for first in (kernel for kernel in kernels if kernel.delegated and kernel.dequantizes):
        chain = [first]
        while len(after := users[chain[-1].output.key]) == 1 and after[0] not in chain:
            chain.append(after[0])
            if not _is_function_of_one_value(after[0]):
                break
        last = chain[-1]
        if len(chain) > 2 and last.role is Role.CONVERSION and last.work.kernel == "to_int8":
            for member in chain[1:]:
                result.pop(member, None)
            result[first] = replace(
                chain[1],
                inputs=first.inputs,
                output=last.output,
                precision=NumberFormat.INT8,
                work=Work("table", (last.output.elements, 0)),
            )
    return [replace(it, cost=cpu.cost(it.work, it.number_format)) for it in result.values()]


def _is_function_of_one_value(kernel: Kernel) -> bool:
    scalars = all(value.is_constant and value.elements == 1 for value in kernel.inputs[1:])
    is_pointwise = kernel.op in KERNEL_OF and kernel.work.kernel != "resize"
    return kernel.delegated and is_pointwise and scalars
