"""DK212 A change between int8 and float, on QNNPACK

What: An op whose input has to be quantized or dequantized first.
Why: Each change is a pass over the tensor that computes nothing. An op that torch.ao cannot
quantize, or one outside the model's stubs, causes two.
Example:
    nn.Sequential(nn.Linear(64, 256), nn.SiLU(), nn.Linear(256, 64))
Remedy: Use an op with an int8 form, such as Hardswish, or `--backend xnnpack`, which fuses them.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from deploykit.formats.number_format import NumberFormat
from deploykit.rules.rulebook.rule import Observation

if TYPE_CHECKING:
    from deploykit.backends.qnnpack.survey import Survey

BACKENDS = ("qnnpack",)


def inspect(survey: "Survey") -> Iterator[Observation]:
    for step in survey.kernels:
        if step.conversions:
            change = "quantized" if step.precision is NumberFormat.INT8 else "dequantized"
            message = f"the input of {step.op} is {change}"
            yield Observation(message, step.origin, step.shapes, step.conversions, step.conversions)
