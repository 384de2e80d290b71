"""Runs every rule over a model as written, and ranks what they find."""

from collections import Counter
from collections.abc import Iterator

from torch.fx import GraphModule

from deploykit.backends.qnnpack import survey as qnnpack
from deploykit.backends.qnnpack.wishes import wishes_of
from deploykit.backends.xnnpack.as_written import partition_as_written
from deploykit.backends.xnnpack.cost import Cpu
from deploykit.backends.xnnpack.modes import Mode, allowed_modes
from deploykit.backends.xnnpack.survey import Survey
from deploykit.backends.xnnpack.surveyor import survey
from deploykit.errors import BadInputError, summarize
from deploykit.findings import CheckReport, Finding, OpKernel, Severity
from deploykit.graph.capture import Capture, functional_graph
from deploykit.graph.nodes import describe_shapes, is_tensor, origin
from deploykit.graph.normalize import normalize
from deploykit.options import Backend
from deploykit.progress import log
from deploykit.rulebook.rule import Context, Observation, Rule, all_rules
from deploykit.target import Target

# A rule's findings are warnings once they together waste this share of the model's cost.
WARNING_SHARE = 0.1

AnySurvey = Survey | qnnpack.Survey


def lint(captured: Capture, target: Target, backend: Backend, precision: str) -> CheckReport:
    graph = normalize(functional_graph(captured))
    surveyed: AnySurvey
    if backend == "qnnpack":
        surveyed = qnnpack.survey(graph, wishes_of(captured.model), precision)
        context = Context.for_qnnpack(precision)
    else:
        cpu = Cpu.of(target)
        surveyed = _survey(captured, cpu, precision)
        context = Context.of(cpu, allowed_modes(precision, has_fp16=cpu.has_fp16), Mode(precision))
    total = surveyed.cost or 1.0
    findings = []
    for rule in rules_for(backend):
        if inspect := rule.inspector_for(backend):
            seen = list(inspect(surveyed))
        else:
            seen = list(_matches(rule, graph, context, surveyed))
        serious = sum(it.waste for it in seen) >= WARNING_SHARE * total
        findings += [_finding(rule, it, total, serious) for it in seen]
    kernels = [
        OpKernel(
            module=step.origin.label if step.origin else "",
            op=step.op,
            shapes=step.shapes,
            kernel=step.kernel,
            delegated=step.delegated,
            precision=step.mode,
            share=step.cost / total,
        )
        for step in surveyed.steps
    ]
    return CheckReport(
        model=captured.model.name,
        target=target.name,
        backend=backend,
        precision=precision,
        partitions=surveyed.partitions,
        findings=tuple(
            sorted(findings, key=lambda it: (it.severity is not Severity.ERROR, -it.share))
        ),
        kernels=tuple(kernels),
    )


def rules_for(backend: str) -> list[Rule]:
    return [
        rule
        for rule in all_rules()
        if rule.inspector_for(backend)
        or (rule.match and backend in rule.backends and (backend == "xnnpack" or not rule.optional))
    ]


def _survey(captured: Capture, cpu: Cpu, precision: str) -> Survey:
    failure = None
    for attempt in dict.fromkeys((precision, "fp32")):
        try:
            result = survey(partition_as_written(captured, attempt), cpu, attempt)
        except Exception as error:
            log.debug("The stock flow failed", exc_info=True)
            failure = f"in {attempt}: {summarize(error)}"
        else:
            result.stock_failure = failure
            return result
    raise BadInputError(
        f"ExecuTorch cannot lower {captured.model.name} {failure}",
        "`deploykit export` may still succeed, or else names the layer at fault.",
    )


def _matches(
    rule: Rule, graph: GraphModule, context: Context, surveyed: AnySurvey
) -> Iterator[Observation]:
    """A pattern costs what the steps do that come from the same places in the model."""
    assert rule.match is not None
    costs: Counter[int] = Counter()
    for step in surveyed.steps:
        if step.origin:
            costs[step.origin.index] += step.cost  # type: ignore[assignment]
    reported = set()
    for node in graph.graph.nodes:
        if node.op == "call_function" and is_tensor(node) and (found := rule.match(node, context)):
            places = {place.index for it in found.nodes or [node] if (place := origin(it))}
            cost = sum(costs.pop(index, 0) for index in places)
            if cost and (origin(node), found.message) not in reported:
                reported.add((origin(node), found.message))
                yield Observation(
                    found.message, origin(node), describe_shapes(node), cost, cost * found.waste
                )


def _finding(rule: Rule, seen: Observation, total: float, serious: bool) -> Finding:
    place, explanation = seen.origin, rule.explanation
    return Finding(
        code=explanation.code,
        rule=rule.name,
        severity=seen.severity or (Severity.WARNING if serious else Severity.NOTE),
        message=seen.message,
        module=place.label if place else "",
        file=place.file if place else None,
        line=place.line if place else None,
        shapes=seen.shapes,
        share=min(1.0, seen.cost / total),
        why=explanation.why,
        remedy=explanation.remedy,
    )
