"""The way from a captured model to a verified program: rewrite, plan, quantize, lower, verify."""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from pathlib import Path

from torch.fx import GraphModule

from deploykit.backends.faults import BackendFaultError, backend_faults
from deploykit.backends.interface import Implementation, Plan, PlanSearch
from deploykit.backends.runtime import HostRuntime, RuntimeFailureError
from deploykit.exporting.blame import first_wrong_layer
from deploykit.exporting.built import Built
from deploykit.exporting.method_planner import MethodPlanner
from deploykit.exporting.on_arm import ArmVerifier, UnverifiableError
from deploykit.exporting.size_limit import within_size
from deploykit.exporting.warnings import ExportWarning
from deploykit.formats.backend import Backend
from deploykit.formats.manifest import NOT_ON_ARM, Rewrite
from deploykit.formats.number_format import AUTO, AllowedFormats, NumberFormat
from deploykit.formats.options import ExportOptions
from deploykit.formats.program import Program
from deploykit.formats.recipe import Recipe
from deploykit.frontend.attribute_state import listed
from deploykit.frontend.judge import Judge
from deploykit.frontend.tally import Judgement, Tally, worse
from deploykit.support.accuracy import MAX_SQNR_DB, is_only_nan
from deploykit.support.errors import VerificationError
from deploykit.support.progress import log, step
from deploykit.support.tensors import Array

# A plan must pass by a margin, which covers what differs between its simulation, the device and
# unseen inputs. Calibrated and judged on one input, a plan looks better than it is.
_MARGIN_DB, _MARGIN_WITHOUT_DATA_DB = 1.0, 3.0
# Without data, `auto` must not depend on which layers the placeholder happens to spare. MiniLM
# keeps 8 dB less on real sentences than on random tokens.
_AUTO_MARGIN_WITHOUT_DATA_DB = 10.0
_NEAR_MISS_DB, _RETRIES_DB = 6.0, (1.0, 2.0, 4.0)
# A plan that fails on other samples than it was made for gets safer faster, and ends in fp32.
_RETRIES_FOR_ALL_DATA_DB = (1.0, 3.0, 9.0, MAX_SQNR_DB)
_USABLE_DB = 10.0

_PlansSearch = Callable[[float], Mapping[str, Plan]]  # Takes a margin, and plans every method.


