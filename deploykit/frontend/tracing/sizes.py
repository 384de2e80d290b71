"""Names the sizes that dynamic_shapes() allows and a trace does not hold for, and the lines."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import sympy
import torch
from torch.export import ExportedProgram

from deploykit.frontend.model import Model
from deploykit.frontend.shapes import InputShapes, with_shapes
from deploykit.frontend.structure import Tensors
from deploykit.frontend.tracing.guards import Assumption, EnumeratingShapeEnv, counterexample
from deploykit.frontend.user_code import place_of, seeded
from deploykit.support.accuracy import is_only_nan, sqnr_db
from deploykit.support.errors import BadInputError
from deploykit.support.obstacles import Obstacle
from deploykit.support.progress import log

_LONGEST_REASON = 300
_SAME_DB = 60.0  # The eager model's fused kernels round differently, but by far less than this.
_RECURRENT = (
    "Export a fixed number of steps with the hidden state as an input and an output, "
    "and call it in a loop; or pad to one length and remove dynamic_shapes()."
)
_SAME_STEPS = (
    "Take the same steps at every size. In place of an `if`, pad even by zero; do not loop over "
    "the size, or pass it to NumPy. Or narrow the Dim, or make that size fixed."
)
_NARROW = (
    "Narrow the Dim to the sizes that this op takes, such as 8 * Dim(...) for multiples of 8, or "
    "pad the input to one of them."
)


def violated_ranges(
    text: str, module: torch.nn.Module, env: EnumeratingShapeEnv | None
) -> list[Obstacle]:
    """Explains torch's refusal of a guard, whose message is `text`."""
    found = [_obstacle(it, module, env) for it in env.on_sizes if it.counterexample] if env else []
    if found:
        return [it for at, it in enumerate(found) if all(it.place != o.place for o in found[:at])]
    reason = next((line.strip(" -.") for line in text.splitlines() if line.startswith("  - ")), "")
    cause = "The model does not hold for all the sizes of dynamic_shapes()"
    remedy = "Narrow the Dim as torch suggests (--verbose shows how), or make that size fixed."
    return [Obstacle(f"{cause}. {reason[:_LONGEST_REASON]}".strip(". "), "", remedy)]


def failing_sizes(
    model: Model, program: ExportedProgram, shapes: InputShapes, env: EnumeratingShapeEnv
) -> Iterator[Obstacle]:
    """Tries the program where a guard is false. A written program checks no guards.

    torch lets any guard pass that is on several sizes, or on one of Dim.AUTO or Dim.DYNAMIC.
    """
    tried = []
    for assumed in env.on_sizes:
        sizes = counterexample(assumed.condition, env.var_to_range)
        if not sizes or sizes in tried or not sizes.keys() <= shapes.bounds.keys():
            continue
        tried.append(sizes)
        usual = {symbol: int(env.backed_var_to_val[symbol]) for symbol in shapes.bounds}
        call = with_shapes(model.signature.example, shapes.where(usual | sizes))
        if _differs(model, program, call):
            yield _obstacle(replace(assumed, counterexample=sizes), model.module.model, env)


def _differs(model: Model, program: ExportedProgram, call: Tensors) -> bool:
    """A size that the eager model rejects is none that an app can pass."""
    try:
        with seeded():
            expected = [it.double().numpy() for it in model(call)]
        model.reset()
        with seeded(), torch.no_grad():
            actual = [it.double().numpy() for it in program.module(check_guards=False)(*call)]
    except BadInputError:
        return False
    except (RuntimeError, IndexError):
        log.debug("The trace fails at another size", exc_info=True)
        return True
    finally:
        model.reset()
    pairs = zip(expected, actual, strict=True)
    return any(sqnr_db(one, other) < _SAME_DB for one, other in pairs if not is_only_nan(one))


def _obstacle(assumed: Assumption, module: torch.nn.Module, env: EnumeratingShapeEnv) -> Obstacle:
    place, files = place_of(assumed.frames), [Path(it.filename) for it in assumed.frames]
    if any(it.match("nn/modules/rnn.py") or it.match("tracing/packing.py") for it in files):
        for name, layer in module.named_modules():
            if isinstance(layer, torch.nn.RNNBase):
                cause = f"{name} ({type(layer).__name__}) cannot have a dynamic length"
                return Obstacle(f"{cause}, as export unrolls it", place, _RECURRENT)
    sizes = (f"{_name(it, env)} = {size}" for it, size in (assumed.counterexample or {}).items())
    cause = f"dynamic_shapes() allows {' and '.join(sizes)}, but the trace assumes other sizes"
    fixes = isinstance(assumed.condition, sympy.Eq) and assumed.condition.lhs.is_Symbol
    return Obstacle(cause, place, _NARROW if assumed.is_inside_an_op and not fixes else _SAME_STEPS)


def _name(symbol: sympy.Symbol, env: EnumeratingShapeEnv) -> str:
    sources = (source.name for source in env.var_to_sources.get(symbol, ()))
    return str(next(filter(None, map(env.source_name_to_debug_name.get, sources)), "a size"))
