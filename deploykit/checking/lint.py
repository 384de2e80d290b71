"""Checks a model as written: its list of kernels, and its graph for the patterns of rewrites."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch.fx import GraphModule

from deploykit.backends.context import Context
from deploykit.backends.interface import Implementation
from deploykit.backends.kernel_list import KernelList
from deploykit.checking.engine import report
from deploykit.formats.backend import Backend
from deploykit.formats.catalog import Explanation
from deploykit.formats.findings import CheckReport
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.nodes import describe_shapes, is_tensor, origin
from deploykit.rules.rulebook.rule import Observation, Rule, rules_for


def lint(implementation: Implementation, backend: Backend, precision: NumberFormat) -> CheckReport:
    # The graph comes first. A survey stops lowering halfway, which can leave the traced program's
    # symbolic sizes in a state from which torch cannot decompose it again.
    graph = implementation.graph
    surveyed, target = implementation.survey(precision), implementation.target
    context = implementation.rule_context(backend.allowed_formats(precision, target.arm_features))
    rules = {rule.explanation: rule for rule in rules_for(backend.name)}

    def patterns(rule: Explanation) -> Iterable[Observation]:
        return _matches(rules[rule], graph, context, surveyed) if rule in rules else ()

    model = implementation.captured.model.name
    return report(surveyed, patterns, model, target, backend, precision)


def _matches(
    rule: Rule, graph: GraphModule, context: Context, surveyed: KernelList
) -> Iterator[Observation]:
    """A pattern costs what the kernels do that come from the same places in the model."""
    assert rule.match is not None
    costs: dict[int, float] = defaultdict(float)
    for kernel in surveyed.kernels:
        if kernel.origin:
            costs[kernel.origin.index] += kernel.cost
    reported = set()
    for node in graph.graph.nodes:
        if node.op == "call_function" and is_tensor(node) and (found := rule.match(node, context)):
            places = {place.index for part in found.nodes or [node] if (place := origin(part))}
            cost = sum(costs.pop(index, 0) for index in places)
            if cost and (origin(node), found.message) not in reported:
                reported.add((origin(node), found.message))
                yield Observation(
                    found.message, origin(node), describe_shapes(node), cost, cost * found.waste
                )
