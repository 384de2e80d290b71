"""DK210 A model that the stock quantizer fails on

What: The stock quantizer raised an error, so the other findings are for the model in fp32.
Why: ExecuTorch's tutorial flow cannot export this model in int8 at all.
Example:
    nn.Sequential(nn.ConvTranspose2d(16, 16, 4, groups=4), nn.BatchNorm2d(16))
Remedy: `export` has a quantizer of its own, and verifies what it writes.
"""

from collections.abc import Iterator

from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.formats.findings import Severity
from deploykit.rules.rulebook.rule import Observation


def inspect(survey: Survey) -> Iterator[Observation]:
    if survey.stock_failure:
        yield Observation(f"the stock flow fails {survey.stock_failure}", severity=Severity.WARNING)
