"""Shows where accuracy is lost: runs the exported program with every layer as an output."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Interpreter, Node

from deploykit.backends.interface import Plan
from deploykit.exporting.built import Built
from deploykit.exporting.trial import Trials
from deploykit.formats.layers import LayerAccuracy
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.structure import Tensors
from deploykit.graph.counted.sizes import counted_axes
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import is_float, label, only_user, op_name
from deploykit.graph.running import inference, set_state
from deploykit.support.accuracy import signal_and_noise, to_db
from deploykit.support.progress import step
from deploykit.support.tensors import Array
from deploykit.verification.data import MethodCall

_FUSED_CLAMPS = ("relu", "hardtanh")
# A kernel is at fault if ARM at least doubles its error, and that is a quarter of the worst one's.
_WORSE_ON_ARM_DB, _NEAR_THE_WORST_DB = 3.0, 6.0

Watched = Mapping[str, Collection[Node]]  # By method.


def measure_layers(trials: Trials, plans: Mapping[str, Plan]) -> list[LayerAccuracy]:
    """The reference is the graph that the plan was made for, run in fp32.

    It computes what the eager model does, but has the program's tensors where rules merged layers.
    """
    layers, verifier = {name: _layers(plan) for name, plan in plans.items()}, trials.verifier
    file = _lowered_with_outputs(trials, plans, layers)
    with step("Comparing the layers"):
        runs = ((calls, verifier.run(file, calls)) for calls in verifier.data.sequences)
        decibels = _compared(plans, layers, runs)
    found = []
    for name, plan in plans.items():
        for last, head in layers[name].items():
            precision = plan.precisions.get(head) or plan.precisions.get(last, NumberFormat.FP32)
            module = f"{label(head)} in {name}" if len(plans) > 1 else label(head)
            found.append(LayerAccuracy(module, op_name(head), precision, *decibels[last]))
    return found


def fp16_at_fault(trials: Trials, built: Built) -> dict[str, list[Node]]:
    """Finds the fp16 kernels whose own error on ARM is the largest, in the calls that failed."""
    assert trials.on_arm is not None
    plans, calls = built.plans, built.failed_on_arm
    in_fp16 = {name: plan.in_fp16 for name, plan in plans.items()}
    # A kernel's inputs are outputs too, so that their error does not count as its own.
    watched = {name: _with_inputs(plans[name], nodes) for name, nodes in in_fp16.items()}
    file = _lowered_with_outputs(trials, plans, watched)
    with step("Finding the fp16 layers that fail on ARM"):
        on_host = _compared(plans, watched, [(calls, trials.verifier.run(file, calls))])
        outputs = trials.on_arm.run(file, calls, trials.verifier.data.methods.sharing)
        on_arm = _compared(plans, watched, [(calls, outputs)])
    own = {
        node: on_arm[node][1]
        for nodes in in_fp16.values()
        for node in nodes
        if node in on_arm and on_arm[node][1] < on_host[node][1] - _WORSE_ON_ARM_DB
    }
    faulty = {node for node in own if own[node] < min(own.values()) + _NEAR_THE_WORST_DB}
    found = {name: [node for node in nodes if node in faulty] for name, nodes in in_fp16.items()}
    return {name: nodes for name, nodes in found.items() if nodes}


def _with_inputs(plan: Plan, results: Collection[Node]) -> list[Node]:
    """Adds the results of other kernels that these kernels read. All are in the graph's order."""
    found, pending = set(results), list(results)
    while pending:
        for source in pending.pop().all_input_nodes:
            if source in plan.precisions:
                found.add(source)
            elif source.op == "call_function":  # It lies inside the kernel.
                pending.append(source)
    return sorted(filter(_is_comparable, found))


def _lowered_with_outputs(trials: Trials, plans: Mapping[str, Plan], watched: Watched) -> Path:
    """Writes a program that also returns these tensors, and leaves the plans as they were."""
    with ExitStack() as undo, step("Lowering with every layer as an output"):
        for name, plan in plans.items():
            output = plan.graph.graph.output_node()
            results: Any = output.args[0]
            undo.callback(setattr, output, "args", output.args)
            output.args = ((*results, *watched[name]),)
        return trials.write(trials.lower(plans))


def _compared(
    plans: Mapping[str, Plan],
    watched: Watched,
    runs: Iterable[tuple[Sequence[MethodCall], Iterable[Sequence[Array]]]],
) -> dict[Node, list[float]]:
    """Returns each tensor's SQNR with the errors before it, and with only its own."""
    energies = defaultdict[Node, Array](lambda: np.zeros((2, 2)))
    for calls, outputs in runs:
        with ExitStack() as restoring:
            for plan in plans.values():
                restoring.enter_context(inference(plan.graph))
            for (method, call), results in zip(calls, outputs, strict=True):
                graph, nodes = plans[method].graph, watched[method]
                exported = dict(zip(nodes, results[len(results) - len(nodes) :], strict=True))
                set_state(graph, call)
                with inference(graph):
                    own = _energies(graph, call, exported, follow_export=True)
                # This pass carries the model's state on to the next call.
                so_far = _energies(graph, call, exported, follow_export=False)
                for node, *both in zip(nodes, so_far, own, strict=True):
                    energies[node] += both
    return {node: to_db(*sums.T).tolist() for node, sums in energies.items()}


def _layers(plan: Plan) -> dict[Node, Node]:
    """For each call of one of the user's modules: its last tensor, and the node that names it."""
    nodes = [
        node
        for node in plan.graph.graph.nodes
        if node.op == "call_function" and _is_comparable(node)
    ]
    layers: dict[Node, Node] = {}
    group: list[Node] = []
    for node, following in pairwise([*nodes, None]):
        assert node is not None
        group.append(node)
        user = only_user(node)
        # Making an output of a tensor inside a fused kernel would change that kernel.
        inside = (plan.precisions and node not in plan.precisions) or (
            user is not None and op_name(user) in _FUSED_CLAMPS
        )
        if not inside and (following is None or label(following) != label(node)):
            layers[node] = next((each for each in group if LinearMap.of(each)), node)
            group = []
    return layers


def _is_comparable(node: Node) -> bool:
    """After a threshold, the program and the graph may have different rows."""
    return is_float(node) and not counted_axes(node)


def _energies(
    graph: GraphModule, call: Tensors, exported: dict[Node, Array], *, follow_export: bool
) -> Sequence[Sequence[float]]:
    """With `follow_export`, each layer starts from the program's tensors instead of exact ones."""
    energies = {}

    class Comparing(Interpreter):
        def run_node(self, n: Node) -> Any:
            value = super().run_node(n)
            if n in exported:
                energies[n] = [part.sum() for part in signal_and_noise(value.numpy(), exported[n])]
            return torch.tensor(exported[n]) if follow_export and n in exported else value

    Comparing(graph).run(*call)
    return [energies[node] for node in exported]
