"""DK214 A bool input or output

What: The program takes or returns a bool tensor, such as an attention mask.
Why: ExecuTorch's Java and Kotlin API has no bool tensors, so an Android app can neither make that
input nor read that output. The C++ API has them.
Example:
    def forward(self, x, mask):
        return x.masked_fill(mask, 0), x > 0
Remedy: Export with `--bool-as-int`. The program then takes and returns int32 in those places, where
0 is false. If the app uses the C++ API, pass `--ignore DK214`.
"""

from collections.abc import Iterator

from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.formats.findings import Severity
from deploykit.rules.rulebook.rule import Observation


def inspect(survey: Survey) -> Iterator[Observation]:
    for name in survey.bool_tensors:
        message = f"{name} is a bool tensor, which Android's Java API does not have"
        yield Observation(message, severity=Severity.WARNING)
