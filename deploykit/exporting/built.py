"""A lowered program, with the plans behind it and how it fared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from deploykit.backends.interface import Plan
from deploykit.exporting.warnings import ExportWarning
from deploykit.formats.manifest import PlanSummary, Rewrite, joined
from deploykit.formats.number_format import AUTO, NumberFormat
from deploykit.formats.program import Program
from deploykit.frontend.tally import Judgement, worse
from deploykit.graph.linear_maps import multiply_adds


@dataclass(frozen=True)
class Built:
    program: Program
    judgement: Judgement
    plans: Mapping[str, Plan] = field(default_factory=dict)  # By method. The stock flow has none.
    rewrites: Sequence[Rewrite] = ()
    warnings: Sequence[ExportWarning] = ()
    fallback: str | None = None  # Why a plainer recipe was used, if one was.
    samples_run: int = 0  # So many of the user's samples ran on the file.
    # If it failed only on the rest of the data, this is its SQNR in the calls that steer plans.
    steering_db: float | None = None

    @property
    def size_bytes(self) -> int:
        return len(self.program.content)

    @property
    def weight_bytes(self) -> float:
        return sum(plan.weight_bytes for plan in self.plans.values())

    @property
    def passes(self) -> bool:
        return self.judgement.problem is None

    @property
    def is_the_models_own(self) -> bool:
        return any(plan.is_the_models_own for plan in self.plans.values())

    @property
    def formats(self) -> set[NumberFormat]:
        return {each for plan in self.plans.values() for each in plan.precisions.values()}

    @property
    def summary(self) -> PlanSummary:
        """That of one call of each method."""
        return joined([(plan.summary, multiply_adds(plan.graph)) for plan in self.plans.values()])

    def also_judged(self, on_more_data: Judgement) -> "Built":
        """Adds how a file that has passed so far fared on calls that did not steer its plan."""
        steering_db = self.judgement.sqnr_db if on_more_data.problem else None
        judgement = worse(self.judgement, on_more_data)
        return replace(self, judgement=judgement, steering_db=steering_db)

    def precision(self, asked: str) -> str:
        """What the manifest calls it: the precision that was asked for, unless it got another."""
        used = list(self.summary.layer_precisions)
        if asked in self.summary.embedding_precisions.values() and asked == NumberFormat.INT4:
            return asked
        is_own = self.is_the_models_own
        if (
            asked != AUTO
            and asked not in used
            and (is_own or used == ["fp32"] or asked == NumberFormat.INT4)
        ):
            return next((name for name in used if name != "fp32"), "fp32")
        return asked
