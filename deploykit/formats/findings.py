"""What `check` returns."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Literal

from deploykit.support.documents import Record
from deploykit.support.tensors import TensorSpec

# Beside other methods, one that takes only microseconds, such as a reset, gets no warnings.
_NEGLIGIBLE_COST = 5000


class Severity(StrEnum):
    NOTE = "note"
    WARNING = "warning"
    ERROR = "error"

    @property
    def level(self) -> int:
        return list(Severity).index(self)


class Finding(Record):
    code: str
    rule: str
    severity: Severity
    message: str
    module: str
    file: str | None
    line: int | None
    shapes: str
    share: float  # Its share of the model's estimated cost, from 0 to 1.
    why: str
    remedy: str
    method: str | None = None  # It is set if the model has several. The share is then of its cost.


class OpKernel(Record):
    """The kernel that an op of the model will get."""

    module: str
    op: str
    shapes: str
    kernel: str
    delegated: bool
    precision: str
    share: float
    method: str | None = None


class CheckReport(Record):
    format: Literal[1] = 1
    model: str
    target: str
    backend: str
    precision: str
    partitions: int
    findings: tuple[Finding, ...]
    kernels: tuple[OpKernel, ...]
    cost: float | None = None  # Of one call of each method, in the cost model's unit.

    def fails(self, threshold: Severity | str = Severity.WARNING) -> bool:
        return any(finding.severity.level >= Severity(threshold).level for finding in self.findings)


class MethodSummary(Record):
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    partitions: dict[str, int]  # By delegate.


class ProgramReport(CheckReport):
    """For a written program."""

    methods: tuple[MethodSummary, ...]


def joined(by_method: Mapping[str, CheckReport], **shared: object) -> CheckReport:
    """One report from those of several methods. `shared` replaces fields of the first."""
    reports = list(by_method.values())
    cost = sum(report.cost or 0 for report in reports)
    findings: list[Finding] = []
    kernels: list[OpKernel] = []
    for name, report in by_method.items():
        kernels += [kernel.model_copy(update={"method": name}) for kernel in report.kernels]
        for found in report.findings:
            is_minor = found.severity is Severity.WARNING and (report.cost or 0) < _NEGLIGIBLE_COST
            severity = Severity.NOTE if is_minor else found.severity
            findings.append(found.model_copy(update={"method": name, "severity": severity}))
    named = (name for each in reports if each.kernels for name in each.precision.split(", "))
    whole = {
        "precision": ", ".join(dict.fromkeys(named)) or reports[0].precision,
        "partitions": sum(report.partitions for report in reports),
        "findings": tuple(findings),
        "kernels": tuple(kernels),
        "cost": cost,
    }
    return reports[0].model_copy(update=whole | shared)
