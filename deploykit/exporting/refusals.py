"""Says why no artifact can be written, and what to do about it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from torch.fx import GraphModule

from deploykit.backends.faults import BackendFaultError, backend_faults
from deploykit.exporting.built import Built
from deploykit.exporting.trial import Trials
from deploykit.formats.number_format import AllowedFormats
from deploykit.frontend.attribute_state import listed
from deploykit.frontend.structure import Tensors
from deploykit.graph.running import inference, set_state
from deploykit.support.errors import VerificationError
from deploykit.support.progress import step
from deploykit.support.tensors import Array
from deploykit.verification.blame import first_wrong_layer

_USABLE_DB = 10.0  # No lower floor helps a program whose output is mere noise.


def size_refusal(size_bytes: int, limit_mb: float) -> VerificationError:
    enough_mb = math.ceil(size_bytes / 1e4) / 100  # Rounded up, it serves as a limit.
    return VerificationError(
        f"No artifact was written: the smallest plan that keeps the floors takes "
        f"{enough_mb:.2f} MB, and --max-size-mb is {limit_mb:g}.",
        "Raise that limit, loosen --min-sqnr, --max-kl or --max-drop, or use --precision auto.",
    )


def metric_refusal(problem: str, precision: str) -> VerificationError:
    return VerificationError(
        f"No artifact was written: even in {precision}, {problem}.",
        "Allow that with --max-drop if it is good enough. Otherwise check that "
        "evaluate() gives the same result twice, and see `deploykit accuracy`.",
    )


def recipe_refusal(problem: str) -> VerificationError:
    return VerificationError(
        f"No artifact was written: with this recipe, {problem}.",
        "Search for a new plan with --replan or `deploykit tune`, or leave the recipe out.",
    )


def wrong_in_fp32(trials: Trials, problem: str, built: Built | None) -> VerificationError:
    """Names the layer at which the plainest program goes wrong. `built` is that, if it ran."""
    with step("Finding the layer at fault"):
        layer = next(filter(None, (_wrong_layer(trials, name) for name in trials.planners)), None)
    said = f"No artifact was written: even in fp32, {problem}."
    lower = "Lower --min-sqnr if that accuracy is enough. " * bool(
        built and built.sqnr_db > _USABLE_DB
    )
    if layer:
        remedy = "Write that layer with other ops, or move it out of the model."
        return VerificationError(f"{said} The fault starts at {layer}.", lower + remedy)
    state = trials.verifier.data.methods.first.attribute_state
    if built and (state.counters or not _follows_eager(trials)):  # A counter may matter only later.
        if state.changing:
            cause = f"The model changes {listed(state.changing)}, and a program cannot."
            remedy = "Keep that state in a tensor of a fixed shape from register_buffer()."
            return VerificationError(f"{said} {cause}", lower + remedy)
        return VerificationError(
            f"{said} The traced graph already differs from the eager model.",
            f"{lower}Look for code that tracing skips or freezes, such as a test of "
            "torch.compiler.is_exporting(), or a global variable that changes.",
        )
    remedy = "The fault is ExecuTorch's or deploykit's. Report it with the output of --verbose."
    return VerificationError(said, lower + remedy)


def _follows_eager(trials: Trials) -> bool:
    """Compares graph and model on the steering calls. Named methods depend on each other's."""
    if trials.verifier.data.methods.named:
        return True
    planner = trials.planners["forward"]
    with inference(planner.graph):
        outputs = [
            [it.numpy().copy() for it in planner.graph(*call)] for call in planner.judge.calls
        ]
    return not planner.judge.of_outputs(outputs).problem


def _wrong_layer(trials: Trials, method: str) -> str | None:
    """A named method gets a call from the middle, for which the others have filled the state."""
    planner, named = trials.planners[method], trials.verifier.data.methods.named
    judge = planner.judge
    call = judge.schedule.standalone(len(judge.calls) // 2 if named else 0)
    with inference(planner.graph):
        set_state(planner.graph, call)
        execute = partial(_in_fp32, trials, method, call)
        layer = first_wrong_layer(planner.graph, call, judge.floors.min_sqnr_db, execute)
    return f"{layer} in {method}" if layer and named else layer


def _in_fp32(
    trials: Trials, method: str, call: Tensors, graph: GraphModule
) -> Sequence[Array] | None:
    formats, verifier = AllowedFormats(), trials.verifier
    space = trials.implementation.plan_space(graph, formats, verifier.judges[method], ())
    lowerable = next(space.ladders(math.inf, formats))[0].quantize()
    with suppress(BackendFaultError):
        with backend_faults():
            program = trials.implementation.lower(verifier.data.methods, {method: lowerable})
        return next(verifier.run(trials.write(program), [(method, call)]))
    return None
