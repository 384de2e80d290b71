"""A command that is killed at any moment leaves nothing false, loses nothing, and runs again."""

import signal
import zipfile
from contextlib import suppress

import numpy as np
import pytest

import deploykit
from deploykit import BadInputError
from deploykit.formats.artifact import write_artifact
from deploykit.reports.api import REPORT_FILES
from tests.support.commands import assert_exits, invoke, spawn
from tests.support.kills import contents, each_kill, states_of
from tests.support.models import write_model
from tests.support.runs import BRIEFLY, bench, renamed

KILLED = "import os, signal\nos.kill(os.getpid(), signal.SIGKILL)"
SCALED = "def build(by=1):\n    return nn.ReLU().eval(), float(by) * torch.ones(4)\n"


def has_passed(folder):
    """Whether any of its files says so."""
    reports = [folder / name for name in REPORT_FILES if (folder / name).exists()]
    said = any("Passed" in path.read_text() for path in reports)
    return said or not deploykit.load_run(folder).exit_code


def strays(folder):
    """What a run folder holds that none of its rows accounts for."""
    places = [place for row in deploykit.load_run(folder).rows for place in row.places]
    known = {"results.json", *REPORT_FILES, "samples", "artifacts", *places}
    return {
        name
        for name in contents(folder)
        if name.endswith(".partial") or "/".join(name.split("/")[:2]) not in known
    }


def programs(folder):
    """The programs that the run has measured, and can measure again as a baseline."""
    rows = [row for row in deploykit.load_run(folder).subjects if row.measured]
    kept = [deploykit.load_artifact(folder / row.artifact) for row in rows]
    assert all(each.sample_inputs() and each.reference_outputs() for each in kept)
    return {each.manifest.sha256 for each in kept}


def once_begun(states):
    """The states from the command's first change to results.json. Before, it removes reports."""
    first = next(
        at for at, it in enumerate(states) if it["results.json"] != states[0]["results.json"]
    )
    return states[first:]


@pytest.fixture
def run(tiny, tmp_path):
    assert_exits(bench(tmp_path / "run", tiny), 0, "Passed")
    return tmp_path / "run"


@pytest.mark.parametrize("as_baseline", [False, True])
def test_a_kill_during_the_export_takes_the_verdict_and_nothing_else(
    as_baseline, run, tiny, tmp_path
):
    (model := tmp_path / "model.py").write_text(KILLED)
    against = ("--baseline", run) if as_baseline else ()
    done = spawn("push-and-bench", model, *BRIEFLY, "--device", "host", *against, "-o", run)
    assert done.returncode == -signal.SIGKILL
    assert not has_passed(run)
    assert_exits(bench(tmp_path / "next", tiny, "--baseline", run), 0, "tiny (baseline)")
    assert_exits(bench(run, tiny, "--resume"), 0, "Keeping", "Passed: 1")


def test_a_model_that_fails_takes_the_verdict_and_a_mistyped_command_does_not(run, tiny, tmp_path):
    model, before = write_model(tmp_path / "model.py", SCALED), contents(run)
    for mistyped in (
        [f"{model}:biuld"],
        [model, "--method", "froward"],
        [model, "--calibration", tmp_path / "absent"],
        [tiny, "--pin", "huge"],
    ):
        assert_exits(bench(run, *mistyped), 2)
        assert contents(run) == before
    assert_exits(bench(run, write_model(model, "def build():\n    raise OSError('no weights')")), 2)
    assert not has_passed(run)
    assert_exits(bench(run, tiny, "--resume"), 0, "Keeping", "Passed: 1")


def test_data_that_is_refused_takes_the_verdict(run, tmp_path):
    (tmp_path / "data").mkdir()
    model = write_model(tmp_path / "model.py", SCALED)
    assert_exits(bench(run, model, "--calibration", tmp_path / "data"), 2, "holds no sample")
    assert not has_passed(run)


