"""DK202 An op that XNNPACK does not take

What: An op that stays outside the delegate, with the partitioner's reason.
Why: It runs in fp32 in one of ExecuTorch's own kernels. An optimized one is vectorized; a portable
one is a plain loop, often ten times slower than XNNPACK.
Example:
    x.mean(-1)
Remedy: If a DK1xx finding names the same place, `export` rewrites it. Otherwise use a form of the
op that the reason allows, or move it to the start or the end of the model.
"""

from collections.abc import Iterator

from deploykit.backends.kernel_list import by_origin
from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.rules.rulebook.rule import Observation

# The share of a kernel's cost that XNNPACK would save, by the library that runs it.
_WASTE = {"portable": 0.8, "quantized": 0.8, "optimized": 0.2, "custom": 0.0}


def inspect(survey: Survey) -> Iterator[Observation]:
    for same in by_origin(kernel for kernel in survey.kernels if kernel.library in _WASTE):
        worst = max(same, key=lambda kernel: kernel.cost)
        others = sorted({kernel.op for kernel in same} - {worst.op})
        article = "an" if worst.library == "optimized" else "a"
        message = f"{worst.op} falls back to {article} {worst.library} kernel"
        message += f": {worst.reason}" if worst.reason else ""
        message += f"; also outside: {', '.join(others)}" if others else ""
        waste = sum(kernel.cost * _WASTE[kernel.library] for kernel in same)
        yield Observation(message, worst.origin, worst.shapes, sum(it.cost for it in same), waste)
