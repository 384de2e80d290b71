"""DK201 An op with no kernel

What: An op that XNNPACK does not take, and for which ExecuTorch has no kernel either.
Why: The program would fail on the device when it loads or first runs.
Example:
    torch.linalg.inv(x)
Remedy: `export` writes many such ops in terms of others, which docs/models.md lists. Do the same
with any other, or move it out of the model and into the app.
"""

from collections.abc import Iterator

from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.formats.findings import Severity
from deploykit.rules.rulebook.rule import Observation


def inspect(survey: Survey) -> Iterator[Observation]:
    for it in survey.kernels:
        if it.library == "missing":
            message = f"{it.op} has no kernel, so the program would not run"
            message += f" ({it.reason})" if it.reason else ""
            yield Observation(message, it.origin, it.shapes, it.cost, severity=Severity.ERROR)
