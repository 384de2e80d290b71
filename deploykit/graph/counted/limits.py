"""The limits of a program that compares all pairs of some rows, and the checks that keep them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import aten, origin
from deploykit.graph.running import inference, set_state
from deploykit.support.errors import VerificationError

# This meta key marks a node that fails if a call exceeds a limit. Its value names that limit,
# or is the number of rows if the model has set the limit itself.
GUARDS = "deploykit_guards"
CANDIDATES, ROUNDS = "candidates", "rounds"


@dataclass(frozen=True)
class Limits:
    candidates: int = 1024  # A crowd of 100 objects gives a usual detector about so many.
    rounds: int = 16  # Greedy suppression takes one for each box in a chain of overlaps.

    def scaled(self, factor: float) -> "Limits":
        return Limits(int(self.candidates * factor), int(self.rounds * factor))


# The pairs of 8,192 candidates take 256 MB, and each round adds three kernels to the program.
_MOST = Limits(8192, 512)
# Limits are at least twice what the data needs, for new inputs and for the errors of rounding.
_HEADROOM = 2


def require_range(build: Builder, size: Node, low: int, high: int) -> Node:
    """Asserts the range of a size. Memory is planned by it, and a larger tensor fails the call."""
    for compare, bound in ((operator.ge, low), (operator.le, high)):
        holds = build(compare, size, bound)
        # Built as usual, the assertion would narrow this size in every copy of the graph.
        with size.graph.inserting_after(holds):
            check = size.graph.call_function(aten._assert_scalar.default, (holds, "Too many rows"))
        check.meta["custom"] = holds.meta["custom"]
    return check


def guards(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if GUARDS in node.meta]


def max_candidates(module: GraphModule, limits: Limits) -> int | None:
    """The lowest limit on a number of rows that the graph has, if it has any."""
    names = [node.meta[GUARDS] for node in guards(module) if node.meta[GUARDS] != ROUNDS]
    return min((limits.candidates if it == CANDIDATES else it for it in names), default=None)


def fitted(
    bounded: Callable[[Limits], GraphModule], calls: Iterable[Sequence[Tensor]], least: Limits
) -> Limits:
    """Doubles each limit until all calls keep it with headroom."""
    limits = least.scaled(1 / _HEADROOM)
    module = bounded(limits)
    for call in calls if guards(module) else ():
        while failed := _failed_guard(module, call):
            if isinstance(name := failed.meta[GUARDS], int):
                raise _refusal(failed, name)
            if 2 * _HEADROOM * (reached := getattr(limits, name)) > getattr(_MOST, name):
                raise _refusal(failed, reached)
            limits = replace(limits, **{name: 2 * reached})
            module = bounded(limits)
    return limits.scaled(_HEADROOM)


def _failed_guard(module: GraphModule, call: Sequence[Tensor]) -> Node | None:
    started: list[Node] = []

    class Tracked(Interpreter):
        def run_node(self, n: Node) -> Any:
            started[:] = [n]
            return super().run_node(n)

    try:
        with inference(module):
            set_state(module, call)
            Tracked(module).run(*call)
    except (IndexError, RuntimeError):  # Verification reports any other failure.
        return started[0] if started and GUARDS in started[0].meta else None
    return None


def _refusal(guard: Node, reached: int) -> VerificationError:
    place = origin(guard)
    where = f" at {place.file}:{place.line}" if place and place.file else ""
    what = "boxes in one chain of overlaps" if guard.meta[GUARDS] == ROUNDS else "candidates"
    return VerificationError(
        f"No artifact was written: a sample has more than {reached:,} {what}{where}, which "
        "is more than the program can take.",
        "Raise the threshold on the scores, or keep only the best candidates with topk() first.",
    )
