"""`deploykit check`. torch loads only once the arguments are known to be sound."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from deploykit.catalog import Explanation, explain, explanations
from deploykit.errors import BadInputError
from deploykit.findings import CheckReport, Finding
from deploykit.options import ExportOptions, one_or_many
from deploykit.progress import step
from deploykit.source import ModelSource
from deploykit.target import DEFAULT_TARGET, TargetLike, load_target
from deploykit.versions import require_versions


def check(
    model: str | Path,
    *,
    target: TargetLike = DEFAULT_TARGET,
    options: ExportOptions | None = None,
    select: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
) -> CheckReport:
    """What will be slow in the model as written; the precision `auto` is judged as int8.

    `select` and `ignore` hold rule codes, their prefixes, rule names, or module paths and globs.
    """
    source, hardware, options = (
        ModelSource.parse(model),
        load_target(target),
        options or ExportOptions(),
    )
    require_versions()
    with step(f"Loading {source}"):
        from deploykit.checking.lint import lint
        from deploykit.graph.capture import capture
        from deploykit.model.loading import load_model

        loaded = load_model(source, options.model_args)
    modules = [name for name, _ in loaded.module.model.named_modules(remove_duplicate=False)]
    selected: list[str] = one_or_many(select)
    ignored: list[str] = one_or_many(ignore)
    wanted, unwanted = ([_filter(it, modules) for it in given] for given in (selected, ignored))
    for pattern in selected:
        _require_rule_for(options.backend, pattern)
    with step(f"Checking {source.name} for {hardware.name}"):
        precision = "int8" if options.precision == "auto" else options.precision
        report = lint(capture(loaded), hardware, options.backend, precision)
    findings = tuple(
        it
        for it in report.findings
        if (not wanted or any(test(it) for test in wanted))
        and not any(test(it) for test in unwanted)
    )
    return report.model_copy(update={"findings": findings})


def _require_rule_for(backend: str, pattern: str) -> None:
    from deploykit.checking.lint import rules_for

    def names(it: Explanation) -> bool:
        return it.code.startswith(pattern.upper()) or it.name == pattern

    usable = [rule.explanation for rule in rules_for(backend)]
    if any(map(names, explanations())) and not any(map(names, usable)):
        raise BadInputError(f"{pattern} is no rule of {backend}.", "Choose the other --backend.")


def _filter(pattern: str, modules: Sequence[str]) -> Callable[[Finding], bool]:
    """A pattern that can match nothing is refused, since a mistyped one would pass CI silently."""
    if re.fullmatch(r"(?i)DK\d*", pattern):
        if not any(it.code.startswith(pattern.upper()) for it in explanations()):
            explain(pattern)
        return lambda finding: finding.code.startswith(pattern.upper())

    def covers(module: str) -> bool:
        return fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*")

    if not (any(map(covers, modules)) or any(it.name == pattern for it in explanations())):
        raise BadInputError(
            f"{pattern!r} is no rule, and matches no module of the model.",
            "Give a code such as DK101, a rule's name, or a module path such as 'features.3.*'.",
        )
    return lambda finding: finding.rule == pattern or covers(finding.module)
