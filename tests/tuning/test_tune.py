import pytest

import deploykit
from deploykit.devices.runner.remote import RemoteRunner
from deploykit.support.errors import DeviceTimeoutError
from deploykit.workflows.tuning.referee import Referee, Score
from tests.support.commands import assert_exits, invoke
from tests.support.models import write_model
from tests.support.runs import WHOLE_MODELS

INT8 = deploykit.ExportOptions(precision="int8")


def test_tuning_resumes_shows_what_a_rule_bought_and_its_recipe_replays(
    conv_net, phone, tmp_path, monkeypatch
):
    runs, run = [], RemoteRunner.run
    monkeypatch.setattr(
        RemoteRunner, "run", lambda self, job, *rest: runs.append(job) or run(self, job, *rest)
    )
    hurried = deploykit.tune(
        conv_net, tmp_path / "tuned", device="virtual", options=INT8, budget_s=0
    )
    assert [it.change for it in hurried.trials] == ["deploykit, int8", "stock, int8"]
    assert "without large-depthwise" in hurried.untried
    stock_program = runs[1].program
    runs.clear()

    finished = deploykit.tune(conv_net, tmp_path / "tuned", device="virtual", options=INT8)
    assert stock_program not in [job.program for job in runs]
    assert (finished.objective, finished.untried) == ("instructions", ())
    assert finished.gain_over_stock > 2
    (ablation,) = (it for it in finished.trials if it.change == "without large-depthwise")
    assert ablation.ratio > 2
    assert not ablation.kept

    options = deploykit.ExportOptions(recipe=tmp_path / "tuned" / "recipe.json", cache=False)
    replayed = deploykit.export(conv_net, tmp_path / "replayed", options=options)
    assert replayed.manifest.sha256 == finished.artifact.manifest.sha256
    assert (tmp_path / "replayed" / "recipe.json").is_file()


def test_a_rule_that_matches_nothing_costs_no_export(phone, tmp_path):
    body = "def build():\n    return nn.Linear(32, 32).eval(), torch.ones(64, 32)"
    options = deploykit.ExportOptions(precision="fp32")
    model = write_model(tmp_path / "even.py", body)
    tuning = deploykit.tune(model, tmp_path / "out", device="virtual", options=options)
    problems = {it.change: it.problem for it in tuning.trials}
    assert problems["with odd-channels"] == "it matches nothing in this model"


def favours_stock(self, challenger, holder):
    ours, theirs = (1 if it.artifact.manifest.flow == "stock" else 2 for it in (challenger, holder))
    return Score(value=ours, ratio=ours / theirs, sqnr_db=40)


def test_the_stock_export_is_kept_where_it_measures_faster(conv_net, phone, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Referee, "_cycles", lambda self, each: favours_stock(self, each, each).value
    )
    monkeypatch.setattr(Referee, "compare", favours_stock)
    tuning = deploykit.tune(conv_net, tmp_path, device="virtual", options=INT8, budget_s=0)
    assert (tuning.recipe.flow, tuning.artifact.manifest.flow, tuning.gain_over_stock) == (
        "stock",
        "stock",
        1,
    )


def test_real_hardware_is_ranked_by_time_and_tries_threads(tmp_path):
    model = write_model(
        tmp_path / "model.py", "def build():\n    return nn.Linear(8, 8).eval(), torch.ones(4, 8)"
    )
    arguments = (
        "--device",
        "host",
        "--precision",
        "fp32",
        "--objective",
        "cpu",
        "--threads",
        "1,2",
        "--budget",
        "0",
    )
    result = invoke("tune", model, *arguments, "-o", tmp_path / "out")
    assert_exits(result, 0, "CPU time", "2 threads", "stock, fp32", "--recipe")


def test_an_emulated_clock_ranks_nothing(conv_net, phone, tmp_path):
    with pytest.raises(deploykit.BadInputError, match="emulated clock"):
        deploykit.tune(conv_net, tmp_path, device="virtual", objective="latency")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"without_rules": ["group-nrom"]}', "Did you mean"),
        ('{"format": 3}', "newer"),
        ('{"flow": "stock"}', "no precision auto"),
    ],
)
def test_a_bad_recipe_is_refused(text, said, conv_net, tmp_path):
    (tmp_path / "recipe.json").write_text(text)
    assert_exits(
        invoke("export", conv_net, "--recipe", tmp_path / "recipe.json", "-o", tmp_path / "out"),
        2,
        said,
    )


def test_a_candidate_that_times_out_does_not_end_the_search(conv_net, phone, tmp_path, monkeypatch):
    programs, run = [], RemoteRunner.run

    def second_program_hangs(self, job, *rest):
        programs.append(job.program)
        if job.program != programs[0]:
            raise DeviceTimeoutError(self.device.id, "the runner did not finish.", "")
        return run(self, job, *rest)

    monkeypatch.setattr(RemoteRunner, "run", second_program_hangs)
    monkeypatch.setattr("deploykit.workflows.tuning.api.cache_dir", lambda: tmp_path)
    tuning = deploykit.tune(conv_net, tmp_path / "out", device="virtual", options=INT8, budget_s=0)
    assert [(trial.kept, "did not finish" in str(trial.problem)) for trial in tuning.trials] == [
        (True, False),
        (False, True),
    ]


def test_fewer_instructions_do_not_win_at_the_price_of_more_cycles(
    conv_net, phone, tmp_path, monkeypatch
):
    """The stock export is made to count fewer instructions, but its cycles are the real ones."""
    monkeypatch.setattr(Referee, "compare", favours_stock)
    monkeypatch.setattr("deploykit.workflows.tuning.api.cache_dir", lambda: tmp_path)
    tuning = deploykit.tune(conv_net, tmp_path / "out", device="virtual", options=INT8, budget_s=0)
    assert (tuning.recipe.flow, tuning.gain_over_stock) == ("deploykit", 0.5)


def test_an_emulated_device_can_rank_by_estimated_cycles(conv_net, phone, tmp_path):
    arguments = ("--precision", "int8", "--objective", "cycles", "--budget", "0", "-o", tmp_path)
    assert_exits(invoke("tune", conv_net, "--device", "virtual", *arguments), 0, "estimated cycles")
    assert_exits(invoke("tune", conv_net, "--device", "host", *arguments), 2, "only on an emulated")


def test_a_model_with_methods_is_ranked_by_its_workload_or_by_one_method(phone, tmp_path):
    model, brief = f"{WHOLE_MODELS}:notebook", {"device": "virtual", "budget_s": 0}
    whole, one = (
        deploykit.tune(model, tmp_path / "tuned", method=method, **brief).trials[0]
        for method in (None, "write")
    )
    assert whole.kept
    assert one.kept
    assert whole.value > 3 * one.value  # The workload runs that layer four times.
    with pytest.raises(deploykit.BadInputError, match="no method 'erase'"):
        deploykit.tune(model, tmp_path / "tuned", method="erase", **brief)
