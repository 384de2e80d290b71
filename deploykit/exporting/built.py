"""One trial: a lowered program, with the plans behind it and how it fared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from deploykit.backends.interface import Plan
from deploykit.exporting.warnings import ExportWarning
from deploykit.formats.evidence import Evidence
from deploykit.formats.manifest import PlanSummary, Rewrite, joined
from deploykit.formats.number_format import AUTO, NumberFormat
from deploykit.formats.plan import StoredPlan
from deploykit.formats.program import Program
from deploykit.graph.linear_maps import multiply_adds
from deploykit.verification.data import MethodCall
from deploykit.verification.verifier import Generation, Judgements


@dataclass(frozen=True)
class Built:
    program: Program
    plans: Mapping[str, Plan] = field(default_factory=dict)  # By method. The stock flow has none.
    judgements: Judgements = field(default_factory=dict)  # A file that is too large has none.
    problem: str | None = None
    misses: Mapping[str, float | None] = field(default_factory=dict)  # As the search reads them.
    is_wrong: bool = False  # Whether it fails by so much that the backend must be at fault.
    failed_on_arm: Sequence[MethodCall] = ()  # The calls, if only ARM code missed a floor.
    evidence: Sequence[Evidence] = ()
    samples_run: int = 0  # So many of the user's samples ran on the file.
    generation: Generation | None = None
    warnings: Sequence[ExportWarning] = ()
    # The rest is known once the search has ended.
    stored: StoredPlan | None = None
    rewrites: Sequence[Rewrite] = ()
    limits: Mapping[str, str | None] = field(default_factory=dict)  # Why no cheaper plan served.
    fallback: str | None = None  # Why a plainer recipe was used, if one was.

    @property
    def size_bytes(self) -> int:
        return len(self.program.content)

    @property
    def sqnr_db(self) -> float:
        return min(each.sqnr_db for each in self.judgements.values())

    @property
    def is_the_models_own(self) -> bool:
        return any(plan.is_the_models_own for plan in self.plans.values())

    @property
    def formats(self) -> set[NumberFormat]:
        return {each for plan in self.plans.values() for each in plan.precisions.values()}

    @cached_property
    def summaries(self) -> dict[str, PlanSummary]:
        return {
            name: plan.summarize().model_copy(
                update={"cheaper_plan_problem": self.limits.get(name)}
            )
            for name, plan in self.plans.items()
        }

    @property
    def summary(self) -> PlanSummary:
        """Combines the methods' summaries, weighted by the multiply-adds of one call of each."""
        work = (multiply_adds(plan.graph) for plan in self.plans.values())
        return joined(list(zip(self.summaries.values(), work, strict=True)))

    def judged(self, more: Judgements) -> "Built":
        """Adds how the file fared on further calls, and blames the methods that fail."""
        both = {name: self.judgements.get(name, new).and_also(new) for name, new in more.items()}
        judgements = {**self.judgements, **both}
        worst = min(judgements.values(), key=lambda each: each.headroom_db)
        misses = {name: -each.headroom_db for name, each in judgements.items() if each.problem}
        return replace(self, judgements=judgements, problem=worst.problem, misses=misses)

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
