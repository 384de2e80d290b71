"""DK213 4-bit weights on a CPU without dot-product instructions

What: A layer with 4-bit weights, for a target that lacks `dotprod`, such as Cortex-A7, A53 or A73.
Why: The kernel unpacks and widens the weights and scales each group, again for every few rows.
With many rows, as in a prompt or an encoder, it takes about twice the cycles of dynamic int8. With
one row, as in decoding, reading half as many bytes makes up for most of that.
Example:
    deploykit.check("model.py", target="arm32-neon", options=ExportOptions(precision="int4"))
Remedy: Keep int4 where the file's size or decoding matters most. Otherwise use `--precision auto`
or `--precision int8-dynamic`.
"""

from collections.abc import Iterator

from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.formats.number_format import NumberFormat
from deploykit.rules.rulebook.rule import Observation

_MANY_ROWS = 8  # With fewer, reading half as many bytes makes up for the unpacking.


def inspect(survey: Survey) -> Iterator[Observation]:
    layers = [layer for layer in survey.layers if layer.precision == NumberFormat.INT4]
    if layers and survey.cpu.lacks_dot_product:
        in_batches = sum(layer.cost for layer in layers if layer.work.sizes[0] >= _MANY_ROWS)
        message = (
            "without dot-product instructions, 4-bit layers with many rows take about twice as "
            "long as in dynamic int8"
        )
        yield Observation(message, cost=sum(layer.cost for layer in layers), waste=in_batches / 2)
