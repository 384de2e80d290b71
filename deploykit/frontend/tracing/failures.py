"""Says why torch.export fails on a model, at which lines, and what to write there instead."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import sympy
import torch

from deploykit.frontend.tracing.guards import Assumption, EnumeratingShapeEnv
from deploykit.frontend.tracing.sizes import violated_ranges
from deploykit.frontend.user_code import place_of
from deploykit.support.errors import summarize
from deploykit.support.obstacles import Obstacle
from deploykit.support.progress import log

# These modules print a whole graph, or a traceback through one, before they raise an error.
_PRINTING = ("torch.export._trace", "torch.fx.graph_module")
_BRANCH = (
    "The model branches on a tensor's value",
    "Compute both sides and choose with torch.where(condition, a, b), where the condition is a "
    "tensor and not its .item(). For two costly sides, use torch.cond.",
)
_NUMBER = (
    "The model needs a tensor's value as a Python number",
    "Keep it a tensor. In place of a loop or a slice of that length, use the largest and a mask.",
)
_SIZE = (
    "The model needs to know a size that depends on a tensor's values",
    "For the best rows, write topk(min(k, len(x))), and for a loop that suppresses boxes, "
    "torchvision.ops.nms(). Loop over all experts or classes, and not over those that were "
    "found. Otherwise use a mask in place of the selection, or move that step into the app.",
)
_NUMPY = (
    "The model passes a tensor to NumPy",
    "Write that step with torch ops, or move it into the app.",
)
_PACKING = (
    "The model uses a packed sequence in a way that cannot be traced",
    "Pass the result of pack_padded_sequence() only to nn.LSTM, nn.GRU or nn.RNN, and theirs to "
    "pad_packed_sequence(). Apply any other step to the padded tensor.",
)


@contextmanager
def graphs_to_log() -> Iterator[None]:
    """Sends to the log, which --verbose shows, the graphs that torch would print."""
    with ExitStack() as stack:
        for module in _PRINTING:
            stack.enter_context(patch(f"{module}.print", _to_log, create=True))
        yield


def _to_log(*parts: object, **_: object) -> None:
    log.debug("%s", " ".join(map(str, parts)))


def depends_on_values(error: BaseException) -> bool:
    return "data-dependent" in str(error)


def obstacles_of(
    error: Exception, module: torch.nn.Module, env: EnumeratingShapeEnv | None
) -> list[Obstacle]:
    """`env` is that of the trace which raised the error."""
    text, frames = str(error), traceback.extract_tb(error.__traceback__)
    if is_about_packing(error):
        return [Obstacle(_PACKING[0], place_of(frames), _PACKING[1])]
    if depends_on_values(error):
        return [_on_value(Assumption(getattr(error, "cond", sympy.true), frames), env)]
    if "Constraints violated" in text or "specialized" in text:
        return violated_ranges(text, module, env)
    if ".numpy() is not supported" in text:
        return [Obstacle(_NUMPY[0], place_of(frames), _NUMPY[1])]
    cause = f"torch.export cannot trace the model {place_of(frames)}".strip()
    remedy = "Rewrite that part with tensor ops, or move it out of the model; --verbose shows more."
    return [Obstacle(f"{cause}: {summarize(error).rstrip('.')}", "", remedy)]


def further_branches(env: EnumeratingShapeEnv) -> list[Obstacle]:
    """Those of a draft. It also asks about sizes, and inside ops, where a trace needs no answer."""
    found = (_on_value(it, env) for it in env.on_values if not it.is_inside_an_op)
    return [it for it in found if it.cause != _SIZE[0]]


def _on_value(assumed: Assumption, env: EnumeratingShapeEnv | None) -> Obstacle:
    """Tells the size of a selection from a number that was read from a tensor."""
    condition = assumed.condition
    if env and any(_is_a_count(it, env) for it in condition.free_symbols):
        cause, remedy = _SIZE
    elif assumed.is_inside_an_op or not (condition.is_Relational or condition.is_Boolean):
        cause, remedy = _NUMBER
    else:
        cause, remedy = _BRANCH
    return Obstacle(cause, place_of(assumed.frames), remedy)


def _is_a_count(symbol: sympy.Symbol, env: EnumeratingShapeEnv) -> bool:
    """A number from item() may be negative, and a truth value is at most 1."""
    bounds = env.var_to_range[symbol]
    return env.is_unbacked_symint(symbol) and bool(bounds.lower >= 0 and bounds.upper > 1)


def is_about_packing(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    calls = [it.name for it in frames if Path(it.filename).match("torch/nn/utils/rnn.py")]
    return "PackedSequence" in str(error) or any("pack" in name for name in calls)
