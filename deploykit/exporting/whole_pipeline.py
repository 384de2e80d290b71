"""The pipeline for a model with named methods, which is verified over whole sequences of calls."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from deploykit.backends.faults import backend_faults
from deploykit.backends.interface import Plan
from deploykit.exporting.built import Built
from deploykit.exporting.pipeline import Pipeline
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.formats.program import Program
from deploykit.formats.recipe import Recipe
from deploykit.frontend.recording import Recording
from deploykit.frontend.recordings import Recordings
from deploykit.frontend.tally import Judgement, Tally
from deploykit.graph.memo import weight_digest
from deploykit.graph.nodes import arguments, aten, constant, is_op
from deploykit.support.errors import BadInputError, VerificationError
from deploykit.support.progress import step
from deploykit.support.tensors import Array

_WITH_WEIGHTS = (aten.linear.default, aten.convolution.default, aten.embedding.default)
Outputs = Sequence[Sequence[Array]]  # Those of each call of one recording.


@dataclass
class WholePipeline(Pipeline):
    recordings: Recordings

    def lower(self, plans: Mapping[str, Plan]) -> Program:
        graphs = {name: self.methods[name].quantized(plan) for name, plan in plans.items()}
        with backend_faults():
            return self.implementation.lower_methods(self.recordings.methods, graphs)

    def _planned_formats(self, recipe: Recipe) -> AllowedFormats:
        formats, users = self._formats(recipe), Counter[str]()
        for method in self.methods.values() if len(self.methods) > 1 else ():
            nodes = method.rewritten(recipe, formats)[0].graph.nodes
            weights = [arguments(node)["weight"] for node in nodes if is_op(node, *_WITH_WEIGHTS)]
            users.update({weight_digest(each) for each in weights if constant(each) is not None})
        shared = frozenset((digest, None) for digest, count in users.items() if count > 1)
        return replace(formats, shared=shared)

    def _formats(self, recipe: Recipe) -> AllowedFormats:
        unsuited = set(self.recordings.methods.whole.avoid) - {recipe.precision}
        return super()._formats(recipe.but(avoid=(*recipe.avoid, *sorted(unsuited))))

    def _verify(self, program: Program) -> Judgement:
        with step("Verifying the written program over whole sequences"):
            return self._judged(self._on_host(program))

    def generated(self, program: Program) -> tuple[Recording, Recording]:
        """Runs drive() on the program. Returns its calls, and the same with eager outputs."""
        with step("Generating with the written program"):
            self.runtime.load(self.write(program))
            own = self.recordings.recorder.driven(self.recordings.sample, self.runtime.run)
            return own, self.recordings.recorder.replayed(own)

    def _on_all_data(self, built: Built) -> Built:
        """In the app, a program that generates gets its own tokens, and not the eager model's."""
        built = super()._on_all_data(built)
        if not (built.passes and self.recordings.generates):
            return built
        try:
            own, eager = self.generated(built.program)
        except BadInputError as error:
            problem = f"on the written program, {error.message.rstrip('.')}"
            return built.also_judged(Judgement(built.judgement.sqnr_db, problem))
        tallies = {name: Tally(method.judge) for name, method in self.methods.items()}
        for number, (call, reference) in enumerate(zip(own, eager, strict=True), start=1):
            label = f"in call {number} ({call.method}) of its own generation"
            tallies[call.method].add(number, label, reference.outputs, call.outputs)
        judgements = {name: tally.judgement() for name, tally in tallies.items()}
        return built.also_judged(self._worst(judgements))

    def _verify_on_arm(self, program: Program, on_host: Judgement) -> Judgement:
        """Emulation is slow, so only the first recording runs there."""
        assert self.on_arm is not None
        _, *others = self._on_host(program)
        return self.on_arm.verify_sequence(
            self.write(program),
            [(call.method, call.inputs) for call in self.recordings.verification[0]],
            list(self.methods) if self.recordings.methods.shares_state else (),
            lambda outputs: self._judged([outputs, *others]),
            on_host,
        )

    def _on_host(self, program: Program) -> list[Outputs]:
        file, outputs = self.write(program), list[Outputs]()
        for calls in self.recordings.verification:
            self.runtime.load(file)
            outputs.append([self.runtime.run(call.inputs, call.method) for call in calls])
        return outputs

    def _judged(self, outputs: Sequence[Outputs]) -> Judgement:
        by_method: dict[str, list[Sequence[Array]]] = defaultdict(list)
        for calls, results in zip(self.recordings.verification, outputs, strict=True):
            for call, result in zip(calls, results, strict=True):
                by_method[call.method].append(result)
        return self._worst(
            {name: it.judge.of_outputs(by_method[name]) for name, it in self.methods.items()}
        )

    def _worst(self, by_method: Mapping[str, Judgement]) -> Judgement:
        worst = min(by_method.values(), key=lambda each: (not each.problem, each.sqnr_db))
        return replace(worst, outputs_db={name: it.sqnr_db for name, it in by_method.items()})

    def _stock(self, precision: NumberFormat) -> Built:
        raise VerificationError(
            "The stock flow exports only a plain forward(), and this model names its methods.",
            "Compare with an earlier export instead, by --baseline.",
        )

    def _refusal(self, problem: str, sqnr_db: float) -> VerificationError:
        return VerificationError(
            f"No artifact was written: even in fp32, {problem}.{self._frozen_attributes()}",
            "Keep all state in tensors from register_buffer(), and nothing random in the methods. "
            "To find the layer at fault, export that method alone, as the forward() of a module.",
        )
