"""trace.json: inferences, CPU usage and sensors in the Chrome trace format, for Perfetto."""

import json
from collections.abc import Iterator
from typing import Any

from deploykit.bench.samples import RawSamples, read_samples
from deploykit.formats.results import Row, Run
from deploykit.reports.timeline import onset_s, readings
from deploykit.reports.wording.export_notes import export_warnings
from deploykit.reports.wording.extras import onset_label
from deploykit.reports.wording.verdict import headline

_US_PER_S, _NS_PER_US = 1e6, 1e3


def render_trace(run: Run) -> str:
    sampled = [(row, samples) for row in run.rows if (samples := read_samples(run, row))]
    origin_s = min((done.start_s for _, samples in sampled for done in samples.rounds), default=0)
    events = [
        {"pid": number, "tid": number, **event}
        for number, (row, samples) in enumerate(sampled, start=1)
        for event in _events(row, samples, origin_s)
    ]
    said = {"verdict": headline(run), "warnings": export_warnings(run.rows)}
    return json.dumps({"displayTimeUnit": "ms", "otherData": said, "traceEvents": events})


def _events(row: Row, samples: RawSamples, origin_s: float) -> Iterator[dict[str, Any]]:
    clock = " (emulated clock)" if row.device.emulated else ""
    name = f"{row.label} on {row.device.id}{clock}"
    yield {"ph": "M", "name": "process_name", "args": {"name": name}}
    yield from _round_events(samples, origin_s)
    if samples.sustained:
        yield from _round_events(samples.sustained, origin_s)
        done = samples.sustained.rounds[0]
        if row.sustained and (time_s := onset_s(row.sustained, done)) is not None:
            yield {
                "ph": "i",
                "s": "p",
                "name": onset_label(row.sustained),
                "ts": round((done.start_s - origin_s + time_s) * _US_PER_S),
                "args": {"sign": row.sustained.sign},
            }


def _round_events(samples: RawSamples, origin_s: float) -> Iterator[dict[str, Any]]:
    for done in samples.rounds:
        for call in done.measurement.iterations:
            yield {
                "ph": "X",
                "name": "inference (discarded)" if done.discarded else "inference",
                "ts": round((done.start_s - origin_s) * _US_PER_S + call.start_ns / _NS_PER_US, 3),
                "dur": call.wall_ns / _NS_PER_US,
                "args": {"cpu_ns": call.cpu_ns, "instructions": call.instructions},
            }
        for reading in readings(samples, done):
            yield {
                "ph": "C",
                "name": f"{reading.series} {reading.unit}",
                "ts": round((reading.time_s - origin_s) * _US_PER_S),
                "args": {"value": reading.value},
            }
