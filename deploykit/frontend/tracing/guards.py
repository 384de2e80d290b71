"""Decides conditions on dynamic sizes by trying every size, where torch cannot prove them.

torch reasons poorly about rounding. It cannot see that a size which was padded to a multiple of
eight is even, and so makes that a guard, which torch.export refuses.
"""

import math
import operator
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce, wraps
from itertools import product
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import sympy
from torch._export import non_strict_utils
from torch.fx.experimental.symbolic_shapes import ShapeEnv

Result = TypeVar("Result")
Sizes = dict[Any, int]  # A value for each symbol.
Ranges = tuple[tuple[Any, range], ...]

# Two sizes of up to 8192 each, which take about a second. A larger condition stays a guard.
_MOST_COMBINATIONS = 1 << 26
_BLOCK = 1 << 10  # So many values of each size are tried at once, which bounds the memory.
_ROUNDING: dict[str, Callable[..., Any]] = {
    "Mod": np.mod, "PythonMod": np.mod, "FloorDiv": np.floor_divide, "CleanDiv": np.floor_divide,
    "CeilToInt": np.ceil, "FloorToInt": np.floor, "TruncToInt": np.trunc, "RoundToInt": np.rint,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_ROUNDING, "Add": operator.add, "Mul": operator.mul, "Pow": np.power, "Max": np.maximum,
    "Min": np.minimum, "IntTrueDiv": np.divide, "FloatTrueDiv": np.divide, "ToFloat": np.positive,
    "Equality": operator.eq, "Unequality": operator.ne, "LessThan": operator.le,
    "StrictLessThan": operator.lt, "GreaterThan": operator.ge, "StrictGreaterThan": operator.gt,
    "And": np.logical_and, "Or": np.logical_or, "Not": np.logical_not,
}  # fmt: skip


@dataclass(frozen=True)
class Assumption:
    """Something that the trace took to be true, with the calls that led to it."""

    condition: Any
    frames: Sequence[traceback.FrameSummary]
    counterexample: Sizes | None = None  # Sizes within their ranges for which it is false.

    @property
    def is_inside_an_op(self) -> bool:
        """Otherwise it was the model's own code that asked."""
        return any(frame.name == "__torch_dispatch__" for frame in self.frames)


class EnumeratingShapeEnv(ShapeEnv):
    """It stays with the traced program, so rules and lowering get the same answers."""

    def __init__(self, may_call_unequal: bool, **settings: Any) -> None:
        super().__init__(**settings)
        self._may_call_unequal, self.called_unequal = may_call_unequal, False
        self.on_sizes: list[Assumption] = []
        self.on_values: list[Assumption] = []

    @wraps(ShapeEnv._maybe_evaluate_static)  # torch clears its cache through an attribute of it.
    def _maybe_evaluate_static(self, expr: Any, **options: Any) -> Any:  # type: ignore[override]
        known = super()._maybe_evaluate_static(expr, **options)
        if known is None and options.keys() <= {"size_oblivious"} and _rounds(expr):
            outcomes = self._outcomes(expr)
            return sympy.sympify(*outcomes) if len(outcomes) == 1 else None
        return known

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **options: Any) -> Any:
        """Calls two sizes unequal if they are equal only for some inputs, and torch itself asks.

        Its C++ tests contiguity that way, and passes look for slices that change nothing. The
        answer leads to a copy that is right either way, which capture confirms on equal sizes.
        """
        test = sym_node.expr
        is_equation = isinstance(test, sympy.Eq | sympy.Ne) and _rounds(test)
        if is_equation and all(side.free_symbols for side in test.args):
            # guard_bool(file, line) is two calls up, and only C++ gives it a file.
            is_torchs = self.frozen or (
                self._may_call_unequal and sys._getframe(2).f_locals.get("file")
            )
            if is_torchs and len(self._outcomes(test)) == 2:
                if not self.frozen:
                    self.called_unequal = True
                    self.on_sizes.append(
                        Assumption(sympy.Ne(*test.args), traceback.extract_stack())
                    )
                return sympy.sympify(isinstance(test, sympy.Ne))
        return super().evaluate_sym_node(sym_node, *args, **options)

    def evaluate_expr(self, orig_expr: Any, *args: Any, **options: Any) -> Any:
        """Takes torch's general path where it offers one for sizes that may or may not be equal.

        It asks so whether a crop is contiguous, for example, and otherwise copies it.
        """
        fallback, before = options.get("fallback_value"), len(self.guards)
        is_optional = fallback is not None and _compares_layouts(orig_expr)
        if is_optional and len(self._outcomes(orig_expr)) == 2:
            return sympy.sympify(fallback)
        ranges = {} if self.frozen else dict(self.var_to_range)  # A guard may narrow them.
        result = super().evaluate_expr(orig_expr, *args, **options)
        for guard in () if self.frozen else self.guards[before:]:
            failing = counterexample(guard.expr, ranges)
            self.on_sizes.append(Assumption(guard.expr, traceback.extract_stack(), failing))
        return result

    def _log_real_tensor_propagation(self, orig_expr: Any, unsound_result: Any) -> None:
        """torch calls this when a draft follows the example's values past a branch."""
        self.on_values.append(Assumption(orig_expr, traceback.extract_stack()))

    def _outcomes(self, condition: Any) -> Mapping[bool, Sizes]:
        """Only the sizes count that pass the guards so far."""
        symbols = condition.free_symbols
        given = tuple(it.expr for it in self.guards if it.expr.free_symbols & symbols)
        symbols = symbols.union(*(it.free_symbols for it in given))
        if not symbols <= self.backed_var_to_val.keys():
            return {}
        return _outcomes(condition, given, _ranges(symbols, self.var_to_range))