@dataclass
class Pipeline:
    backend: Backend
    methods: Mapping[str, MethodPlanner]
    runtime: HostRuntime
    scratch: Path
    on_arm: ArmVerifier | None  # A plan for the host runs nowhere else.
    options: ExportOptions
    barred: Collection[NumberFormat]  # The formats that `auto` could not verify.

    @property
    def implementation(self) -> Implementation:
        return next(iter(self.methods.values())).implementation

    @property
    def judge(self) -> Judge:
        return next(iter(self.methods.values())).judge

    def build(self, recipe: Recipe) -> Built:
        """Where the backend mishandles a graph, plainer ones are tried, with a warning."""
        if recipe.flow == "stock":
            return self._stock(NumberFormat(recipe.precision))
        problems: list[str] = []
        tried, fp32_failed, reached_db = set(), False, -MAX_SQNR_DB
        for concession, attempt in _plainer_recipes(recipe).items():
            choices = (self._formats(attempt), attempt.rewrite)
            if choices in tried or (fp32_failed and (attempt.rewrite or not choices[0].only_fp32)):
                continue
            tried.add(choices)
            try:
                built = self._attempt(attempt)
            except BackendFaultError as fault:
                log.debug("The attempt failed", exc_info=True)
                problems.append(_describe(fault))
                continue
            except (IndexError, RuntimeError):
                self._require_sound_data()
                raise
            if built.judgement.problem is None:
                said = [f"Exported {concession}, because otherwise {why}." for why in problems]
                fallback, got = next(iter(said), None), built.precision(recipe.precision)
                if built.is_the_models_own and got not in (recipe.precision, "fp32"):
                    said.append(
                        f"The model is already quantized, so it is {got}, not {recipe.precision}."
                    )
                warnings = [*map(ExportWarning, said[:1]), *built.warnings]
                return replace(built, warnings=warnings, fallback=fallback)
            problems.append(built.judgement.problem)
            reached_db = built.judgement.sqnr_db
            fp32_failed = set(built.summary.layer_precisions) == {"fp32"}
        raise self._refusal(problems[-1], reached_db)

    def rewrites(self, recipe: Recipe) -> list[Rewrite]:
        """Where the recipe's rules apply, in all methods."""
        found: dict[str, Rewrite] = {}
        for method in self.methods.values():
            for each in method.rewritten(recipe, self._formats(recipe))[1]:
                modules = (*found.get(each.rule, each).modules, *each.modules)
                found[each.rule] = each.model_copy(
                    update={"modules": tuple(dict.fromkeys(modules))}
                )
        return list(found.values())

    def write(self, program: Program) -> Path:
        file = self.scratch / self.backend.program_file
        file.unlink(missing_ok=True)  # The runtime may still have the last one mapped.
        file.write_bytes(program.content)
        return file

    def _formats(self, recipe: Recipe) -> AllowedFormats:
        features = self.implementation.target.arm_features
        avoid = (*recipe.avoid, *(self.barred if recipe.precision == AUTO else ()))
        return self.backend.allowed_formats(recipe.precision, features, avoid)

    def _require_sound_data(self) -> None:
        """A sample that the eager model itself fails on is bad input, and no bug of ours."""
        for stream in self.judge.schedule.streams():
            deque(stream, maxlen=0)

    def _planned_formats(self, recipe: Recipe) -> AllowedFormats:
        return self._formats(recipe)

    def _attempt(self, recipe: Recipe) -> Built:
        formats = self._planned_formats(recipe)
        blind_db = _MARGIN_WITHOUT_DATA_DB if formats.named else _AUTO_MARGIN_WITHOUT_DATA_DB
        margin_db = _MARGIN_DB if self.judge.schedule.held_out else blind_db

        @cache
        def search_at(byte_price: float) -> _PlansSearch:
            return self._search(recipe, replace(formats, byte_price=byte_price))

        def weight_bytes(byte_price: float) -> float:
            return sum(plan.weight_bytes for plan in search_at(byte_price)(margin_db).values())

        def build(byte_price: float) -> Built:
            return self._passing(search_at(byte_price), margin_db, formats)

        limit = self.options.max_size_mb
        built = build(0.0) if limit is None else within_size(limit, weight_bytes, build)
        return replace(built, rewrites=self.rewrites(recipe))

    def _search(self, recipe: Recipe, formats: AllowedFormats) -> _PlansSearch:
        """Methods are planned in turn, and each keeps the bits of weights that it shares."""

        @cache
        def search(name: str, shared: frozenset[tuple[str, int | None]]) -> PlanSearch:
            return self.methods[name].search(recipe, replace(formats, shared=shared))

        @cache
        def plans(margin_db: float) -> dict[str, Plan]:
            shared, found = dict(formats.shared), dict[str, Plan]()
            for name in self.methods:
                if len(self.methods) > 1:
                    log.info("Planning %s", name)
                found[name] = search(name, frozenset(shared.items()))(margin_db)
                own = found[name].weight_bits
                shared = {digest: bits or own.get(digest) for digest, bits in shared.items()}
            return found

        return plans

    def _passing(self, search: _PlansSearch, margin_db: float, formats: AllowedFormats) -> Built:
        """The file can fall short of its simulation, and on samples that did not steer its plan."""
        built, floor_db = self._lowered(search(margin_db), formats), self.judge.min_sqnr_db
        near_misses, wider = iter(_RETRIES_DB), iter(_RETRIES_FOR_ALL_DATA_DB)
        while built.judgement.problem:
            missed_db = max(0.0, floor_db - built.judgement.sqnr_db)
            if built.steering_db is not None:
                log.info("Planning again, because %s", built.judgement.problem)
                margin_db, extra_db = max(margin_db, built.steering_db - floor_db), next(wider, 0)
            else:  # A near miss must cost only a little speed.
                extra_db = next(near_misses, 0) if missed_db <= _NEAR_MISS_DB else 0
            if not extra_db:
                break
            safer = search(margin_db := margin_db + missed_db + extra_db)
            if any(safer[name].precisions != built.plans[name].precisions for name in safer):
                built = self._lowered(safer, formats)
        return built

    def lower(self, plans: Mapping[str, Plan]) -> Program:
        ((name, plan),) = plans.items()
        graph = self.methods[name].quantized(plan)
        with backend_faults():
            return self.implementation.lower(graph)

    def _lowered(self, plans: Mapping[str, Plan], formats: AllowedFormats) -> Built:
        with step(f"Lowering to {self.backend.title}"):
            program = self.lower(plans)
        on_host = self._verify(program)
        built = self._on_all_data(Built(program, on_host, plans))
        if not (self.on_arm and built.passes and NumberFormat.FP16 in built.formats):
            return built
        try:
            judgement = worse(self._verify_on_arm(program, on_host), built.judgement)
        except UnverifiableError as error:
            if not formats.named:
                raise BackendFaultError(f"its fp16 cannot be verified on ARM ({error})") from error
            said = "The fp16 layers were verified on this computer only, and ARM is less exact."
            return replace(built, warnings=[ExportWarning(f"{said} {error}", NOT_ON_ARM)])
        return replace(built, judgement=judgement)

    def _verify_on_arm(self, program: Program, on_host: Judgement) -> Judgement:
        assert self.on_arm is not None
        return self.on_arm.verify(self.write(program), self.judge, self.runtime, on_host)

    def _on_all_data(self, built: Built) -> Built:
        """Runs a file that has passed so far on all of the user's data."""
        if not built.passes:
            return built
        tallies = {name: Tally(method.judge) for name, method in self.methods.items()}
        file, samples, numbers = self.write(built.program), set[object](), count(1)
        with step("Running it on all of the data") as note:
            for stream in self.judge.schedule.streams():
                self.runtime.load(file)
                for call, number in zip(stream, numbers, strict=False):
                    note(f"call {number}")
                    outputs = self.runtime.run(call.inputs, call.method)
                    if not any(map(is_only_nan, call.references)):
                        tallies[call.method].add(number, call.label, call.references, outputs)
                        samples.add(call.sample)
        judgement = self._worst({name: tally.judgement() for name, tally in tallies.items()})
        return replace(built.also_judged(judgement), samples_run=len(samples - {None}))

    def _worst(self, by_method: Mapping[str, Judgement]) -> Judgement:
        return by_method["forward"]

    def _stock(self, precision: NumberFormat) -> Built:
        try:
            with step(f"Exporting with the stock flow in {precision}"), backend_faults():
                calibration = self.judge.samples.calibration()
                program = self.implementation.stock_program(precision, calibration)
            return self._on_all_data(Built(program, self._verify(program)))
        except BackendFaultError as error:
            raise VerificationError(
                f"The stock flow fails on this model in {precision}: {_describe(error)}.",
                "Try it in another --precision.",
            ) from error

    def _verify(self, program: Program) -> Judgement:
        with step("Verifying the written program"):
            self.runtime.load(self.write(program))
            return self.judge(self.runtime.run)

    def _refusal(self, problem: str, sqnr_db: float) -> VerificationError:
        call = self.judge.calls[0]

        def execute(graph: GraphModule) -> Sequence[Array] | None:
            in_fp32 = self.implementation.plan_search(graph, AllowedFormats(), self.judge)(0)
            with suppress(BackendFaultError):
                with backend_faults():
                    program = self.implementation.lower(in_fp32.quantize())
                self.runtime.load(self.write(program))
                return self.runtime.run(call)
            return None

        with step("Finding the layer at fault"):
            layer = first_wrong_layer(
                self.implementation.graph, call, self.judge.min_sqnr_db, execute
            )
        # No lower floor helps a program that does not run, or whose output is mere noise.
        lower = "Lower --min-sqnr if that accuracy is enough. " if sqnr_db > _USABLE_DB else ""
        return VerificationError(
            f"No artifact was written: even in fp32, {problem}."
            + (f" The fault starts at {layer}." if layer else self._frozen_attributes()),
            lower
            + ("Replace that layer, or move it out of the model. " if layer else "")
            + "A model that is random or keeps state outside buffers cannot match.",
        )

    def _frozen_attributes(self) -> str:
        changing = self.implementation.captured.model.attribute_state.changing
        return f" The model changes {listed(changing)}, and a program cannot." if changing else ""


def _plainer_recipes(recipe: Recipe) -> dict[str, Recipe]:
    """The recipe and ever plainer ones, each under the words for what it gives up."""
    unusual = [each for each in NumberFormat if each not in (NumberFormat.FP32, NumberFormat.INT8)]
    mixes = recipe.precision in (AUTO, NumberFormat.INT8)
    return {
        "": recipe,
        "in int8 and fp32 alone": recipe.but(avoid=(*recipe.avoid, *unusual)) if mixes else recipe,
        "without rewrites": recipe.but(rewrite=False),
        "in fp32": recipe.but(precision="fp32"),
        "in fp32 and without rewrites": recipe.but(precision="fp32", rewrite=False),
    }


def _describe(fault: BackendFaultError) -> str:
    is_runtime = isinstance(fault, RuntimeFailureError)
    return f"the runtime cannot run it: {fault}" if is_runtime else str(fault)
