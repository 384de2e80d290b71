"""DK203 Float ops between int8 ones

What: Ops that the quantizer skips or that have no int8 kernel, in the middle of an int8 model.
Why: Their input is dequantized and their result quantized again. The ops run no faster than before,
so those two passes are a pure loss, and a common reason for int8 being slower than fp32.
Example:
    nn.Sequential(nn.Linear(256, 400), nn.LayerNorm(400), nn.Linear(400, 256))
Remedy: `export` fuses what it can into tables, and places the conversions where they cost least.
"""

from collections.abc import Iterable, Iterator

from networkx.utils import UnionFind

from deploykit.backends.kernel_list import Kernel, Role
from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.formats.number_format import NumberFormat
from deploykit.rules.rulebook.rule import Observation
from deploykit.support.grouping import group_by


def inspect(survey: Survey) -> Iterator[Observation]:
    for island in _islands(survey):
        ops = [kernel for kernel in island if kernel.role is Role.OP]
        conversions = [kernel for kernel in island if kernel.role is Role.CONVERSION]
        if ops and any(kernel.dequantizes for kernel in conversions):
            worst = max(ops, key=lambda kernel: kernel.cost)
            waste = sum(kernel.cost for kernel in conversions)
            names = list(dict.fromkeys(it.origin.op if it.origin else it.op for it in ops))
            listed = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
            message = f"not quantized: {listed}, at the price of {len(conversions)} conversion(s)"
            yield Observation(message, worst.origin, worst.shapes, waste, waste)


def _islands(survey: Survey) -> Iterable[list[Kernel]]:
    """Groups the float kernels and the conversions that pass float tensors to each other."""
    floats = [
        it for it in survey.kernels if it.dequantizes or it.number_format is NumberFormat.FP32
    ]
    writers, joined = {kernel.output.key: kernel for kernel in floats}, UnionFind()
    for kernel in floats:
        if not kernel.dequantizes:
            joined.union(kernel, *(writers[it.key] for it in kernel.inputs if it.key in writers))
    return group_by(floats, lambda kernel: joined[kernel]).values()
