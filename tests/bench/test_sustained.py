"""--sustain: when a device throttled, and the latency before and after."""

import json

import pytest

from deploykit.bench.samples import RawSamples, Round, ThermalReading
from deploykit.bench.sustained import summarize
from deploykit.devices.runner.protocol import Measurement
from deploykit.devices.sensing.sensors import limit_sensor
from deploykit.formats.results import Conditions
from tests.support.android import THERMAL
from tests.support.commands import assert_exits, invoke, rows_of
from tests.support.runs import bench as bench_on_host

S, MS = 10**9, 10**6


def five_minutes(slow=(), limited=(), hot=(), at_start=()):
    """Each of the first three holds the seconds in which that was so."""
    seconds = range(300)
    call = {"cpu_ns": 0, "idle_cpu_ns": 0, "late": False, "instructions": None}
    sample = {"process_cpu_ns": 0, "resident_bytes": None, "cores": ()}
    measurement = Measurement(
        engine={"name": "executorch", "version": "1"},
        **dict.fromkeys(("load_ns", "first_inference_ns", "warmup", "peak_memory_bytes"), 0),
        cores=(),
        settled=True,
        kernels=(),
        bursts=[{"start_ns": 0, "end_ns": 300 * S, "calls": 9000, "late_calls": 7}],
        iterations=[
            call | {"start_ns": at * S, "wall_ns": (25 if at in slow else 10) * MS}
            for at in seconds
        ],
        samples=[
            sample | {"time_ns": at * S, "sensors": [851_000 if at in limited else 2_802_000]}
            for at in seconds
        ],
    )
    thermal = [
        ThermalReading(time_ns=at * S, temperature_c=None, throttling=at in hot)
        for at in seconds[::5]
    ]
    unknown = {"before": Conditions(), "after": Conditions(), "throttled": False}
    done = Round(start_s=0, thermal=thermal, measurement=measurement, **unknown)
    samples = RawSamples(sensors=[limit_sensor(7)], rounds=[done])
    return summarize(samples, paced=True, throttled_at_start=at_start)


LATE, LATER, DIP = range(120, 300), range(200, 300), range(40, 43)


@pytest.mark.parametrize(
    ("course", "expected"),
    [
        ({}, (None, None, 10, None, 10)),
        ({"slow": DIP, "limited": DIP, "hot": DIP}, (None, None, 10, None, 10)),
        ({"slow": LATE, "limited": LATE, "hot": LATER}, (120, "frequency limit", 10, 25, 25)),
        ({"slow": LATER, "hot": LATER}, (200, "thermal status", 10, 25, 25)),
        ({"slow": LATE}, (120, "latency", 10, 25, 25)),
        ({"slow": range(300), "at_start": ["thermal status"]}, (0, "thermal status", None, 25, 25)),
    ],
)
def test_the_first_lasting_sign_splits_the_run(course, expected):
    run = five_minutes(**course)
    assert (run.throttled_at_s, run.sign, run.before_ms, run.after_ms, run.final_ms) == expected
    assert (run.calls, run.missed_deadlines) == (9000, 7)


def test_throttling_reaches_the_row_the_terminal_and_the_timelines(
    android, bench, after_runs, tmp_path
):
    def lower_the_limit_halfway(job, measurement):
        if job.spacing_s:
            (burst,) = measurement.bursts
            # However slow this computer is, there are samples all through the burst.
            span, last = burst.end_ns - burst.start_ns, measurement.samples[-1]
            assert last.sensors[-2:] == (1_800_000, 2_400_000)
            samples = [
                last.model_copy(
                    update={
                        "time_ns": burst.start_ns + span * step // 40,
                        "sensors": (*last.sensors[:-1], 800_000 if step >= 20 else 2_400_000),
                    }
                )
                for step in range(41)
            ]
            return measurement.model_copy(update={"samples": tuple(samples)})
        return None

    after_runs(lower_the_limit_halfway)
    row, samples = bench(sustain_s=2, rate_hz=50, iterations=3)
    assert (row.iterations, row.sustained.sign) == (3, "frequency limit")
    assert row.sustained.throttled_at_s == pytest.approx(row.sustained.duration_s / 2)
    assert {reading.temperature_c for reading in samples.sustained.rounds[0].thermal} >= {47.7}
    assert_exits(invoke("report", tmp_path), 0, "tiny throttled after", "by the frequency limit")
    page = (tmp_path / "report.html").read_text()
    assert "Sustained run of tiny" in page
    assert '"text": "throttled"' in page
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event["ph"] == "i"] == ["throttled"]
    assert {2400, 800} == {
        event["args"]["value"] for event in events if event["name"] == "core 2 limit MHz"
    }
    with android.connect() as shell:
        assert shell.shell(f"ls {shell.root}/jobs").output == ""


def test_a_phone_that_never_cools_is_throttled_from_the_start(android, bench, tmp_path):
    android.write({"/android/thermalservice": THERMAL.format(status=2, degrees=85)})
    row, _ = bench(sustain_s=1, cooldown_s=0)
    assert (row.sustained.throttled_at_s, row.sustained.before_ms) == (0, None)
    assert_exits(invoke("report", tmp_path), 0, "throttled from the start, by the thermal status")


def test_resume_measures_a_row_again_if_it_lacks_the_sustained_run(tiny, tmp_path):
    assert_exits(bench_on_host(tmp_path, tiny), 0)
    assert_exits(bench_on_host(tmp_path, tiny, "--resume", "--sustain", "1"), 0)
    (row,) = rows_of(tmp_path)
    assert row["sustained"]["duration_s"] >= 1
    assert_exits(bench_on_host(tmp_path, tiny, "--resume", "--sustain", "1"), 0)
    assert rows_of(tmp_path) == [row]
