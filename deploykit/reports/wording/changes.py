"""What changed between a row and the one that it was compared with."""

from collections import Counter
from collections.abc import Iterator

from deploykit.bench.samples import read_samples
from deploykit.formats.results import Comparison, Row, Run, Verdict

_NAMED_LAYERS, _NOTABLE_SHARE = 3, 0.05


def describe_changes(
    new: tuple[Run, Row], old: tuple[Run, Row], comparison: Comparison
) -> Iterator[str]:
    for name, metric in new[1].metrics.items():
        if before := old[1].metrics.get(name):
            change = metric.exported - before.exported
            yield f"{name} went from {before.exported:.4g} to {metric.exported:.4g} ({change:+.4g})"
    now, then = _time_by_layer(*new), _time_by_layer(*old)
    if comparison.verdict is Verdict.SLOWER and now and then:
        added = now - then
        shares = [(layer, ms / added.total()) for layer, ms in added.most_common(_NAMED_LAYERS)]
        named = [f"{layer} ({share:.0%})" for layer, share in shares if share >= _NOTABLE_SHARE]
        if named:
            yield f"the layers that got slower, by share of the added time, are {', '.join(named)}"


def _time_by_layer(run: Run, row: Row) -> Counter[str]:
    """In whole nanoseconds. A kernel that cannot be traced to a module stands for itself."""
    times, samples = Counter[str](), read_samples(run, row)
    for entry in samples.profile if samples else ():
        times[entry.module or entry.kernel] += round(entry.ms * 1e6)
    return times
