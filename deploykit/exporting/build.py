"""What the builders of both backends share: running a written program before the judge."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torch.fx import GraphModule

from deploykit.artifact import FloatRegion, Rewrite
from deploykit.backends.runtime import HostRuntime, RuntimeFailureError
from deploykit.errors import DeploykitError, VerificationError, summarize
from deploykit.exporting.judge import Judge, Judgement
from deploykit.graph.capture import Capture, functional_graph
from deploykit.graph.normalize import normalize
from deploykit.model.samples import Samples
from deploykit.program import Method, Program
from deploykit.progress import step
from deploykit.recipe import Recipe
from deploykit.target import Target

# Calibrated and judged on one input, a plan looks better than it is.
_MARGIN_DB, _MARGIN_WITHOUT_DATA_DB = 1.0, 3.0


@dataclass(frozen=True)
class Built:
    program: Program
    judgement: Judgement
    layer_precisions: dict[str, float]
    rewrites: Sequence[Rewrite] = ()
    float_regions: Sequence[FloatRegion] = ()
    equalized: Sequence[str] = ()
    cheaper_plan_problem: str | None = None
    embedding_precisions: dict[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()


class ProgramBuilder(ABC):
    """Turns a recipe into a program that has been run and found right."""

    def __init__(
        self,
        captured: Capture,
        samples: Samples,
        judge: Judge,
        target: Target,
        runtime: HostRuntime,
        file: Path,
    ) -> None:
        self._captured, self._samples, self._judge = captured, samples, judge
        self._target, self._runtime, self._file = target, runtime, file
        self._margin_db = _MARGIN_DB if judge.held_out else _MARGIN_WITHOUT_DATA_DB

    def build(self, recipe: Recipe) -> Built:
        if recipe.flow != "stock":
            return self._build(recipe)
        try:
            with step(f"Exporting with the stock flow in {recipe.precision}"):
                program = self._stock_program(recipe.precision)
                return Built(program, self._verify(program), {})
        except DeploykitError:
            raise
        except Exception as error:
            raise VerificationError(
                f"The stock flow fails on this model in {recipe.precision}: {describe(error)}.",
                "Try it in another --precision.",
            ) from error

    @abstractmethod
    def rewritten(self, recipe: Recipe) -> tuple[GraphModule, list[Rewrite]]:
        """A copy of the model's graph after the recipe's rules, and where they applied."""

    @abstractmethod
    def method(self, program: Program) -> Method:
        """What the manifest says about the program."""

    @abstractmethod
    def _build(self, recipe: Recipe) -> Built: ...

    @abstractmethod
    def _stock_program(self, precision: str) -> Program: ...

    @cached_property
    def _graph(self) -> GraphModule:
        return normalize(functional_graph(self._captured))

    def _write(self, program: Program) -> Path:
        self._file.unlink(missing_ok=True)  # The runtime may still have the last one mapped.
        self._file.write_bytes(program.content)
        return self._file

    def _verify(self, program: Program) -> Judgement:
        self._runtime.load(self._write(program))
        return self._judge(lambda call: self._runtime.run([it.numpy() for it in call]))


def describe(error: Exception) -> str:
    if isinstance(error, RuntimeFailureError):
        return f"the runtime cannot run it: {error}"
    return f"it cannot be quantized and lowered ({summarize(error.__cause__ or error)})"