def with_enumerated_sizes(export: Callable[[], Result], made: list[EnumeratingShapeEnv]) -> Result:
    """Runs a torch.export with such an environment, which it leaves in `made` even on failure."""

    def attempt(*, may_call_unequal: bool) -> Result:
        def make(**settings: Any) -> ShapeEnv:
            made.append(EnumeratingShapeEnv(may_call_unequal, **settings))
            return made[-1]

        made.clear()
        with patch.object(non_strict_utils, "ShapeEnv", make):
            return export()

    try:
        return attempt(may_call_unequal=True)
    except RuntimeError:
        if not any(env.called_unequal for env in made):
            raise
    # An op may have needed those sizes to be equal, as an addition does, and that is a guard.
    return attempt(may_call_unequal=False)


def counterexample(condition: Any, ranges: Mapping[Any, Any]) -> Sizes | None:
    return _outcomes(condition, (), _ranges(condition.free_symbols, ranges)).get(False)


def _rounds(expr: Any) -> bool:
    is_condition = expr.is_Relational or expr.is_Boolean
    return is_condition and any(type(it).__name__ in _ROUNDING for it in expr.atoms(sympy.Function))


def _compares_layouts(expr: Any) -> bool:
    """Whether a size is 1 decides what squeeze() and broadcasting mean, so that stays a guard."""
    is_equation = isinstance(expr, sympy.Eq | sympy.Ne) and sympy.S.One not in expr.args
    return (is_equation or isinstance(expr, sympy.And | sympy.Or)) and _rounds(expr)


def _ranges(symbols: set[Any], known: Mapping[Any, Any]) -> Ranges:
    """Is empty unless every symbol is a bounded integer."""
    bounds = [(it, known.get(it)) for it in sorted(symbols, key=str)]
    if not all(it and it.lower.is_Integer and it.upper.is_Integer for _, it in bounds):
        return ()
    return tuple((symbol, range(it.lower, it.upper + 1)) for symbol, it in bounds if it)


@lru_cache(4096)
def _outcomes(condition: Any, given: tuple[Any, ...], ranges: Ranges) -> Mapping[bool, Sizes]:
    """Returns an example of each truth value that the condition takes, or none if it cannot."""
    if not ranges or math.prod(len(values) for _, values in ranges) > _MOST_COMBINATIONS:
        return {}
    symbols, found = [symbol for symbol, _ in ranges], dict[bool, Sizes]()
    blocks = ([it[at : at + _BLOCK] for at in range(0, len(it), _BLOCK)] for _, it in ranges)
    for block in product(*blocks):
        grid = dict(zip(symbols, np.ix_(*block), strict=True))
        try:
            with np.errstate(all="raise"):
                truth, *passes = (_evaluate(it, grid) for it in (condition, *given))
        except (KeyError, ValueError, FloatingPointError):
            return {}
        for outcome in {True, False} - found.keys():
            hits = reduce(np.logical_and, passes, truth == outcome)
            if hits.any():
                first = np.unravel_index(hits.argmax(), hits.shape)
                found[outcome] = dict(
                    zip(symbols, map(operator.getitem, block, first), strict=True)
                )
        if len(found) == 2:
            break
    return found


def _evaluate(expr: Any, grid: Mapping[Any, Any]) -> Any:
    if expr.is_Symbol:
        return grid[expr]
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    function, operands = _FUNCTIONS[type(expr).__name__], [_evaluate(it, grid) for it in expr.args]
    return function(*operands) if len(operands) == 1 else reduce(function, operands)
