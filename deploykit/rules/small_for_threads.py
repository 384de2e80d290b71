"""DK209 A model too small for a thread pool

What: A model in which no kernel has enough work to share between threads.
Why: Waking the workers takes about as long as the kernel, and they spin after it. More threads then
raise CPU usage and battery drain without lowering latency.
Example:
    nn.Linear(200, 256)  # On 16 frames.
Remedy: Set the app's thread pool to one thread. `push-and-bench --threads 1,2` shows the
difference.
"""

import math
from collections.abc import Iterator

from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.formats.findings import Severity
from deploykit.rules.rulebook.rule import Observation

_SHAREABLE_MULTIPLY_ADDS = 2_000_000  # About a tenth of a millisecond in int8 on a big core.


def inspect(survey: Survey) -> Iterator[Observation]:
    largest = max((math.prod(layer.work.sizes) for layer in survey.layers), default=0)
    if 0 < largest < _SHAREABLE_MULTIPLY_ADDS:
        message = f"the largest layer has {largest / 1e6:.2f} M multiply-adds: too few for threads"
        yield Observation(message, severity=Severity.NOTE)
