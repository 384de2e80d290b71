"""DK206 A heavy op that the quantizer skips

What: A convolution or matrix product that stays in fp32 although int8 was asked for.
Why: The stock quantizer matches only some patterns and says nothing about the rest. It skips
`matmul`, recurrent layers, and in dynamic mode depthwise convolutions and any followed by ReLU.
Example:
    nn.LSTM(40, 64)
Remedy: `export` quantizes every layer that has constant weights. A product of two activations stays
in float, as fp16 where the CPU has it.
"""

from collections.abc import Iterator

from deploykit.backends.kernel_list import by_origin
from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.formats.number_format import NumberFormat
from deploykit.rules.rulebook.rule import Observation


def inspect(survey: Survey) -> Iterator[Observation]:
    skipped = (it for it in survey.layers if survey.quantized and it.precision == NumberFormat.FP32)
    for same in by_origin(skipped):
        cost, first = sum(layer.cost for layer in same), same[0]
        yield Observation(f"{first.op} is left in fp32", first.origin, first.shapes, cost, cost / 2)
