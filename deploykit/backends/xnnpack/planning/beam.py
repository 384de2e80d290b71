"""Chooses a kernel for every unit, so that their prices and those of the conversions are least.

It is a beam search in program order, whose state is the formats of the live tensors.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from heapq import nsmallest

from torch.fx import Node

from deploykit.backends.xnnpack.kernels.units import Unit
from deploykit.backends.xnnpack.planning.kernels import Kernel
from deploykit.formats.number_format import NumberFormat

_BEAM = 40  # So many mixes of formats for the live tensors are followed at once.

# The formats that a tensor exists in. The first is its producer's.
Formats = tuple[NumberFormat, ...]
State = tuple[Formats, ...]  # It has one entry for each live tensor.
Conversion = Callable[[Node, NumberFormat, NumberFormat], float]


@dataclass(frozen=True)
class _Path:
    total: float
    kernels: "tuple[Kernel, _Path] | None" = None  # The last kernel, and the path before it.


def cheapest_kernels(
    options: Mapping[Unit, Mapping[Kernel, float]], conversion: Conversion
) -> dict[Unit, Kernel]:
    last_use = {source: unit for unit in options for source in unit.inputs}
    live: list[Node] = []
    beam: dict[State, _Path] = {(): _Path(0.0)}
    for unit, prices in options.items():
        # The model's inputs and state are in fp32, and become live at their first use.
        arriving = [source for source in unit.inputs if source not in live]
        live += arriving
        in_fp32 = ((NumberFormat.FP32,),) * len(arriving)
        beam = {state + in_fp32: path for state, path in beam.items()}
        kept = [index for index, tensor in enumerate(live) if last_use[tensor] is not unit]
        lives_on, best = unit.output in last_use, dict[State, _Path]()
        positions = {source: live.index(source) for source in unit.inputs}
        for formats, result, path in _extensions(prices, positions, beam, conversion):
            state = tuple(formats[index] for index in kept) + (((result,),) if lives_on else ())
            if state not in best or path.total < best[state].total:
                best[state] = path
        beam = dict(nsmallest(_BEAM, best.items(), key=lambda item: item[1].total))
        live = [live[index] for index in kept] + ([unit.output] if lives_on else [])
    path, backwards = min(beam.values(), key=lambda path: path.total), []
    while path.kernels:
        kernel, path = path.kernels
        backwards.append(kernel)
    return dict(zip(options, reversed(backwards), strict=True))


def _extensions(
    prices: Mapping[Kernel, float],
    positions: Mapping[Node, int],
    beam: Mapping[State, _Path],
    conversion: Conversion,
) -> Iterator[tuple[list[Formats], NumberFormat, _Path]]:
    """Of the kernels that look alike to their neighbours, only the cheapest is followed."""
    for wanted in dict.fromkeys(kernel.activations for kernel in prices):
        kernel = min((it for it in prices if it.activations is wanted), key=prices.__getitem__)
        for state, path in beam.items():
            formats, total = list(state), path.total + prices[kernel]
            for tensor, position in positions.items():
                if wanted not in formats[position]:
                    total += conversion(tensor, formats[position][0], wanted)
                    formats[position] += (wanted,)
            yield formats, wanted, _Path(total, (kernel, path))
