"""The report of `check`, as text, JSON or GitHub annotations."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from deploykit.formats.backend import backend_named
from deploykit.formats.catalog import explain
from deploykit.formats.findings import CheckReport, Finding, ProgramReport, Severity
from deploykit.support.grouping import group_by

_SHOWN_PER_RULE, _MINOR_SHARE = 3, 0.02
_COLOURS = {Severity.NOTE: "cyan", Severity.WARNING: "yellow", Severity.ERROR: "red"}
_GITHUB_LEVELS = {Severity.NOTE: "notice", Severity.WARNING: "warning", Severity.ERROR: "error"}


def render_findings(report: CheckReport, *, everything: bool = False) -> RenderableType:
    named = [each.method for each in report.kernels] + [each.method for each in report.findings]
    methods = dict.fromkeys(named) or [None]
    parts = {name: _of_method(report, name) for name in methods}
    groups = [group for part in parts.values() for group in _groups(part)]
    backend = backend_named(report.backend)
    runs = (
        f"{report.partitions} {backend.title} partition(s)" if backend.delegates else backend.title
    )
    program = report if isinstance(report, ProgramReport) else None
    heading = (
        f"{report.model} as {'exported' if program else 'written'}, in {report.precision} "
        f"on {report.target}: {runs}. Percentages are estimated shares of its cost."
    )
    counts = [
        f"{sum(it[0].severity is level for it in groups)} {level}(s)"
        for level in reversed(Severity)
    ]
    total = ", ".join(counts) if groups else "Nothing slow was found"
    hint = "" if everything else " --all lists every place, and each op's kernel."
    return Group(
        Text(heading, "bold"),
        *(_contents(program) if program else []),
        *(line for name, part in parts.items() for line in _section(name, part, everything)),
        Text(f"\n{total}.{hint}"),
        *([Text("The remedies need the source model.", "dim")] if program and groups else []),
    )


def render_github(report: CheckReport) -> str:
    return "\n".join(map(_annotation, report.findings))


def _of_method(report: CheckReport, name: str | None) -> CheckReport:
    findings = tuple(each for each in report.findings if each.method == name)
    kernels = tuple(each for each in report.kernels if each.method == name)
    return report.model_copy(update={"findings": findings, "kernels": kernels})


def _groups(report: CheckReport) -> list[list[Finding]]:
    by_code = group_by(report.findings, lambda it: it.code)
    return sorted(by_code.values(), key=lambda it: (-it[0].severity.level, -_share(it)))


def _section(method: str | None, report: CheckReport, everything: bool) -> Iterator[RenderableType]:
    groups = _groups(report)
    minor = [] if everything else list(filter(_is_minor, groups))
    if method:
        yield Text(f"\nIn {method}, by shares of one call:", "bold underline")
    if isinstance(report, ProgramReport):
        yield from _outside(report)
    elif method and not groups:
        yield Text("  Nothing slow was found.")
    if everything:
        yield _kernel_table(report)
    yield from (line for it in groups if it not in minor for line in _group(it, everything))
    if minor:
        yield Text(f"\nUnder {_MINOR_SHARE:.0%} each:", "bold")
    yield from map(_in_one_line, minor)


def _contents(report: ProgramReport) -> Iterator[Text]:
    for method in report.methods:
        parts = [f"{count} {name} partition(s)" for name, count in method.partitions.items()]
        yield Text.assemble(
            (f"\nmethod {method.name}", "bold"), f": {', '.join(parts) or 'no partition'}"
        )
        yield from (Text(f"  {spec.name:8} {spec}") for spec in (*method.inputs, *method.outputs))


def _outside(report: CheckReport) -> Iterator[Text]:
    outside = group_by((it for it in report.kernels if not it.delegated), lambda it: it.kernel)
    shares = {name: sum(call.share for call in calls) for name, calls in outside.items()}
    yield Text(f"\nOutside the delegate:{'' if outside else ' nothing'}", "bold")
    for name in sorted(shares, key=lambda name: -shares[name]):
        yield Text(f"  {shares[name]:6.1%}  {name}, {len(outside[name])} call(s)")


def _share(findings: Sequence[Finding]) -> float:
    return min(1.0, sum(it.share for it in findings))


def _group(findings: Sequence[Finding], everything: bool) -> Iterator[RenderableType]:
    first = findings[0]
    yield Text.assemble(
        (f"\n{first.severity} {first.code}", f"bold {_COLOURS[first.severity]}"),
        (f" {explain(first.code).title} ({_share(findings):.0%})", "bold"),
    )
    brief = first.severity is Severity.NOTE and not everything
    alike = [[it] for it in findings] if everything else _alike(findings)
    shown = len(alike) if everything else 1 if brief else _SHOWN_PER_RULE
    for same in alike[:shown]:
        yield Text(f"  {_share(same):6.1%}  {same[0].message}")
        lines = ("  ".join(filter(None, (_modules(same), _location(same[0])))), same[0].shapes)
        yield from (Text(f"          {line}", "dim") for line in lines if line)
    if rest := [it for same in alike[shown:] for it in same]:
        yield Text(f"  {_share(rest):6.1%}  in {len(rest)} more place(s)")
    for label, text in [("why", first.why)] * (not brief) + [("remedy", first.remedy)]:
        yield Text(textwrap.indent(textwrap.fill(f"{label}: {text}", 96), "  "))


def _alike(findings: Sequence[Finding]) -> list[list[Finding]]:
    """The repeats of one block come together, the costliest group first."""
    groups = group_by(findings, lambda it: (it.message, it.shapes, it.file, it.line))
    return sorted(groups.values(), key=lambda it: -_share(it))


def _modules(findings: Sequence[Finding]) -> str:
    first = findings[0].module
    return f"{first} and {len(findings) - 1} more" if first and findings[1:] else first


def _is_minor(findings: Sequence[Finding]) -> bool:
    return findings[0].severity is Severity.NOTE and _share(findings) < _MINOR_SHARE


def _in_one_line(findings: Sequence[Finding]) -> Text:
    first = findings[0]
    place = f" ({_modules(findings)})" if first.module else ""
    return Text.assemble((f"note {first.code} ", "cyan"), first.message, (place, "dim"))


def _kernel_table(report: CheckReport) -> Table:
    table = Table("share", "module", "op", "kernel", "precision", "shapes", box=None)
    for it in report.kernels:
        table.add_row(
            *map(Text, (f"{it.share:.1%}", it.module, it.op, it.kernel, it.precision, it.shapes))
        )
    return table


def _relative(file: str) -> str:
    path = Path(file)
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()


def _location(finding: Finding) -> str:
    if not finding.file:
        return ""
    return f"{_relative(finding.file).rpartition('site-packages/')[2]}:{finding.line}"


def _annotation(finding: Finding) -> str:
    def escaped(text: str, special: str = "") -> str:
        return "".join(f"%{ord(it):02X}" if it in f"%\r\n{special}" else it for it in text)

    place = {"file": _relative(finding.file), "line": str(finding.line)} if finding.file else {}
    properties = place | {"title": f"{finding.code} {finding.rule}"}
    subject = " ".join(filter(None, (finding.module, finding.shapes))) or "The model"
    subject += f" in {finding.method}" if finding.method else ""
    message = f"{subject}: {finding.message} ({finding.share:.1%} of the cost)."
    message += f"\n{finding.why}\n{finding.remedy}"
    listed = ",".join(f"{name}={escaped(value, ':,')}" for name, value in properties.items())
    return f"::{_GITHUB_LEVELS[finding.severity]} {listed}::{escaped(message)}"
