"""Checks that a rule fires, leaves no match behind, and changes no value."""

from collections import Counter
from dataclasses import replace

import torch
from hypothesis import HealthCheck, Phase, settings

from deploykit import load_target
from deploykit.backends.xnnpack.description import BACKEND
from deploykit.backends.xnnpack.implementation import Xnnpack
from deploykit.backends.xnnpack.kernels.support import is_delegated
from deploykit.formats.recipe import Recipe
from deploykit.frontend.capture import capture, functional_graph
from deploykit.frontend.loading import model_of
from deploykit.graph.nodes import is_float, op_name
from deploykit.graph.normalize import normalize
from deploykit.rules.rulebook import rule as rulebook
from deploykit.rules.rulebook.rewrite import rewrite
from deploykit.rules.rulebook.rule import all_rules, rules_of
from deploykit.support.accuracy import worst_sqnr_db
from tests.support.models import randomized

seeded = settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)


def rewritten(rule, module, *inputs, fires=True, dynamic_shapes=None, precision="auto", floor=100):
    """Applies the default rules and `rule`. `inputs` are tensors, or shapes of random ones."""
    example = tuple(it if isinstance(it, torch.Tensor) else torch.randn(it) for it in inputs)
    model = model_of("model", randomized(module), example, dynamic_shapes=dynamic_shapes)
    captured = capture(model)
    formats = replace(BACKEND.allowed_formats(precision, load_target().features), named=None)
    context = Xnnpack(captured, load_target()).rule_context(formats)
    (backend,) = (it.backends[0] for it in all_rules() if it.name == rule)
    rules = rules_of(Recipe(with_rules=(rule,)), backend)
    graph, applied = rewrite(normalize(functional_graph(captured)), rules, context)
    assert fires in (None, rule in {it.rule for it in applied})
    assert_no_rule_matches(graph, applied, rules, context)
    for call in [example] + [captured.shapes.resized(example, 1)] * bool(dynamic_shapes):
        expected, actual = (
            [it.detach().numpy() for it in outputs] for outputs in (model(call), graph(*call))
        )
        assert worst_sqnr_db(expected, actual) > floor
    return graph


def assert_no_rule_matches(graph, applied, rules, context):
    """A late rule writes what earlier ones would undo, so after one only late rules must rest."""
    late = [rule for rule in rules if rule.phase is rulebook.Phase.LATE]
    ran_late = {rule.name for rule in late} & {each.rule for each in applied}
    again = rewrite(graph, late if ran_late else rules, context)[1]
    assert not again, again


def calls(graph, name=None):
    nodes = [it for it in graph.graph.nodes if it.op == "call_function"]
    return [it for it in nodes if op_name(it) == name] if name else Counter(map(op_name, nodes))


def outside(graph):
    nodes = (it for it in graph.graph.nodes if it.op == "call_function" and is_float(it))
    return {op_name(it) for it in nodes if not is_delegated(it)}
