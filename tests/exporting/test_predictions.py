"""What deploykit predicts without lowering, against ExecuTorch itself."""

import json
import runpy

import pytest
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

from deploykit import Recipe, load_target
from deploykit.backends.xnnpack.description import BACKEND
from deploykit.backends.xnnpack.implementation import Xnnpack
from deploykit.backends.xnnpack.kernels.support import is_delegated
from deploykit.backends.xnnpack.lowering.legalize import legalize
from deploykit.backends.xnnpack.lowering.partitioner import StagedPartitioner
from deploykit.backends.xnnpack.reading.flatbuffer import SCHEMA_FILE
from deploykit.frontend.capture import capture, trace
from deploykit.frontend.loading import model_of
from deploykit.graph.nodes import Origin, is_float, label, op_name, origin, set_origin
from deploykit.rules.rulebook.rewrite import rewrite
from deploykit.rules.rulebook.rule import rules_of
from tests.support.models import ROOT
from tests.support.random_graphs import RandomNet
from tests.support.rules import assert_no_rule_matches


def implementation_of(seed):
    net = RandomNet(seed).eval()
    return Xnnpack(capture(model_of("net", net, net.example)), load_target())


def rewritten(implementation):
    formats = BACKEND.allowed_formats("auto", load_target().features)
    rules, context = rules_of(Recipe(), "xnnpack"), implementation.rule_context(formats)
    graph, applied = rewrite(implementation.graph, rules, context)
    assert_no_rule_matches(graph, applied, rules, context)
    return graph


@pytest.mark.parametrize("seed", range(12))
def test_the_partitioner_takes_what_the_planner_predicts_and_no_rule_is_left(seed):
    implementation = implementation_of(seed)
    graph = rewritten(implementation) if seed % 2 else implementation.graph
    graph = legalize(graph, exact_gelu=False)
    predicted = {}
    for index, node in enumerate(graph.graph.nodes):
        if node.op == "call_function" and is_float(node):
            name = f"{op_name(node)} {index}"
            set_origin(node, Origin(index, name, "", "", None, None))
            predicted[name] = is_delegated(node)
    program = trace(graph, implementation.captured.model.signature.example, None)
    config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)
    seen = {}

    class Witness(StagedPartitioner):
        def generate_partitions(self, ep):
            taken = {node for part in super().generate_partitions(ep) for node in part.nodes}
            for node in ep.graph.nodes:
                if node.op == "call_function" and origin(node) and op_name(node) != "clone":
                    seen[label(node)] = seen.get(label(node), True) and node in taken
            raise StopIteration

    with pytest.raises(StopIteration):
        to_edge_transform_and_lower(program, partitioner=[Witness()], compile_config=config)
    # A reshape that would be a partition by itself is left outside, where it costs nothing.
    compared = [name for name in seen if name in predicted and not name.startswith("reshape")]
    assert len(compared) > len(predicted) / 3
    assert {name: seen[name] for name in compared} == {name: predicted[name] for name in compared}


def test_programs_are_read_by_the_schema_that_executorch_ships():
    derived = runpy.run_path(str(ROOT / "scripts/schema.py"))["derive"]()
    assert json.loads(SCHEMA_FILE.read_text()) == derived
