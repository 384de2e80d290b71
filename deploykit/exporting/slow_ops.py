"""Finds the ops outside the delegate that take much of a written program's estimated time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from deploykit.backends.kernel_list import Kernel, KernelList
from deploykit.formats.manifest import SlowOp
from deploykit.graph.origin import Origin

# From this share on, moving the ops into the delegate would be noticed.
_NOTABLE_SHARE = 0.3
# This is about a tenth of a millisecond. Less is not worth changing a model for.
_NOTABLE_COST = 2e5
_FLOATS = {"fp16", "fp32"}


def slow_ops(method: str, survey: KernelList, places: Mapping[int, Origin]) -> Iterator[SlowOp]:
    """Yields the costliest first, or nothing. `places` has the origin of each instruction."""
    costs = Counter[tuple[str, str]]()
    for kernel in survey.kernels:
        if not (kernel.delegated or _is_conversion(kernel)) and kernel.origin:
            place = places.get(kernel.origin.index)
            costs[place.op if place else kernel.op, _where(place)] += round(kernel.cost)
    if costs.total() < max(_NOTABLE_COST, _NOTABLE_SHARE * survey.cost):
        return
    for (written, where), cost in costs.most_common():
        if share := round(cost / survey.cost, 3):
            yield SlowOp(method=method, op=written, place=where, share=share)


def _is_conversion(kernel: Kernel) -> bool:
    """The plan chose its conversions because they pay, so they are not the user's to remove."""
    formats = {value.precision for value in (*kernel.inputs, kernel.output)}
    return "quantize" in kernel.op or (kernel.op == "to" and formats == _FLOATS)


def _where(place: Origin | None) -> str:
    """A folder may hold the user's name, so only the file's name is kept."""
    if place is None or not place.file:
        return place.module if place else ""
    return f"{Path(place.file).name}:{place.line}"
