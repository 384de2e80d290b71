"""DK208 fp16 on a CPU without fp16 arithmetic

What: An fp16 model for a target that lacks `fp16`, such as Cortex-A53, A72 or A73.
Why: XNNPACK has no fp16 kernels for such a CPU. At best it converts every tensor to fp32 and back.
Example:
    deploykit.check("model.py", target="arm64-baseline", options=ExportOptions(precision="fp16"))
Remedy: Use `--precision auto`, which chooses fp16 only where the CPU has it.
"""

from collections.abc import Iterator

from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.formats.findings import Severity
from deploykit.formats.number_format import NumberFormat
from deploykit.rules.rulebook.rule import Observation


def inspect(survey: Survey) -> Iterator[Observation]:
    halves = [it for it in survey.kernels if it.delegated and it.precision == NumberFormat.FP16]
    if halves and not survey.cpu.has_fp16:
        message = "the CPU has no fp16 arithmetic, so fp16 can only be slower than fp32"
        yield Observation(message, cost=sum(it.cost for it in halves), severity=Severity.WARNING)
