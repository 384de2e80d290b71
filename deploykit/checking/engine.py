"""Applies the rules to a list of kernels, and ranks what they find. This needs no torch."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from deploykit.backends.kernel_list import KernelList
from deploykit.formats.backend import Backend
from deploykit.formats.catalog import Explanation, explanations
from deploykit.formats.config.target import Target
from deploykit.formats.findings import CheckReport, Finding, OpKernel, ProgramReport, Severity
from deploykit.rules import outside_xnnpack
from deploykit.rules.rulebook.rule import Observation, load_rule

# A rule's findings are warnings once they together waste this share of the model's cost.
_WARNING_SHARE = 0.1
Patterns = Callable[[Explanation], Iterable[Observation]]


def report(
    survey: KernelList,
    patterns: Patterns,
    model: str,
    target: Target,
    backend: Backend,
    precision: str,
) -> CheckReport:
    """`patterns` speaks for the rules that the list of kernels does not show."""
    total = survey.cost or 1.0
    findings: list[Finding] = []
    for rule in explanations():
        inspect = load_rule(rule).inspector_for(backend.name) if rule.inspects else None
        findings += _findings(rule, list(inspect(survey) if inspect else patterns(rule)), total)
    findings.sort(key=lambda found: (found.severity is not Severity.ERROR, -found.share))
    kernels = (
        OpKernel(
            module=kernel.origin.label if kernel.origin else "",
            op=kernel.op,
            shapes=kernel.shapes,
            kernel=kernel.name,
            delegated=kernel.delegated,
            precision=kernel.precision,
            share=kernel.cost / total,
        )
        for kernel in survey.kernels
    )
    return CheckReport(
        model=model,
        target=target.name,
        backend=backend.name,
        precision=precision,
        partitions=survey.partitions,
        findings=tuple(findings),
        kernels=tuple(kernels),
        cost=total,
    )


def program_report(survey: Any, model: str, target: Target, backend: Backend) -> ProgramReport:
    """Reports on one method of a written program, whose precisions come costliest first."""

    def by_op_name(rule: Explanation) -> Iterator[Observation]:
        named = [kernel for kernel in survey.kernels if kernel.op in rule.ops.split()]
        return outside_xnnpack.inspect(replace(survey, kernels=named))

    costs = Counter[str]()
    for kernel in survey.layers or survey.kernels:
        costs[kernel.precision] += kernel.cost
    precision = ", ".join(name for name, _ in costs.most_common() if name) or "an unknown precision"
    found = report(survey, by_op_name, model, target, backend, precision)
    return ProgramReport(**dict(found), methods=(survey.summary,))


def _findings(rule: Explanation, seen: list[Observation], total: float) -> Iterator[Finding]:
    serious = sum(each.waste for each in seen) >= _WARNING_SHARE * total
    for each in seen:
        yield Finding(
            code=rule.code,
            rule=rule.name,
            severity=each.severity or (Severity.WARNING if serious else Severity.NOTE),
            message=each.message,
            module=each.origin.label if each.origin else "",
            file=each.origin.file if each.origin else None,
            line=each.origin.line if each.origin else None,
            shapes=each.shapes,
            share=min(1.0, each.cost / total),
            why=rule.why,
            remedy=rule.remedy,
        )
