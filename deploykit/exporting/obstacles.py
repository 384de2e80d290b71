"""Finds all that rules out every plan, so that a model is refused once and before any search."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from deploykit.backends.faults import BackendFaultError
from deploykit.backends.interface import Implementation
from deploykit.exporting.app_runtime import OlderReleaseError
from deploykit.formats.backend import Backend
from deploykit.formats.number_format import AllowedFormats
from deploykit.formats.recipe import Recipe
from deploykit.frontend.capture import Capture, functional_graph
from deploykit.frontend.model import Model
from deploykit.frontend.user_code import is_library_file, seeded
from deploykit.graph.nodes import arguments, op_name, origin, rank, tensor_inputs
from deploykit.graph.normalize import normalize
from deploykit.rules.rulebook.rewrite import rewrite
from deploykit.rules.rulebook.rule import rules_of
from deploykit.support.accuracy import is_only_nan, sqnr_db
from deploykit.support.obstacles import Obstacle
from deploykit.support.progress import log

_MOVE_IT = "Write it with other ops, or move that step out of the model and into the app."
_AS_INPUT = (
    "Draw them in the app and pass them in as an input, or leave that step out of inference."
)
# By the beginning of an op's name.
_REMEDIES = {
    ("while_loop", "scan"): "Use a Python loop with a fixed number of steps, or loop in the app.",
    ("linalg_", "triangular_solve", "cholesky"): (
        "Use a closed form or a fixed number of iterations, or move that step into the app."
    ),
    ("fft_", "stft", "istft"): (
        "Give the transform a fixed length of at most 4096, and any window as a constant."
    ),
    ("unique", "bincount", "histc"): (
        "Count into a fixed number of bins with scatter_add, or move that step into the app."
    ),
    ("searchsorted", "bucketize"): (
        "Count the boundaries below each value, as in (x[..., None] > boundaries).sum(-1)."
    ),
    ("repeat_interleave",): "Pass it a fixed output_size, or move that step into the app.",
    ("pack_padded", "pad_packed"): "Pack a sequence only for nn.LSTM, nn.GRU or nn.RNN.",
    ("kthvalue",): "Take the last of topk(k, largest=False).",
}


def obstacles_in(
    backend: Backend,
    model: Model,
    graph: GraphModule,
    floor_db: float,
    failing: Iterable[tuple[Node, BackendFaultError]] = (),
    *,
    has_failed: bool = False,
) -> list[Obstacle]:
    """`graph` is the one to be lowered, and `failing` has its nodes that do not run even alone."""
    drawing = [node for node in graph.graph.nodes if _draws(node)]
    found = {node: _without_kernel(node) for node in backend.without_kernel(graph)}
    found |= {node: _failing(node, fault) for node, fault in failing}
    found |= {node: _unbounded(node) for node in _unbounded_reads(graph) if has_failed}
    is_random = _is_random(model, floor_db)
    for node in drawing:
        if is_random or node in found:
            found[node] = _random(node)
    in_order = sorted(found, key=lambda node: getattr(origin(node), "index", 0))
    outside_torch = _random_outside_torch(model) if is_random else ()
    listed = [*map(found.__getitem__, in_order), *outside_torch]
    if is_random and not (drawing or outside_torch):
        cause = "The model gives other results each time that it gets the same inputs"
        listed.append(
            Obstacle(
                cause,
                "",
                "Pass in as an input whatever varies, such as random numbers or the time.",
            )
        )
    return listed


def obstacles_after_rules(
    backend: Backend, implementation: Implementation, floor_db: float
) -> list[Obstacle]:
    context = implementation.rule_context(AllowedFormats())
    graph, _ = rewrite(implementation.graph, rules_of(Recipe(), backend.name), context)
    return obstacles_in(backend, implementation.captured.model, graph, floor_db)


def obstacles_in_draft(
    backend: Backend, draft: Capture, floor_db: float, load: Callable[[Capture], Implementation]
) -> list[Obstacle]:
    """The model is refused already, and nothing that fails on its draft may hide the reason."""
    try:
        graph = normalize(functional_graph(draft))
        if backend.without_kernel(graph):  # Only then are the rules worth loading the backend.
            return obstacles_after_rules(backend, load(draft), floor_db)
        return obstacles_in(backend, draft.model, graph, floor_db)
    except Exception:
        log.debug("The draft cannot be judged", exc_info=True)
        return []


def _place(node: Node) -> str:
    place = origin(node)
    if place is None:
        return ""
    line = f"at {place.file}:{place.line}" if place.file else ""
    return f"{line} in {place.module}".strip() if place.module else line


def _written_as(node: Node) -> str:
    """Names the op that the user wrote, and the one that it became if that is another."""
    own = op_name(node)
    written = getattr(origin(node), "op", own)
    if own == "to":
        return "a conversion"
    return written if written in own or own in written else f"{own}, a part of {written},"


def _without_kernel(node: Node) -> Obstacle:
    library, name = getattr(node.target, "namespace", "aten"), op_name(node)
    if library not in ("aten", "prims", "higher_order"):
        cause = f"The stock runtime has no kernel for the custom op {library}::{name}"
        return Obstacle(cause, _place(node), _MOVE_IT)
    cause = f"ExecuTorch has no kernel for {_written_as(node)}"
    if name == "convolution":
        cause = f"ExecuTorch has no kernel for a {rank(node) - 2}-D convolution"
    return Obstacle(cause, _place(node), _remedy(node, _MOVE_IT))


def _remedy(node: Node, otherwise: str) -> str:
    known = (remedy for names, remedy in _REMEDIES.items() if op_name(node).startswith(names))
    return next(known, otherwise)


def _failing(node: Node, fault: BackendFaultError) -> Obstacle:
    if isinstance(fault, OlderReleaseError):
        remedy = "Upgrade the app's runtime, or write that step with other ops."
        said = str(fault)
        return Obstacle(f"{said[0].upper()}{said[1:]}, which the model needs", _place(node), remedy)
    values = tree_leaves([each.meta["val"] for each in (*tensor_inputs(node), node)])
    types = dict.fromkeys(str(it.dtype).removeprefix("torch.") for it in values)
    unusual = [name for name in types if name not in ("float32", "int64")]
    if unusual:
        cause = f"ExecuTorch cannot run {_written_as(node)} on {' and '.join(unusual)}"
        remedy = "Compute that step in float32, or in int64 if it is on integers."
        if any("complex" in name for name in unusual):
            remedy = "Apply it to the real and the imaginary part, or move it into the app."
        return Obstacle(cause, _place(node), _remedy(node, remedy))
    cause = f"ExecuTorch fails on {_written_as(node)} {_place(node)}".strip()
    return Obstacle(f"{cause}: {fault}", "", _remedy(node, _MOVE_IT))


def _unbounded_reads(graph: GraphModule) -> Iterator[Node]:
    """The calls of item() whose result may become a size, for which no memory can be planned."""
    values = [node.meta.get("val") for node in graph.graph.nodes]
    if any(has_free_unbacked_symbols(it) for it in values if isinstance(it, torch.Tensor)):
        for node, value in zip(graph.graph.nodes, values, strict=True):
            if op_name(node) in ("item", "local_scalar_dense") and isinstance(value, torch.SymInt):
                bounds = value.node.shape_env.bound_sympy(value.node.expr)
                yield from () if bounds.lower.is_Integer and bounds.upper.is_Integer else [node]


def _unbounded(node: Node) -> Obstacle:
    remedy = (
        "Bound it right after item(), with torch._check(n >= 1) and torch._check(n <= largest)."
    )
    return Obstacle("A size without bounds is read from a tensor", _place(node), remedy)


def _draws(node: Node) -> bool:
    """torch also tags the ops that are random only with dropout or in training."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments(node)
    return all(given.get(name, True) for name in ("dropout_p", "train", "training"))


