"""The first stages of the pipeline for one method: rewrite, plan and quantize."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain

from torch.fx import GraphModule

from deploykit.backends.interface import Implementation, Ladder, Plan, PlanSpace
from deploykit.formats.manifest import Rewrite
from deploykit.formats.number_format import AllowedFormats
from deploykit.formats.plan import MethodPlan, PlanMismatchError
from deploykit.formats.recipe import Recipe
from deploykit.frontend.capture import capture
from deploykit.frontend.shapes import with_shapes
from deploykit.frontend.structure import Tensors
from deploykit.graph.builder import copy_module
from deploykit.graph.counted.limits import Limits, max_candidates
from deploykit.graph.selecting import without_outputs
from deploykit.rules.rulebook.rewrite import rewrite
from deploykit.rules.rulebook.rule import Rule, rules_of
from deploykit.support.progress import step
from deploykit.verification.judge import Judge

Shapes = tuple[tuple[int, ...], ...]

# Ordinary rounding in float32 leaves over 100 dB. Below this, digits have cancelled, and an unseen
# input may lose more of them.
_HARMLESS_DB = 80.0


class MethodPlanner:
    def __init__(
        self,
        backend: str,
        implementation: Implementation,
        judge: Judge,
        typical: Tensors | None,
        limits: Limits,
    ) -> None:
        """Rules and plans are costed at the sizes of the `typical` call, or else the example's."""
        self._backend, self._implementation, self.judge = backend, implementation, judge
        self._limits = limits
        self._example = implementation.captured.model.signature.example
        self.shapes = _shapes(typical or self._example)
        self._traced = cache(self._trace)
        # Searches that differ only in their limits share both forms of the graph and their plans.
        self._rewritten, self._space = lru_cache(2)(self._rewrite), lru_cache(2)(self._make_space)

    @property
    def implementation(self) -> Implementation:
        return self._traced(self.shapes)[0]

    @property
    def graph(self) -> GraphModule:
        return self.implementation.graph_within(self._limits)

    @property
    def max_candidates(self) -> int | None:
        return max_candidates(self.graph, self._limits)

    def trace_at(self, shapes: Shapes) -> None:
        """Takes the sizes of a stored plan in place of those that today's data has."""
        bounds = self._implementation.captured.shapes
        least, most = (list(chain.from_iterable(bounds.at(end))) for end in (0, 1))
        sizes = zip(least, chain.from_iterable(shapes), most, strict=False)
        ranks_differ = list(map(len, shapes)) != list(map(len, self.shapes))
        if ranks_differ or not all(low <= size <= high for low, size, high in sizes):
            raise PlanMismatchError(f"it is for inputs of the shapes {list(map(list, shapes))}")
        self.shapes = shapes

    def rewritten(
        self, recipe: Recipe, formats: AllowedFormats
    ) -> tuple[GraphModule, list[Rewrite]]:
        """The method's graph after the recipe's rules, and where they applied."""
        rules = tuple(rules_of(recipe, self._backend))
        return self._rewritten(self.shapes, rules, replace(formats, shared=frozenset()))

    def space(self, recipe: Recipe, formats: AllowedFormats) -> PlanSpace:
        planned = frozenset(rule.name for rule in rules_of(recipe, self._backend) if rule.planned)
        return self._space(self.rewritten(recipe, formats)[0], formats, planned)

    def ladders(
        self, recipe: Recipe, formats: AllowedFormats, need_db: float, priced: AllowedFormats
    ) -> Iterator[Iterator[Sequence[Plan]]]:
        """Yields the rewritten graph's ladders, then those without the rules that round worse."""
        yield self.space(recipe, formats).ladders(need_db, priced)
        applied = {each.rule for each in self.rewritten(recipe, formats)[1]}
        rules = rules_of(recipe, self._backend)
        names = tuple(it.name for it in rules if it.may_round_worse and it.name in applied)
        if names and not formats.only_fp32:
            space = self.space(recipe.without(names), formats)
            yield (_marked(ladder, names) for ladder in space.ladders(need_db, priced))

    def replay(self, recipe: Recipe, formats: AllowedFormats, stored: MethodPlan) -> Plan:
        space = self.space(recipe.without(stored.without_rules), formats)
        return replace(space.replay(stored.model_copy(update={"without_rules": ()})), stored=stored)

    def quantized(self, plan: Plan) -> GraphModule:
        """Applies a plan, without the outputs that were added only to plan with."""
        own, planned = (len(judge.names) for judge in (self.judge, self._traced(self.shapes)[2]))
        return without_outputs(plan.quantize(), slice(own, planned))

    def _trace(self, shapes: Shapes) -> tuple[Implementation, GraphModule, Judge]:
        """Also returns the graph and the judge to plan with."""
        implementation = self._implementation
        if shapes != _shapes(self._example):
            captured = capture(implementation.captured.model, with_shapes(self._example, shapes))
            implementation = replace(implementation, captured=captured)
        return implementation, *self.judge.for_planning(implementation.graph_within(self._limits))

    def _rewrite(
        self, shapes: Shapes, rules: Sequence[Rule], formats: AllowedFormats
    ) -> tuple[GraphModule, list[Rewrite]]:
        with step("Rewriting"):
            implementation, graph, judge = self._traced(shapes)
            context = implementation.rule_context(formats)
            module, applied = rewrite(graph, rules, context)
            exact = [rule for rule in rules if not rule.approximate]
            is_exact = {each.rule for each in applied} <= {rule.name for rule in exact}
            if is_exact or _is_as_good(judge, module, graph):
                return module, applied
            return rewrite(graph, exact, context)

    def _make_space(
        self, graph: GraphModule, formats: AllowedFormats, rules: Collection[str]
    ) -> PlanSpace:
        implementation, _, judge = self._traced(self.shapes)
        return implementation.plan_space(copy_module(graph), formats, judge, rules)


def _marked(ladder: Sequence[Plan], without_rules: tuple[str, ...]) -> Ladder:
    def mark(rung: int) -> Plan:
        stored = ladder[rung].stored.model_copy(update={"without_rules": without_rules})
        return replace(ladder[rung], stored=stored)

    return Ladder(len(ladder), mark)


def _is_as_good(judge: Judge, rewritten: GraphModule, original: GraphModule) -> bool:
    reached = judge.simulated(rewritten, hasty=False)
    if not reached.problem and reached.sqnr_db >= _HARMLESS_DB:
        return True
    return reached.sqnr_db >= judge.simulated(original, hasty=False).sqnr_db


def _shapes(call: Tensors) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in call)
