"""Traces through Python that asks how many rows passed a threshold, as in `if not len(boxes)`.

torch.export refuses such a question. Here it gets the answer for a few rows, which is right for
two sorts of branch: a shortcut for when there are no rows, and a safety limit, which then becomes
a limit of the program. Any other branch is still refused.
"""

import builtins
import linecache
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._library.fake_impl import FakeImplCtx
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from deploykit.graph.nodes import first_input, is_tensor, op_name

Line = tuple[str, int]
# A loop over classes asks once for each. A loop that asks more often would never end.
_MOST_ANSWERS_FOR_A_LINE = 256
# A branch at a lower count than this is part of the model's logic, and no safety limit.
_LEAST_SAFETY_LIMIT = 1000
_MANY = 2**40
_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
_MASK_READERS = ("index", "index_put", "nonzero", "nonzero_numpy", "where", "masked_select")


@dataclass
class _Answers:
    shortcuts: dict[Line, bool] = field(default_factory=dict)  # With the answer for no rows.
    masks: set[Node] = field(default_factory=set)  # The model asked if these have any row.
    _asked: Counter[Line] = field(default_factory=Counter)

    def about_size(self, question: torch.SymBool, frame: FrameType) -> bool | None:
        expression, symbols = question.node.expr, free_unbacked_symbols(question)
        if set(expression.free_symbols) - _sizes_of_results():
            return None

        def answer(rows: int) -> bool:
            return bool(expression.subs(dict.fromkeys(symbols, rows)))

        if _package(frame) == "torchvision" and frame.f_code.co_name == "batched_nms":
            return answer(1)  # Its two paths differ only in their speed.
        if (found := self._usual(answer, frame)) is not None and answer(_MANY) != found:
            torch._check(question if found else torch.sym_not(question))
        return found

    def about_mask(self, question: Tensor, frame: FrameType) -> bool | None:
        """Answers `mask.any()`, and comparisons of `mask.sum()` with a number."""
        node = get_proxy_slot(question, _tracer()).proxy.node
        compare: Callable[[int], bool] = bool
        if op_name(node) in _COMPARISONS and isinstance(bound := node.args[1], int):
            operation, node = getattr(int, f"__{op_name(node)}__"), first_input(node)
            compare = lambda rows: operation(rows, bound)  # noqa: E731
        mask = first_input(node) if op_name(node) in ("any", "sum") else None
        if not (mask and mask.meta["val"].dtype == torch.bool and compare(1) == compare(_MANY)):
            return None
        self.masks.add(mask)
        return self._usual(compare, frame)

    def _usual(self, answer: Callable[[int], bool], frame: FrameType) -> bool | None:
        line = frame.f_code.co_filename, frame.f_lineno
        self._asked[line] += 1
        is_loop = linecache.getline(*line).lstrip().startswith("while ")
        if is_loop or self._asked[line] > _MOST_ANSWERS_FOR_A_LINE:
            return None
        if len({answer(rows) for rows in (1, 2, 3, _LEAST_SAFETY_LIMIT)}) > 1:
            return None
        if answer(0) != answer(1):
            self.shortcuts[line] = answer(0)
        return answer(1)


def with_counts_answered(
    trace: Callable[[], ExportedProgram],
) -> tuple[ExportedProgram, dict[Line, bool]]:
    """Also returns the shortcuts that the program skips, each with its answer for no rows."""
    try:
        return _answered(trace, len)
    except GuardOnDataDependentSymNode as error:
        if "Could not extract specialized integer" not in str(error):
            raise
    # The built-in len() cannot return a counted size. Replacing it slows all Python code down.
    return _answered(trace, _counted_len)


def counts_from_zero() -> AbstractContextManager[object]:
    """torchvision declares the result of nms() by an old call, which promises at least two rows."""
    return patch.object(
        FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size, create=True
    )


def taking(shortcuts: Mapping[Line, bool]) -> AbstractContextManager[object]:
    """Makes an eager model take these shortcuts, whatever its masks hold."""
    decide = Tensor.__bool__

    def decided(question: Tensor) -> bool:
        frame = sys._getframe(1)
        return shortcuts.get((frame.f_code.co_filename, frame.f_lineno), decide(question))

    return patch.object(Tensor, "__bool__", decided)


def _answered(
    trace: Callable[[], ExportedProgram], length: Callable[[Any], int]
) -> tuple[ExportedProgram, dict[Line, bool]]:
    answers = _Answers()
    with (
        _answering(torch.SymBool, answers.about_size),
        _answering(Tensor, answers.about_mask),
        counts_from_zero(),
        patch.object(builtins, "len", length),
    ):
        program = trace()
    for mask in answers.masks:
        if not any(op_name(user) in _MASK_READERS and _is_index(mask, user) for user in mask.users):
            return trace(), {}  # It selects no rows, so its branch is no shortcut, and this fails.
    return program, answers.shortcuts


@contextmanager
def _answering(kind: Any, answer: Callable[..., bool | None]) -> Iterator[None]:
    decide = kind.__bool__

    def decided(question: Any) -> bool:
        try:
            return bool(decide(question))
        except GuardOnDataDependentSymNode:
            frame: Any = sys._getframe(1)
            frame = frame.f_back if frame.f_code.co_name == "__bool__" else frame
            may_answer = _package(frame) not in ("torch", "deploykit") and get_proxy_mode()
            if not may_answer or (found := answer(question, frame)) is None:
                raise
            return found

    with patch.object(kind, "__bool__", decided):
        yield


def _counted_len(sized: Any, length: Callable[[Any], int] = len) -> Any:
    return sized.shape[0] if type(sized) is FakeTensor and sized.dim() else length(sized)


def _sizes_of_results() -> set[Any]:
    """The symbols that first appear as a tensor's size. The others are values, read by item()."""
    is_size: dict[Any, bool] = {}
    for node in _tracer().graph.nodes:
        if isinstance(value := node.meta.get("val"), Tensor | torch.SymInt | torch.SymBool):
            is_size = dict.fromkeys(free_unbacked_symbols(value), is_tensor(node)) | is_size
    return {symbol for symbol in is_size if is_size[symbol]}


def _is_index(mask: Node, user: Node) -> bool:
    return op_name(user) != "where" or user.args == (mask,)


def _tracer() -> Any:
    return getattr(get_proxy_mode(), "tracer", None)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