def _random(node: Node) -> Obstacle:
    written = getattr(origin(node), "op", op_name(node))
    remedy = "Pass training=self.training to it." if "dropout" in written else _AS_INPUT
    return Obstacle(f"The model draws random numbers with {written}", _place(node), remedy)


def _is_random(model: Model, floor_db: float) -> bool:
    """Noise that stays under the floor, such as a faint dither, is no obstacle."""
    pairs = zip(_outputs(model, 0), _outputs(model, 1), strict=True)
    return any(sqnr_db(one, other) < floor_db for one, other in pairs if not is_only_nan(one))


def _outputs(model: Model, seed: int) -> list[Any]:
    model.reset()
    try:
        with seeded(seed):
            return [it.double().numpy() for it in model(model.signature.example)]
    finally:
        model.reset()


def _random_outside_torch(model: Model) -> Sequence[Obstacle]:
    """Tracing freezes these numbers, so only the eager model shows which lines draw them."""
    cause = "The model draws random numbers from Python or NumPy"
    return [Obstacle(cause, place, _AS_INPUT) for place in _lines_that_draw(model)]


def _lines_that_draw(model: Model) -> Iterator[str]:
    steps: list[tuple[str, int]] = []  # Each line of the user's, with the generators' state before.

    def note(frame: FrameType, event: str, _: object) -> Any:
        if is_library_file(frame.f_code.co_filename):
            return None
        _, keys, *rest = np.random.get_state()
        state = hash((random.getstate(), np.asarray(keys).tobytes(), *rest))
        caller = frame.f_back if event == "return" and frame.f_back else frame
        steps.append((f"at {caller.f_code.co_filename}:{caller.f_lineno}", state))
        return note

    earlier = sys.gettrace()
    sys.settrace(note)
    try:
        _outputs(model, 0)
    finally:
        sys.settrace(earlier)
    return (place for (place, before), (_, after) in pairwise(steps) if before != after)
