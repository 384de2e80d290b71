"""DK211 A quantized op without a fast ARM kernel, on QNNPACK

What: An op whose int8 form costs more than dequantizing, running it in float and quantizing again.
Why: QNNPACK has no kernel for it, so PyTorch's own quantized one runs. That is written for x86
vectors, and on ARM converts each value to float and back in plain loops.
Example:
    nn.Sequential(QuantStub(), nn.Linear(128, 400), nn.LayerNorm(400), DeQuantStub())
Remedy: `export` keeps it in float. By hand: put it after the DeQuantStub, with `qconfig = None`.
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
        node = step.node
        is_int8_op = step.precision is NumberFormat.INT8 and not step.is_layer
        if is_int8_op and survey.costs.is_slow_in_int8(node):
            in_float = survey.costs.cost(node, int8=False)
            kind = step.origin.module_type if step.origin else ""
            name = kind if kind.lower().startswith(step.op.replace("_", "")) else step.op
            message = f"quantized {name} takes {step.cost / in_float:.0f}x the instructions of fp32"
            waste = step.cost - in_float - survey.costs.round_trip(node)
            yield Observation(message, step.origin, step.shapes, step.cost, waste)
