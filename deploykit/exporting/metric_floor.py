"""Finds the fastest plan whose metric keeps its floor, with few calls of evaluate()."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from deploykit.exporting.metric import Evaluator
from deploykit.formats.artifact import Artifact
from deploykit.formats.manifest import USUAL_DROP
from deploykit.formats.number_format import AUTO
from deploykit.formats.options import ExportOptions
from deploykit.formats.recipe import Recipe
from deploykit.frontend.model import Model
from deploykit.support.errors import BadInputError, VerificationError
from deploykit.support.progress import log

# Each 6 dB halves the error. The steps grow, so that even a far goal takes few evaluations.
_STEPS_DB = (6.0, 12.0, 24.0)
_HALVINGS, _FINEST_DB = 3, 2.0


def has_metric_floor(model: Model, options: ExportOptions) -> bool:
    """Without --max-drop, only `auto` has one, and only for an evaluate() that the user wrote."""
    package = str(getattr(model.evaluate, "__module__", "")).partition(".")[0]
    is_the_users = model.evaluate is not None and package != "deploykit"
    return options.max_drop is not None or (is_the_users and options.precision == AUTO)


@dataclass
class MetricFloor:
    max_drop: float | None  # Without it, each metric has its usual allowance.
    evaluator: Evaluator
    build: Callable[[Recipe], Artifact]

    def problem(self, artifact: Artifact) -> str | None:
        """Says why the artifact misses the floor, if it does."""
        try:
            metrics = self.evaluator.metrics(artifact)
        except BadInputError as error:
            if self.max_drop is not None:
                raise
            return error.message.rstrip(".") if self._works_in_fp32 else None
        for name, metric in metrics.items():
            if metric.drop > (metric.usual_allowance if self.max_drop is None else self.max_drop):
                change = f"{name} goes from {metric.eager:.4g} to {metric.exported:.4g}"
                allowed = f"{USUAL_DROP:.0%}" if self.max_drop is None else f"{self.max_drop:g}"
                return f"{change}, which is worse by more than {allowed}"
        return None

    def recipe_that_keeps_it(self, recipe: Recipe) -> Recipe:
        """Plans for ever higher SQNR until the metric holds, and then halves the last step.

        The SQNR only puts plans in order from fast to exact. The metric alone decides between them.
        """
        low, high = self._failing_db(recipe), None
        if low is None:
            return recipe
        for step_db in _STEPS_DB if recipe.flow != "stock" and recipe.precision != "fp32" else ():
            if (reached := self._failing_db(recipe.but(plan_sqnr=low + step_db))) is None:
                high = low + step_db
                break
            low = max(reached, low + step_db)
        if high is None:
            exact = recipe if recipe.flow == "stock" else recipe.but(precision="fp32")
            if problem := self.problem(self.build(exact)):
                raise VerificationError(
                    f"No artifact was written: even in {exact.precision}, {problem}.",
                    "Allow that with --max-drop if it is good enough. Otherwise check that "
                    "evaluate() gives the same result twice, and see `deploykit accuracy`.",
                )
            return exact
        for _ in range(_HALVINGS):
            if high - low > _FINEST_DB:
                middle = (low + high) / 2
                passes = self._failing_db(recipe.but(plan_sqnr=middle)) is None
                low, high = (low, middle) if passes else (middle, high)
        return recipe.but(plan_sqnr=high)

    def _failing_db(self, recipe: Recipe) -> float | None:
        """Returns the SQNR of the recipe's artifact, if that misses the floor."""
        artifact = self.build(recipe)
        problem, reached = self.problem(artifact), artifact.manifest.verification.sqnr_db
        log.info("At %.1f dB, %s", reached, problem or "no metric misses its floor")
        return reached if problem else None

    @cached_property
    def _works_in_fp32(self) -> bool:
        """If it does, then a program on which evaluate() fails is itself at fault."""
        if not self.evaluator.works_on_eager:
            return False
        exact = self.build(Recipe(precision="fp32"))
        try:
            return bool(self.evaluator.metrics(exact))
        except BadInputError:
            return False
