"""The XNNPACK pipeline: rewrite, legalize, choose precisions, lower, verify."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from torch.fx import GraphModule

from deploykit.artifact import Rewrite
from deploykit.backends.xnnpack.cost import Cpu
from deploykit.backends.xnnpack.embeddings import shrink_embeddings
from deploykit.backends.xnnpack.equalize import equalize
from deploykit.backends.xnnpack.legalize import legalize, limit_table_fusion
from deploykit.backends.xnnpack.lower import lower
from deploykit.backends.xnnpack.modes import Mode, allowed_modes
from deploykit.backends.xnnpack.planner import Planner
from deploykit.backends.xnnpack.ranges import calibrate
from deploykit.backends.xnnpack.stock import stock_program
from deploykit.errors import DeploykitError, VerificationError
from deploykit.exporting.blame import first_wrong_layer
from deploykit.exporting.build import Built, ProgramBuilder, describe
from deploykit.exporting.judge import Judgement
from deploykit.exporting.precision import PrecisionSearch
from deploykit.program import Method, Program, read_method
from deploykit.progress import log, step
from deploykit.recipe import Recipe
from deploykit.rulebook.rewrite import rewrite
from deploykit.rulebook.rule import Context, rules_of
from deploykit.tensors import Array

_NEAR_MISS_DB = 6.0
_EMBEDDING_MARGIN_DB = 10.0
_GELU_SUBSTITUTION_DB = 45.0  # Up to this floor, erf may stand in for GELU's tanh form.


class XnnpackBuilder(ProgramBuilder):
    def rewritten(self, recipe: Recipe) -> tuple[GraphModule, list[Rewrite]]:
        context = Context.of(self._cpu, *self._modes(recipe))
        with step("Rewriting"):
            return rewrite(self._graph, rules_of(recipe), context)

    def method(self, program: Program) -> Method:
        return read_method(self._write(program))

    def _stock_program(self, precision: str) -> Program:
        return stock_program(self._captured.model, precision, self._samples.calibration())

    def _build(self, recipe: Recipe) -> Built:
        """Where ExecuTorch mishandles a graph, plainer ones are tried, with a warning."""
        problems, fp32_failed = [], False
        for attempt, concession in _attempts(recipe):
            if fp32_failed and (attempt.rewrite or attempt.precision != "fp32"):
                continue
            try:
                built = self._attempt(attempt)
            except DeploykitError:
                raise
            except Exception as error:
                log.debug("The attempt failed", exc_info=True)
                problems.append(describe(error))
                continue
            if built.judgement.problem is None:
                warning = (
                    f"Exported {concession}, because otherwise {problems[0]}." if problems else None
                )
                return replace(built, warnings=[warning] if warning else [])
            problems.append(built.judgement.problem)
            fp32_failed = set(built.layer_precisions) == {"fp32"}
        raise self._refusal(problems[-1])

    @cached_property
    def _cpu(self) -> Cpu:
        return Cpu.of(self._target)

    def _modes(self, recipe: Recipe) -> tuple[set[Mode], Mode | None]:
        """Those that are allowed, and the one that the user named."""
        modes = allowed_modes(recipe.precision, recipe.avoid, has_fp16=self._cpu.has_fp16)
        return modes, None if recipe.precision == "auto" else Mode(recipe.precision)

    def _attempt(self, recipe: Recipe) -> Built:
        modes, named = self._modes(recipe)
        module, rewrites = self.rewritten(recipe)
        exact = modes == {Mode.FP32} or self._judge.min_sqnr_db > _GELU_SUBSTITUTION_DB
        module = legalize(module, exact_gelu=exact)
        if modes == {Mode.FP32}:
            return Built(*self._lower_and_judge(module), {Mode.FP32.value: 1.0}, rewrites)
        module, embeddings = self._with_small_embeddings(module, modes)
        if Mode.INT8 in modes:
            module = limit_table_fusion(module)
        margin = self._margin_db
        search, equalized = self._search(module, modes, named), list[str]()
        if modes - {Mode.FP32, Mode.FP16} and search.judge_cheapest(margin).problem:
            with step("Evening out outlier channels"):
                module, equalized = equalize(module, self._samples.calibration())
            search = self._search(module, modes, named) if equalized else search
        choice = search.choose(margin)
        program, judgement = self._lower_and_judge(choice.module)
        if judgement.problem and judgement.sqnr_db > self._judge.min_sqnr_db - _NEAR_MISS_DB:
            safer = search.choose(margin + _NEAR_MISS_DB)
            if safer.plan != choice.plan:
                choice, (program, judgement) = safer, self._lower_and_judge(safer.module)
        return Built(
            program,
            judgement,
            choice.layer_precisions(),
            rewrites=rewrites,
            float_regions=choice.float_regions,
            cheaper_plan_problem=choice.cheaper_plan_problem,
            equalized=equalized,
            embedding_precisions=embeddings,
        )

    def _with_small_embeddings(
        self, module: GraphModule, modes: set[Mode]
    ) -> tuple[GraphModule, dict[str, str]]:
        """In the smallest format that leaves most of the allowed error to the layers."""
        int8 = any(it.has_int8_weights for it in modes)
        for mode in (Mode.INT8, Mode.FP16) if int8 else (Mode.FP16,):
            smaller, tables = shrink_embeddings(module, mode)
            if not tables:
                break
            if not self._judge.of_module(smaller, _EMBEDDING_MARGIN_DB, hasty=True).problem:
                return smaller, dict.fromkeys(tables, mode.value)
        return module, {}

    def _search(self, module: GraphModule, modes: set[Mode], named: Mode | None) -> PrecisionSearch:
        with step("Calibrating"):
            ranges = calibrate(module, self._samples.calibration())
        return PrecisionSearch(
            module, ranges, Planner(module, ranges, self._cpu, modes, named), self._judge
        )

    def _lower_and_judge(self, module: GraphModule) -> tuple[Program, Judgement]:
        with step("Lowering to XNNPACK"):
            program = self._lower(module)
        with step("Verifying the written program"):
            return program, self._verify(program)

    def _lower(self, module: GraphModule) -> Program:
        model = self._captured.model
        return lower(module, model.signature.example, model.dynamic_shapes)

    def _refusal(self, problem: str) -> VerificationError:
        call, floor = self._judge.calls[0], self._judge.min_sqnr_db

        def execute(module: GraphModule) -> Sequence[Array] | None:
            try:
                self._runtime.load(self._write(self._lower(legalize(module, exact_gelu=True))))
                return self._runtime.run([it.numpy() for it in call])
            except Exception:
                return None

        with step("Finding the layer at fault"):
            layer = first_wrong_layer(self._graph, call, floor, execute)
        return VerificationError(
            f"No artifact was written: even in fp32, {problem}. The fault starts at {layer}.",
            "Lower --min-sqnr if that accuracy is enough; otherwise replace that layer, or move it "
            "out of the model. A model that is random or keeps state outside buffers cannot match.",
        )


def _attempts(recipe: Recipe) -> Iterator[tuple[Recipe, str]]:
    plainer = [
        (recipe, ""),
        (
            recipe.but(avoid=("fp16", "int8-dynamic"))
            if recipe.precision in ("auto", "int8")
            else recipe,
            "without fp16 and dynamic int8",
        ),
        (recipe.but(rewrite=False), "without rewrites"),
        (recipe.but(precision="fp32"), "in fp32"),
        (recipe.but(precision="fp32", rewrite=False), "in fp32 and without rewrites"),
    ]
    seen = set()
    for attempt, concession in plainer:
        if attempt not in seen:
            seen.add(attempt)
            yield attempt, concession
