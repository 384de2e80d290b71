"""trace.json: inferences, CPU usage and sensors in the Chrome trace format, for Perfetto."""

import json
from collections.abc import Iterator
from typing import Any

from deploykit.bench.samples import RawSamples, read_samples
from deploykit.reports.timeline import readings
from deploykit.results import Row, Run

_US_PER_S, _NS_PER_US = 1e6, 1e3


def render_trace(run: Run) -> str:
    sampled = [(row, samples) for row in run.rows if (samples := read_samples(run, row))]
    origin_s = min((it.start_s for _, samples in sampled for it in samples.rounds), default=0)
    events = [
        {"pid": number, "tid": number, **event}
        for number, (row, samples) in enumerate(sampled, start=1)
        for event in _events(row, samples, origin_s)
    ]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events})


def _events(row: Row, samples: RawSamples, origin_s: float) -> Iterator[dict[str, Any]]:
    clock = " (emulated clock)" if row.device.emulated else ""
    yield {
        "ph": "M",
        "name": "process_name",
        "args": {"name": f"{row.label} on {row.device.id}{clock}"},
    }
    for done in samples.rounds:
        for call in done.measurement.iterations:
            yield {
                "ph": "X",
                "name": "inference (discarded)" if done.discarded else "inference",
                "ts": round((done.start_s - origin_s) * _US_PER_S + call.start_ns / _NS_PER_US, 3),
                "dur": call.wall_ns / _NS_PER_US,
                "args": {"cpu_ns": call.cpu_ns, "instructions": call.instructions},
            }
        for it in readings(samples, done):
            yield {
                "ph": "C",
                "name": f"{it.series} {it.unit}",
                "ts": round((it.time_s - origin_s) * _US_PER_S),
                "args": {"value": it.value},
            }
