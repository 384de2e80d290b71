"""Jobs with lists of calls, on both engines."""

from dataclasses import replace

import numpy as np
import pytest

import deploykit
from deploykit.bench.subject import artifact_subject
from deploykit.devices.emulator.cores import CORES
from deploykit.devices.emulator.jobs import run_calls
from deploykit.devices.emulator.process import Emulator
from deploykit.devices.host import HostDevice
from deploykit.devices.runner.protocol import Call
from deploykit.devices.runner.remote import RemoteRunner
from deploykit.support.accuracy import worst_sqnr_db
from deploykit.support.errors import RunnerError
from tests.support.arm32 import arm32_runner
from tests.support.runs import WHOLE_MODELS, whole_artifact


@pytest.fixture(params=["executorch", "compact"])
def engine(request):
    if request.param == "compact":
        return arm32_runner()
    return RemoteRunner(HostDevice(), deploykit.build_runner("host"))


def test_methods_share_their_state_in_a_replay_and_after_a_prelude(engine):
    whole, read = (artifact_subject(whole_artifact("notebook"), name) for name in (None, "read"))
    replayed = engine.run(replace(whole.job(), iterations=2, threads=2))
    assert [len(outputs) for outputs in replayed.call_arrays()] == [0, 0, 1, 1, 1]
    assert whole.sqnr_db(replayed) > 25
    for iteration in replayed.iterations:
        assert iteration.wall_ns == sum(call.wall_ns for call in iteration.calls)
    np.testing.assert_array_equal(engine.run(read.job()).arrays(), replayed.call_arrays()[2])
    assert read.sqnr_db(engine.run(replace(read.job(), prelude=()))) < 10


def test_each_replay_starts_from_the_initial_state(engine):
    """The tape fails beyond its end, and its position starts above zero."""
    job = artifact_subject(whole_artifact("tape", WHOLE_MODELS.with_name("tape.py"))).job()
    assert len(engine.run(replace(job, iterations=3)).iterations) == 3
    with pytest.raises(RunnerError):
        engine.run(replace(job, replay=[*job.replay, job.replay[-1]]))


def test_a_probe_is_timed_and_counts_in_no_total(runner):
    job = artifact_subject(whole_artifact("notebook")).job()
    calls = [*job.replay, Call("read", job.replay[-1].inputs, probe=True)]
    result = runner.run(replace(job, replay=calls, iterations=2))
    first, second = ([call.instructions for call in each.calls] for each in result.iterations)
    assert first == pytest.approx(second, rel=0.01)
    assert result.iterations[0].instructions == sum(first[:-1])
    assert first[-1] == pytest.approx(first[-2], rel=0.01)
    assert result.call_arrays()[-1] == []


@pytest.mark.parametrize(
    ("abi", "core"), [("arm64-v8a", "cortex-a76"), ("armeabi-v7a", "cortex-a7")]
)
@pytest.mark.parametrize("name", ["codec", "language_model", "speech_model"])
def test_whole_models_run_on_both_arm_engines(name, abi, core):
    artifact, bundle = whole_artifact(name), deploykit.build_runner(abi)
    job = artifact_subject(artifact).job()
    bundle.require_job(name, job)
    emulator = Emulator(CORES[core], abi)
    outputs = run_calls(emulator, bundle, job.program, job.replay, job.shared_methods)
    for stored, actual in zip(artifact.workload_arrays(), outputs, strict=True):
        assert worst_sqnr_db(stored.outputs, actual) >= artifact.manifest.verification.min_sqnr_db
