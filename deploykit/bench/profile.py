"""From a profiled inference to time by kernel and by the user's module."""

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from deploykit.bench.judging.statistics import NS_PER_MS
from deploykit.bench.samples import KernelTime, RawSamples
from deploykit.bench.subject import Subject
from deploykit.devices.runner.protocol import KernelCall
from deploykit.support.grouping import group_by


def with_profile(
    samples: RawSamples, subject: Subject, passes: Sequence[Sequence[KernelCall]]
) -> RawSamples:
    calls = passes[0]
    times_ns: dict[tuple[str, str | None, bool], list[float]] = defaultdict(list)
    for index, (call, module) in enumerate(zip(calls, _modules(subject, calls), strict=True)):
        name = re.sub(r" #\d+$", "", call.name)
        for alias, meaning in subject.backend.kernel_aliases.items():
            name = name.replace(alias, meaning)
        time_ns = median(run[index].duration_ns for run in passes if len(run) == len(calls))
        times_ns[name, module, call.delegated].append(time_ns)
    total = sum(map(sum, times_ns.values())) or 1
    profile = tuple(
        KernelTime(
            kernel=name,
            module=module,
            delegated=delegated,
            calls=len(own),
            ms=sum(own) / NS_PER_MS,
            share=sum(own) / total,
            codes=_codes(subject, module, delegated=delegated),
        )
        for (name, module, delegated), own in sorted(times_ns.items(), key=lambda it: -sum(it[1]))
    )
    joined = {(code, entry.module) for entry in profile for code in entry.codes}
    # The findings of a bare program were read from the file itself, so all of them hold.
    findings = tuple(
        found
        for found in subject.findings
        if (found.code, found.module) in joined or not subject.artifact
    )
    return samples.model_copy(update={"profile": profile, "findings": findings})


def _modules(subject: Subject, calls: Sequence[KernelCall]) -> list[str | None]:
    """A delegate reports only the names of its kernels, but it keeps the order of its ops. So
    where a partition has as many kernels of one kind as ops, they pair up."""
    modules: list[str | None] = [None] * len(calls)
    by_step = group_by(range(len(calls)), lambda index: calls[index].step)
    for origin in subject.origins:
        indices = by_step.get(origin.step, [])
        if len(origin.ops) == 1:
            for index in indices:
                modules[index] = origin.ops[0][1] or None
            continue
        for pattern, names in subject.backend.kernel_ops.items():
            kernels = [index for index in indices if re.match(pattern, calls[index].name)]
            places = [module for op, module in origin.ops if op in names.split()]
            if len(kernels) == len(places):
                for index, module in zip(kernels, places, strict=True):
                    modules[index] = module or None
    return modules


def _codes(subject: Subject, module: str | None, *, delegated: bool) -> tuple[str, ...]:
    """`check` judges the model as written, so after export only what stayed outside still holds."""
    rewrites = subject.artifact.manifest.rewrites if subject.artifact else ()
    codes = [rewrite.code for rewrite in rewrites if module in rewrite.modules]
    if subject.role == "stock" or not subject.artifact or not delegated:
        codes += [finding.code for finding in subject.findings if finding.module == module]
    return tuple(dict.fromkeys(codes))