def test_a_run_that_is_killed_anywhere_has_not_passed_and_keeps_a_baseline(
    run, tiny, tmp_path, monkeypatch
):
    (run / "samples/mine.json").write_text("mine")
    other, old = renamed(tiny, tmp_path / "other", "other"), programs(run)
    with states_of(run) as states:
        assert_exits(bench(run, other), 0)
    verdicts = []
    for _ in each_kill(run, once_begun(states)):
        rows = deploykit.load_run(run).rows
        verdicts.append(has_passed(run))
        if verdicts[-1]:
            assert [(row.name, row.measured) for row in rows] == [("other", True)]
        assert programs(run) == old
    assert verdicts == sorted(verdicts) != [True] * len(verdicts)
    monkeypatch.setattr("deploykit.workflows.push_and_bench.write_reports", lambda run: run)
    # The earlier model returns too, which must not find its half removed copy good enough.
    for _ in each_kill(run, states):
        assert_exits(bench(run, tiny, other, "--resume"), 0, "Passed: 2")
        assert (programs(run), strays(run)) == (old, {"samples/mine.json"})


def test_a_killed_run_does_not_spoil_the_baseline_that_it_was_to_replace(tiny, phone, tmp_path):
    run = tmp_path / "main"
    again = (run, tiny, "--no-estimate", "--baseline", run)
    bench(*again[:3], device="virtual")
    with states_of(run) as states:
        assert_exits(bench(*again, device="virtual"), 0, "Passed")
    begun = once_begun(states)
    for _ in each_kill(run, begun):
        assert programs(run)
        assert not has_passed(run) or deploykit.load_run(run).subjects[0].comparison
    for _ in each_kill(run, begun[:1]):
        assert_exits(bench(*again, device="virtual"), 0, "Passed: 2")
        assert not strays(run)


@pytest.mark.parametrize("is_input", [False, True])
def test_a_killed_merge_has_not_passed_and_runs_again(is_input, run, heavy, tmp_path, monkeypatch):
    monkeypatch.setattr("deploykit.workflows.merge.write_reports", lambda run: run)  # For speed.
    bench(tmp_path / "other", heavy)
    runs = [tmp_path / "other", *[run] * is_input]
    with states_of(run) as states:
        merged = deploykit.merge(runs, run).rows
    for state in each_kill(run, states):
        if any("heavy" in name for name in state) and has_passed(run):
            assert deploykit.load_run(run).rows == merged
        assert deploykit.merge(runs, run).rows == merged
        assert (len(programs(run)), strays(run)) == (len(runs), set())


def test_a_killed_report_leaves_nothing_behind_the_next(run):
    with states_of(run) as states:
        deploykit.write_reports(run)
    for _ in each_kill(run, states[1:2]):
        assert strays(run)
        deploykit.write_reports(run)
        assert not strays(run)


def test_a_killed_export_never_leaves_a_new_input_beside_an_old_output(tmp_path):
    model, folder = write_model(tmp_path / "relu.py", SCALED), tmp_path / "out"
    old = deploykit.export(model, folder)
    (folder / "notes.txt").write_text("mine")
    with states_of(folder) as states:
        new = deploykit.export(model, folder, options=deploykit.ExportOptions(model_args={"by": 2}))
    assert old.manifest.sha256 == new.manifest.sha256
    written = (new.manifest, new.program.read_bytes(), new.sample_inputs(), new.reference_outputs())
    recipe, loaded = new.recipe(), set()
    for _ in each_kill(folder, states):
        with suppress(BadInputError):
            left = deploykit.load_artifact(folder)
            assert np.array_equal(left.sample_inputs(), left.reference_outputs())
            loaded.add(left.sample_inputs()[0].max())
        write_artifact(folder, *written, recipe)
        assert contents(folder) == states[-1]
    assert loaded == {1, 2}


def test_a_killed_init_is_completed_by_the_next_with_its_budgets(tmp_path):
    folder = tmp_path / "new"
    with states_of(folder) as states:
        deploykit.init(folder, ci=True)
    for _ in each_kill(folder, states):
        deploykit.init(folder, ci=True)
        assert contents(folder) == states[-1]


def test_a_packed_runner_is_whole_or_absent_and_replaces_no_other_archive(tmp_path):
    (folder := tmp_path / "out").mkdir()
    with zipfile.ZipFile(photos := tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cat.jpg", "precious")
    assert_exits(invoke("runner", "export", "-o", photos), 2, "is no bundle")
    assert zipfile.ZipFile(photos).namelist() == ["cat.jpg"]
    with states_of(folder) as states:
        deploykit.export_runner(folder / "runner.zip")
    for state in each_kill(folder, states[1:]):
        assert "runner.zip" not in state or zipfile.is_zipfile(folder / "runner.zip")
        deploykit.export_runner(folder / "runner.zip")
        assert list(contents(folder)) == ["runner.zip"]
