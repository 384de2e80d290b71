import json
import shutil
import threading
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from rich.console import Console

import deploykit
from deploykit import BadInputError, BenchOptions, ExportOptions
from deploykit.backends.xnnpack.planning import variant
from deploykit.devices.runner.remote import RemoteRunner
from deploykit.devices.turns import taking_turn
from deploykit.exporting import method_planner
from deploykit.exporting.exporter import Exporter
from deploykit.reports.tradeoff import render_tradeoff, render_tradeoff_page
from deploykit.support.errors import RunnerError
from tests.support.commands import assert_exits, invoke
from tests.support.kills import contents, each_kill, states_of
from tests.support.models import write_model

METRIC = "<b>error</b>[red]"
MODEL = f"""
LOWER_IS_BETTER = True

def build():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 1)]
    return nn.Sequential(*layers).eval(), torch.rand(1, 3, 24, 24)

def evaluate(run):
    model, image = build()
    with torch.no_grad():
        return {{"{METRIC}": (run(image) - model(image)).abs().max()}}
"""
BRIEFLY = BenchOptions(rounds=1, warmup=0, iterations=2)


def counted(patch, module, name):
    calls, function = [], getattr(module, name)
    patch.setattr(module, name, lambda *given: calls.append(name) or function(*given))
    return calls


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    home = tmp_path_factory.mktemp("tradeoff")
    (home / "photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (6, 24, 24, 3))):
        Image.fromarray(pixels.astype("uint8")).save(home / "photos" / f"{index}.png")
    model = write_model(home / "net.py", MODEL)
    options = ExportOptions(calibration=home / "photos", image_normalize="0..1", precision="int8")
    with pytest.MonkeyPatch.context() as patch:
        work = [counted(patch, method_planner, "rewrite"), counted(patch, variant, "calibrate")]
        fresh = replace(options, cache=False)
        result = deploykit.tradeoff(
            model, home / "out", device="host", options=fresh, bench_options=BRIEFLY
        )
    flags = ("--calibration", home / "photos", "--image-normalize", "0..1", "--precision", "int8")
    command = ("tradeoff", model, *flags, "--device", "host", "--rounds", 1, "--iterations", 2)
    return SimpleNamespace(model=model, options=options, result=result, work=work, command=command)


def text_of(result):
    console = Console(width=200)
    with console.capture() as captured:
        console.print(render_tradeoff(result))
    return captured.get()


def test_the_plans_go_from_int8_to_fp32_and_each_is_a_measured_artifact(made):
    points = made.result.points
    assert len(points) >= 3
    assert (points[0].layer_precisions, points[-1].layer_precisions) == ({"int8": 1}, {"fp32": 1})
    assert all(rough.sqnr_db < fine.sqnr_db for rough, fine in pairwise(points))
    assert points[0].row.metrics[METRIC].exported > 100 * points[-1].row.metrics[METRIC].exported
    for point in points:
        artifact = deploykit.load_artifact(made.result.folder / point.name)
        assert artifact.manifest.sha256 == point.row.artifact_sha256
        assert point.cost > 0
    assert made.result.exit_code == 0


def test_the_plans_share_their_calibrations_and_one_rewriting_beside_that_for_fp32(made):
    rewritings, calibrations = made.work
    # One calibration is of the plain graph, and one of the equalized graph.
    assert (len(rewritings) <= 2, len(calibrations)) == (True, 2)


def test_a_recipe_replays_to_the_same_program_without_the_shared_work(made, tmp_path):
    point = made.result.points[1]
    options = replace(made.options, recipe=made.result.folder / point.name, cache=False)
    again = deploykit.export(made.model, tmp_path, target=point.row.target, options=options)
    assert again.manifest.sha256 == point.row.artifact_sha256


def test_max_drop_names_a_plan_and_a_second_run_replaces_only_its_own_files(made, tmp_path):
    folder, points = shutil.copytree(made.result.folder, tmp_path / "out"), made.result.points
    (folder / points[-1].name / "notes.txt").write_text("mine")
    result = invoke(*made.command, "--step", 80, "--max-drop", 1e-5, "-o", folder)
    assert_exits(result, 0, "The fastest within --max-drop 1e-05 is plan-2", "not a phone's")
    listed = json.loads((folder / "tradeoff.json").read_text())["points"]
    assert [point["name"] for point in listed] == ["plan-1", "plan-2"]
    assert [file.name for file in (folder / points[-1].name).iterdir()] == ["notes.txt"]
    assert replace(made.result, max_drop=0, points=points[:1]).exit_code == 1


@pytest.mark.parametrize("is_first", [True, False])
def test_a_kill_at_any_moment_does_not_block_the_rerun(is_first, made, tmp_path):
    folder = tmp_path / "out"
    if not is_first:
        shutil.copytree(made.result.folder, folder)

    def run():
        settings = {"options": made.options, "bench_options": BRIEFLY, "step_db": 80}
        deploykit.tradeoff(made.model, folder, device="host", **settings)
        return sorted(contents(folder))

    with states_of(folder) as states:
        finished = run()
    assert [name for name in finished if "/" not in name] == [
        *("plan-1", "plan-2", "tradeoff.html", "tradeoff.json")
    ]
    # A rerun takes a second, so only some of the states that differ in their visible files get one.
    distinct = {frozenset(name for name in it if "/." not in name): it for it in states}
    for _ in each_kill(folder, list(distinct.values())[1::3]):
        assert run() == finished


def test_a_plan_that_fails_on_the_device_keeps_its_row_and_fails_the_command(
    made, tmp_path, monkeypatch
):
    run = RemoteRunner.run

    def crash_on_the_first(self, job, *rest):
        if job.program.parent.name == "plan-1":
            raise RunnerError("host", "it crashed.", "Try again.")
        return run(self, job, *rest)

    monkeypatch.setattr(RemoteRunner, "run", crash_on_the_first)
    assert_exits(invoke(*made.command, "--step", 80, "-o", tmp_path), 3, "plan-1 failed", "plan-2")


def on_the_phone(made, folder, monkeypatch, before_fp32):
    """Calls `before_fp32` once the phone has a job, and before the last plan is exported."""
    has_job, run, candidate = threading.Event(), RemoteRunner.run, Exporter.candidate

    def waiting(self, recipe):
        if recipe.precision == "fp32":
            assert has_job.wait(300)
            before_fp32()
        return candidate(self, recipe)

    monkeypatch.setattr(RemoteRunner, "run", lambda *given: has_job.set() or run(*given))
    monkeypatch.setattr(Exporter, "candidate", waiting)
    return deploykit.tradeoff(
        made.model, folder, device="virtual", options=made.options, step_db=80
    )


def test_an_emulator_gets_a_core_to_count_a_plan_while_the_next_is_exported(
    made, phone, tmp_path, monkeypatch, request
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    seen = []
    result = on_the_phone(made, tmp_path, monkeypatch, lambda: seen.append(torch.get_num_threads()))
    assert (seen, torch.get_num_threads()) == ([1], 2)
    in_int8, in_fp32 = result.points
    assert in_int8.row.instructions < in_fp32.row.instructions / 2
    assert in_int8.row.metrics[METRIC].exported > 100 * in_fp32.row.metrics[METRIC].exported


def test_an_interrupted_export_ends_the_count_and_frees_the_phone(
    made, phone, tmp_path, monkeypatch
):
    def interrupt():
        raise KeyboardInterrupt

    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        on_the_phone(made, tmp_path, monkeypatch, interrupt)
    assert not [it for it in set(threading.enumerate()) - threads if "Pool" in it.name]
    assert not list(tmp_path.iterdir())
    with phone.connect() as device, taking_turn(device, wait_s=0) as turn:
        assert turn.shell("echo free").output.strip() == "free"


def test_emulated_figures_are_instructions_and_never_a_time(made):
    def emulated(point, instructions):
        device = point.row.device.model_copy(update={"emulated": True})
        row = point.row.model_copy(update={"device": device, "instructions": instructions})
        return point.model_copy(update={"row": row})

    points = tuple(map(emulated, made.result.points, (7_000_000, 6_000_000)))
    result = replace(made.result, points=points)
    page = render_tradeoff_page(result).partition("<body>")[2].partition("<script>")[0]
    for shown in (text_of(result), page):
        assert "7.00 M" in shown
        assert "plan-2 is both faster and more exact than plan-1" in shown
        assert " ms" not in shown


def test_a_metrics_name_stays_text(made):
    assert METRIC in text_of(made.result)
    assert "<b>error" not in (made.result.folder / "tradeoff.html").read_text()


@pytest.mark.parametrize("name", ["tradeoff.html", "tradeoff.json"])
def test_a_file_of_the_users_is_never_overwritten(name, made, tmp_path):
    shutil.copytree(made.result.folder / "plan-1", tmp_path / "plan-1")
    (tmp_path / name).write_text("mine")
    with pytest.raises(BadInputError, match=name):
        deploykit.tradeoff(made.model, tmp_path, device="host")
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--step", "0"], "--step cannot be 0"),
        (["--threads", "1,2"], "one thread count"),
        (["--max-drop", "0.1"], "has no evaluate()"),
    ],
)
def test_bad_input_costs_no_export(flags, said, conv_net, tmp_path):
    assert_exits(invoke("tradeoff", conv_net, "--device", "host", *flags, "-o", tmp_path), 2, said)
    assert not list(tmp_path.iterdir())
