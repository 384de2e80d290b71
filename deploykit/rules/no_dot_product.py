"""DK207 int8 on a CPU without dot-product instructions

What: An int8 model for a target that lacks `dotprod`, such as Cortex-A53, A72 or A73.
Why: With SDOT, one instruction does 16 int8 multiply-adds. Without it, int8 is widened to 16 bits
first and gains little on fp32, so the conversions can outweigh the gain.
Example:
    deploykit.check("model.py", target="arm64-baseline")
Remedy: Expect a smaller file and not much speed. `--precision auto` uses int8 only where it pays.
"""

from collections.abc import Iterator

from deploykit.backends.kernel_list import Role
from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.formats.findings import Severity
from deploykit.rules.rulebook.rule import Observation


def inspect(survey: Survey) -> Iterator[Observation]:
    layers = [layer for layer in survey.layers if layer.number_format.quantizes_weights]
    if not (layers and survey.cpu.lacks_dot_product):
        return
    in_fp32 = sum(
        survey.cpu.cost(it.work) for it in survey.kernels if it.role is not Role.CONVERSION
    )
    ratio = sum(kernel.cost for kernel in survey.kernels) / in_fp32
    yield Observation(
        f"without dot-product instructions, int8 takes an estimated {ratio:.0%} of fp32's cost",
        cost=sum(layer.cost for layer in layers),
        severity=Severity.WARNING if ratio > 1 else Severity.NOTE,
    )
