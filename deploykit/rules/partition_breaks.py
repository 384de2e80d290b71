"""DK205 A model cut into many partitions

What: More than one XNNPACK partition, because ops outside the delegate lie between them.
Why: Each partition is set up again on every call, XNNPACK cannot fuse or reuse memory across the
cut, and its worker threads sit spinning while the op in between runs on one thread.
Example:
    nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3))
Remedy: Deal with the DK202 findings; `export` does so wherever it has a rule.
"""

from collections.abc import Iterator

from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.rules.rulebook.rule import Observation


def inspect(survey: Survey) -> Iterator[Observation]:
    if survey.partitions > 1:
        cost = (survey.partitions - 1) * survey.cpu.partition_cost
        causes = ", ".join(sorted({it.op for it in survey.kernels if not it.delegated})[:6])
        message = f"{survey.partitions} partitions" + (f", cut by {causes}" if causes else "")
        yield Observation(message, cost=cost, waste=cost)
