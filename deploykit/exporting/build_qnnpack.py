"""The QNNPACK pipeline: rewrite, quantize what has a fast kernel, give up layers until right."""

from typing import Any

import numpy as np
from torch.fx import GraphModule, Node

from deploykit.artifact import FloatRegion, Rewrite
from deploykit.backends.qnnpack import kernels
from deploykit.backends.qnnpack.lower import lower, operators_of
from deploykit.backends.qnnpack.quantize import (
    Layers,
    default_qconfig,
    is_dynamic,
    precision_of,
    quantized,
)
from deploykit.backends.qnnpack.sensitivity import solo_sqnr_db
from deploykit.backends.qnnpack.stock import stock_program
from deploykit.backends.qnnpack.translate import has_int8_form
from deploykit.backends.qnnpack.wishes import wishes_of
from deploykit.errors import DeploykitError, VerificationError
from deploykit.exporting.build import Built, ProgramBuilder, describe
from deploykit.graph.linear_maps import LinearMap, multiply_add_shares
from deploykit.graph.nodes import label, origin
from deploykit.program import Method, Program
from deploykit.progress import step
from deploykit.recipe import Recipe
from deploykit.rulebook.rewrite import rewrite
from deploykit.rulebook.rule import Context, rules_of
from deploykit.tensors import TensorSpec

_REMEDY = "Lower --min-sqnr if that accuracy is enough, or use --backend xnnpack."


class QnnpackBuilder(ProgramBuilder):
    def rewritten(self, recipe: Recipe) -> tuple[GraphModule, list[Rewrite]]:
        context = Context.for_qnnpack(recipe.precision)
        with step("Rewriting"):
            return rewrite(self._graph, rules_of(recipe, "qnnpack"), context)

    def method(self, program: Program) -> Method:
        """A .ptl declares no shapes, so these are the largest that verification saw."""
        outputs = [
            TensorSpec(
                name="",
                dtype=calls[0].dtype.name,
                shape=np.max([it.shape for it in calls], 0).astype(int).tolist(),
                dynamic=len({it.shape for it in calls}) > 1,
            )
            for calls in zip(*self._judge.references, strict=True)
        ]
        inputs = tuple(self._samples.specs)
        return Method("forward", inputs, tuple(outputs), operators_of(program.content), (), ())

    def _stock_program(self, precision: str) -> Program:
        return Program(stock_program(self._captured.model, precision, self._samples.calibration()))

    def _build(self, recipe: Recipe) -> Built:
        try:
            built = self._attempt(recipe)
        except DeploykitError:
            raise
        except Exception as error:
            raise VerificationError(
                f"No artifact was written: {describe(error)}.", _REMEDY
            ) from error
        if built.judgement.problem:
            raise VerificationError(f"No artifact was written: {built.judgement.problem}.", _REMEDY)
        return built

    def _attempt(self, recipe: Recipe) -> Built:
        module, rewrites = self.rewritten(recipe)
        layers, reasons = self._candidates(module, recipe.precision)
        with step("Quantizing"):
            holds = self._holds(module, layers)
        if not holds:
            with step("Finding the layers that must stay in float"):
                layers = self._robust_layers(module, layers, reasons)
        with step("Verifying the written program"):
            result = quantized(module, layers, self._samples.calibration())
            program = Program(lower(result, self._captured.model.signature.example))
            judgement = self._verify(program)
        regions = {label(node): reason for node, reason in reasons.items()}
        return Built(
            program,
            judgement,
            multiply_add_shares({it: precision_of(layers.get(it)) for it in module.graph.nodes}),
            rewrites,
            [
                FloatRegion(module=name, precision="fp32", reason=reason)
                for name, reason in regions.items()
            ],
        )

    def _candidates(self, module: GraphModule, precision: str) -> tuple[Layers, dict[Node, str]]:
        """The layers to quantize, and why other nodes are left alone."""
        wishes = wishes_of(self._captured.model)
        layers: dict[Node, Any] = {}
        reasons: dict[Node, str] = {}
        for node in module.graph.nodes if precision != "fp32" else ():
            layer, place = LinearMap.of(node), origin(node)
            if layer is None:
                if precision != "int8-dynamic" and kernels.is_slow_in_int8(node):
                    reasons[node] = "its int8 kernel is slower on ARM"
                continue
            usual = default_qconfig(layer, dynamic=precision == "int8-dynamic")
            wanted = usual and wishes.qconfig(place.module if place else "", usual)
            if not (usual and has_int8_form(node)):
                continue
            if wanted is None:
                reasons[node] = "the model's stubs or qconfig leave it out"
            elif layer.is_depthwise and kernels.is_slow_in_int8(node):
                reasons[node] = "its int8 kernel is slower on ARM"
            else:
                layers[node] = usual if is_dynamic(usual) else wanted
        return layers, reasons

    def _holds(self, module: GraphModule, layers: Layers) -> bool:
        result = quantized(module, layers, self._samples.calibration())
        return not self._judge.of_module(result, self._margin_db, hasty=True).problem

    def _robust_layers(
        self, module: GraphModule, layers: Layers, reasons: dict[Node, str]
    ) -> Layers:
        """The most layers that hold, found by halving from the least sensitive one up."""
        alone = solo_sqnr_db(module, layers, self._judge.calls[0])
        ranked = sorted(layers, key=lambda it: -alone[it])
        good, bad = 0, len(ranked)
        while bad - good > 1:
            middle = (good + bad) // 2
            if self._holds(module, {it: layers[it] for it in ranked[:middle]}):
                good = middle
            else:
                bad = middle
        reasons |= {it: f"in int8, it alone leaves {alone[it]:.0f} dB" for it in ranked[good:]}
        return {it: layers[it] for it in ranked[:good]}
