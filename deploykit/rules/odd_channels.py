"""DK126 Channel counts that do not fill the kernel's tile

What: Layers whose channel count is no multiple of 4, as pruning leaves them.
Why: Dot-product kernels take inputs in fours and make outputs in eights or sixteens. Some backends
fall back to a slow kernel. XNNPACK does not: it pads the weights itself, so only the unused part of
each last tile is lost, and padding the model wins little or nothing.
Example:
    nn.Conv2d(43, 89, 1)
Remedy: Prune to multiples of 16 to make use of what is computed anyway. `tune` tries padding the
channels, through residuals and depthwise layers, and keeps that if it measures faster.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from deploykit.backends.xnnpack.reading.survey import Survey
from deploykit.formats.findings import Severity
from deploykit.rules.rulebook.rule import Context, Match, Observation, Phase

if TYPE_CHECKING:
    from torch.fx import Node

    from deploykit.graph.builder import Builder

BACKENDS = ("xnnpack", "qnnpack")
KERNELS = "GEMM|DWConv"
OPTIONAL = True
PHASE = Phase.LATE  # In an earlier phase, DK135 would remove the channels again.
_BLOCK, _PADDED_TO = 4, 8


def match(node: Node, context: Context) -> Match | None:
    import torch

    from deploykit.graph.channels import NEW_CHANNEL, ChannelSet
    from deploykit.graph.linear_maps import LinearMap

    layer = LinearMap.of(node)
    if layer is None or layer.groups > 1 or layer.channel_axis != 1:
        return None
    if layer.outputs % _BLOCK == 0 or layer.outputs < _PADDED_TO:
        return None
    channels = ChannelSet.around(node)
    if not channels or any(1 < other.groups < other.inputs for other in channels.layers.values()):
        return None
    added = -layer.outputs % _PADDED_TO
    index = torch.tensor([*range(layer.outputs), *[NEW_CHANNEL] * added])

    def rewrite(_: Builder) -> None:
        channels.reindex(index, {})

    return Match(f"{layer.outputs} channels are no multiple of {_BLOCK}", rewrite)


def inspect(survey: Survey) -> Iterator[Observation]:
    for layer in survey.layers:
        if layer.work.kernel not in ("gemm", "igemm") or layer.work.sizes[-1] > 1:
            continue
        columns = layer.work.sizes[2]
        tile = survey.cpu.tile(layer.work.kernel, layer.number_format)[-1]
        unused = -columns % tile
        if columns % _BLOCK or unused > columns:
            message = (
                f"{columns} channels leave {unused} of the last tile's {tile} lanes unused. "
                "XNNPACK keeps its fast kernel, so padding them gains nothing"
            )
            cost = layer.cost * unused / (columns + unused)
            yield Observation(message, layer.origin, layer.shapes, cost, severity=Severity.NOTE)
