"""The Plotly figures of report.html. Plotly reads tags in its labels, so names are escaped."""

import html
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from deploykit.bench.samples import RawSamples
from deploykit.bench.statistics import NS_PER_MS
from deploykit.reports.timeline import NS_PER_S, readings
from deploykit.results import Row

Figure = dict[str, Any]
Sampled = Sequence[tuple[Row, RawSamples]]
escape = partial(html.escape, quote=False)  # Plotly would show &quot; as it is.
_MOST_POINTS, _MOST_KERNELS = 1500, 12
# Okabe and Ito's, which colour-blind readers can tell apart, on light and dark.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a800", "#888888")
PANELS = {"%": "CPU %", "MHz": "MHz", "°C": "°C", "MB": "memory MB"}


def distribution(sampled: Sampled) -> Figure:
    """On an emulator every call is alike, and the count is what to compare."""
    emulated, traces = sampled[0][0].device.emulated, []
    for index, (row, samples) in enumerate(sampled):
        name = _name(row, sampled)
        trace = {"name": name, "orientation": "h", "marker": {"color": _colour(index), "size": 3}}
        if emulated:
            traces.append(trace | {"type": "bar", "y": [name], "x": [row.instructions]})
        else:
            times = [call.wall_ns / NS_PER_MS for it in samples.kept for call in it.iterations]
            traces.append(trace | {"type": "box", "x": _thinned(sorted(times))})
    axis: Figure = {"title": {"text": "instructions" if emulated else "latency, ms"}}
    axis |= {"rangemode": "tozero"} if emulated else {"type": "log"}
    layout = {"xaxis": axis, "yaxis": {"autorange": "reversed", "type": "category"}}
    return {
        "data": traces,
        "layout": layout | {"showlegend": False, "height": 90 + 44 * len(traces)},
    }


def timeline(sampled: Sampled) -> tuple[Figure, set[str]]:
    """With the units that it has a panel for."""
    origin = min(it.start_s for _, samples in sampled for it in samples.rounds)
    traces = []
    for index, (row, samples) in enumerate(sampled):
        points = _thinned(
            [
                (done.start_s - origin + call.start_ns / NS_PER_S, call.wall_ns / NS_PER_MS)
                for done in samples.rounds
                for call in done.measurement.iterations
            ]
        )
        marker = {"size": 4, "color": _colour(index)}
        traces.append(_scatter(_name(row, sampled), points) | {"mode": "markers", "marker": marker})
    series: dict[tuple[str, str], list[tuple[float, float | None]]] = defaultdict(list)
    rounds = [(done, samples) for _, samples in sampled for done in samples.rounds]
    for done, samples in sorted(rounds, key=lambda it: it[0].start_s):
        for it in readings(samples, done):
            series[it.unit, it.series].append((it.time_s - origin, it.value))
        for points in series.values():  # Nothing is known between two processes.
            points.append((points[-1][0], None))
    units = [it for it in PANELS if any(unit == it for unit, _ in series)]
    for (unit, name), points in series.items():
        index = [other for kind, other in series if kind == unit].index(name)
        panel = units.index(unit) + 2
        style = {
            "mode": "lines" if len(points) > 2 * len(rounds) else "markers",
            "marker": {"size": 4, "color": _colour(index)},
            "line": {"width": 1, "color": _colour(index)},
        }
        place = {"yaxis": f"y{panel}", "legend": f"legend{panel}"}
        traces.append(_scatter(escape(name), points) | style | place)
    clock = "emulated ms" if sampled[0][0].device.emulated else "latency ms"
    return {"data": traces, "layout": _stacked([clock, *(PANELS[it] for it in units)])}, set(units)


def breakdown(pair: Sampled) -> Figure:
    """Time by kernel, of a row and of what it is compared with."""
    totals: list[dict[str, float]] = [defaultdict(float) for _ in pair]
    for total, (_, samples) in zip(totals, pair, strict=True):
        for it in samples.profile:
            total[it.kernel] += it.ms
    names = {name for total in totals for name in total}
    top = sorted(names, key=lambda name: -max(total[name] for total in totals))[:_MOST_KERNELS]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": escape(row.name),
            "y": list(map(escape, top)),
            "x": [total[name] for name in top],
            "marker": {"color": _colour(index)},
        }
        for index, (total, (row, _)) in enumerate(zip(totals, pair, strict=True))
    ]
    unit = "emulated ms: about a million instructions each" if pair[0][0].device.emulated else "ms"
    layout = {
        "xaxis": {"title": {"text": unit}},
        "yaxis": {"autorange": "reversed", "type": "category"},
        "height": 110 + (8 + 11 * len(pair)) * len(top),
    }
    return {"data": traces, "layout": layout}


def _stacked(titles: Sequence[str]) -> dict[str, Any]:
    """Panels above each other on one time axis."""
    count = len(titles)
    layout: dict[str, Any] = {"height": 80 + 150 * count, "hoverlabel": {"namelength": -1}}
    for index, title in enumerate(titles):
        top = 1 - index / count
        domain = [max(0, top - 0.76 / count), top]
        axis = {"domain": domain, "title": {"text": title}, "rangemode": "tozero"}
        number = index + 1 if index else ""
        layout[f"yaxis{number}"] = axis
        layout[f"legend{number}"] = {
            "orientation": "h",
            "x": 0,
            "y": top,
            "yanchor": "bottom",
            "font": {"size": 11},
            "bgcolor": "transparent",
        }
    return layout | {"xaxis": {"anchor": f"y{count}", "title": {"text": "seconds"}}}


def _scatter(name: str, points: Sequence[tuple[float, float | None]]) -> dict[str, Any]:
    values = [value and round(value, 4) for _, value in points]
    return {"type": "scatter", "name": name, "x": [round(at, 4) for at, _ in points], "y": values}


def _name(row: Row, sampled: Sampled) -> str:
    several = len({it.threads for it, _ in sampled}) > 1
    return escape(row.name + f", {row.threads} thr." * several)


def _thinned(values: list[Any]) -> list[Any]:
    """Evenly, keeping the last, which in a sorted list is the worst."""
    return values[:: -(len(values) // _MOST_POINTS + 1)][::-1]


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]
