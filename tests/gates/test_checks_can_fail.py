"""A check that could not have failed has not passed."""

import shutil

import numpy as np
import pytest

import deploykit
from deploykit.devices.runner.protocol import Measurement
from deploykit.devices.runner.remote import RemoteRunner
from deploykit.support.errors import RunnerError
from tests.support.commands import assert_exits, invoke, rows_of
from tests.support.models import write_model
from tests.support.runs import WHOLE_MODELS, bench, edited, noted, target_file, whole_artifact

THROTTLED = {"kind": "throttled", "message": "It was hot.", "remedy": "Let it cool."}
STATELESS = """
from deploykit import Method

class Net(nn.Linear):
    def step(self, x):
        return self(x)

def build():
    return Net(8, 8).eval(), {"step": Method(torch.ones(2, 8))}

def calibration():
    return torch.randn(8, 2, 8, generator=torch.Generator().manual_seed(1))

def drive(model, sample):
    model.step(model.step(sample))
"""


@pytest.mark.parametrize("asked", ["budget", "flag"])
def test_a_floor_is_held_against_the_worst_input_that_export_saw(asked, tiny, tmp_path):
    target = target_file(tmp_path, "desk", "budgets.min_sqnr_db = 30")
    floor = ("--target", target) if asked == "budget" else ("--min-sqnr", 30)
    result = bench(tmp_path / "run", noted(tiny, tmp_path / "a", sqnr_db=25), *floor)
    assert_exits(result, 1, "min_sqnr_db is 25; the budget is 30")


def test_wrong_outputs_in_a_later_round_fail_the_row(tiny, tmp_path, monkeypatch):
    rounds, run, arrays = [], RemoteRunner.run, Measurement.arrays
    monkeypatch.setattr(RemoteRunner, "run", lambda *given: rounds.append(1) or run(*given))
    monkeypatch.setattr(
        Measurement, "arrays", lambda self: [it * (len(rounds) != 2) for it in arrays(self)]
    )
    assert_exits(bench(tmp_path, tiny, "--rounds", "3"), 1, "outputs are at 0.0 dB")


def test_artifacts_with_one_program_are_each_checked_on_their_own_sample(tiny, tmp_path):
    wrong = shutil.copytree(tiny, tmp_path / "wrong")
    np.save(wrong / "output0.npy", -np.load(wrong / "output0.npy"))
    bench(tmp_path / "run", tiny, wrong, "--inputs", tiny / "input0.npy")
    assert [row["status"] for row in rows_of(tmp_path / "run")] == ["ok", "inaccurate"]


def test_a_run_of_only_a_stock_export_has_judged_nothing(tiny, tmp_path):
    stock = noted(tiny, tmp_path / "stock", min_sqnr_db=None)
    assert_exits(bench(tmp_path / "run", stock, "--strict"), 1, "only for comparison")


def test_a_method_that_returns_nothing_proves_no_accuracy(tmp_path):
    book = whole_artifact("notebook").folder
    result = bench(tmp_path, book, "--method", "write", "--strict")
    assert_exits(result, 1, "returns anything", "leave --method out")


def test_a_program_without_state_is_not_excused_when_repeating_it_fails(tmp_path, monkeypatch):
    run = RemoteRunner.run

    def crashes_in_the_third_call(self, job, *rest):
        if job.iterations > 2:
            raise RunnerError("host", "the runner crashed.", "")
        return run(self, job, *rest)

    monkeypatch.setattr(RemoteRunner, "run", crashes_in_the_third_call)
    model = write_model(tmp_path / "net.py", STATELESS)
    asked = ("--target", "host", "--precision", "fp32", "--method", "step", "--iterations", "9")
    assert_exits(bench(tmp_path / "run", model, *asked), 3, "the runner crashed")


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ({}, "the very same measurement"),
        ({"device": {"id": "old", "model": "Pixel 3"}}, "different kinds of device"),
        ({"warnings": [THROTTLED]}, "throttling in the base run"),
    ],
)
def test_compare_does_not_pass_on_figures_that_could_hide_a_slowdown(
    before, reason, tiny, tmp_path
):
    bench(tmp_path / "new", tiny)
    runs = (edited(tmp_path / "new", tmp_path / "old", **before), tmp_path / "new")
    assert_exits(invoke("compare", *runs), 0, "Not judged", reason)
    assert_exits(invoke("compare", *runs, "--strict"), 1, reason)


def test_the_self_test_refuses_an_artifact_that_no_device_could_fail(tiny, tmp_path):
    stock = noted(tiny, tmp_path / "stock", min_sqnr_db=None)
    with pytest.raises(deploykit.BadInputError, match="has no floor"):
        deploykit.doctor("host", artifact=stock)


def test_tuning_a_method_that_returns_nothing_still_checks_the_device(tmp_path, monkeypatch):
    arrays = Measurement.call_arrays
    monkeypatch.setattr(
        Measurement, "call_arrays", lambda self: [[-it for it in call] for call in arrays(self)]
    )
    asked = ("--device", "host", "--precision", "fp32", "--method", "write", "--budget", "0")
    result = invoke("tune", f"{WHOLE_MODELS}:notebook", *asked, "--threads", "1", "-o", tmp_path)
    assert_exits(result, 1, "below the floor on the device")
