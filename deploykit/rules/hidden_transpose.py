"""DK204 A layout change inside the delegate

What: A transpose between channels-first and channels-last that the delegate adds by itself.
Why: Convolutions and pooling need channels-last; reshape, Linear, operands of a lower rank and
everything outside XNNPACK need channels-first. Every change between them copies the feature map.
Example:
    x * scale.view(-1, 1, 1)  # Between two convolutions.
Remedy: `export` removes most by keeping norms and constants in the convolutions' layout. One at
each image input and output remains.
"""

from collections.abc import Iterator

from deploykit.backends.kernel_list import Role, by_origin
from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.rules.rulebook.rule import Observation


def inspect(survey: Survey) -> Iterator[Observation]:
    hidden = [kernel for kernel in survey.kernels if kernel.role is Role.TRANSPOSE]
    for same in by_origin(hidden[1:]):  # No model avoids the first.
        cost = sum(kernel.cost for kernel in same)
        message = f"{len(same)} hidden transpose(s) of the feature map"
        yield Observation(message, same[0].origin, same[0].shapes, cost, cost)
