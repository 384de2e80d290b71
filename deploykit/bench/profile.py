"""From a profiled inference to time by kernel and by the user's module."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from deploykit.bench.judging.statistics import NS_PER_MS
from deploykit.bench.samples import KernelTime, RawSamples
from deploykit.bench.subject import Subject
from deploykit.devices.runner.protocol import KernelCall


def with_profile(
    samples: RawSamples, subject: Subject, passes: Sequence[Sequence[KernelCall]]
) -> RawSamples:
    calls = passes[0]
    times: dict[tuple[str, str | None, bool], float] = defaultdict(float)
    counts: Counter[tuple[str, str | None, bool]] = Counter()
    for index, (call, module) in enumerate(zip(calls, _modules(subject, calls), strict=True)):
        name = re.sub(r" #\d+$", "", call.name)
        for alias, meaning in subject.backend.kernel_aliases.items():
            name = name.replace(alias, meaning)
        key = (name, module, call.delegated)
        times[key] += median(run[index].duration_ns for run in passes if len(run) == len(calls))
        counts[key] += 1
    total = sum(times.values()) or 1
    profile = tuple(
        KernelTime(
            kernel=key[0],
            module=key[1],
            delegated=key[2],
            calls=counts[key],
            ms=duration / NS_PER_MS,
            share=duration / total,
            codes=_codes(subject, key[1], delegated=key[2]),
        )
        for key, duration in sorted(times.items(), key=lambda item: -item[1])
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
    by_step: dict[int, list[int]] = defaultdict(list)
    for index, call in enumerate(calls):
        by_step[call.step].append(index)
    for origin in subject.origins:
        indices = by_step[origin.step]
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
