"""release_0_2/ is exactly as that release wrote it, apart from the model files. Never edit it."""

import shutil
from pathlib import Path

import pytest

import deploykit
from deploykit.bench.samples import read_samples
from deploykit.formats.config.project import find_project
from deploykit.formats.results import Results
from deploykit.formats.tradeoff import TradeoffRecord
from deploykit.support.documents import read_document
from tests.compatibility.contents import BRIEFLY, assert_keeps, content_of
from tests.support.commands import assert_exits, invoke, rows_of


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("release_0_2"), tmp_path / "stored")


def test_nothing_is_lost_in_reading(stored):
    run, plan = deploykit.load_run(stored / "run"), stored / "plans/plan-1"
    artifacts = sorted(stored.glob("run/artifacts/*"))
    documents = {
        "run/results.json": read_document(stored / "run/results.json", Results, ""),
        "plans/tradeoff.json": read_document(stored / "plans/tradeoff.json", TradeoffRecord, ""),
        "deploykit.toml": find_project(stored)[0],
        plan / "recipe.json": deploykit.Recipe.of(deploykit.ExportOptions(recipe=plan)),
        **{it / "manifest.json": deploykit.load_artifact(it).manifest for it in artifacts},
        **{f"run/{it.samples}": read_samples(run, it) for it in run.rows},
    }
    assert len(documents) == 10
    for name, loaded in documents.items():
        assert_keeps(loaded, content_of(stored / name))


def test_methods_with_shared_state_are_measured_with_the_run_as_their_baseline(stored, tmp_path):
    (artifact,) = stored.glob("run/artifacts/stream-*")
    baseline = ("--baseline", stored / "run", "--no-profile", "-o", tmp_path / "run")
    assert_exits(invoke("push-and-bench", artifact, *BRIEFLY, *baseline), 0)
    seen = [(it["role"], it["sqnr_db"] > 90) for it in rows_of(tmp_path / "run")]
    assert sorted(seen) == [("baseline", True)] * 3 + [("subject", True)] * 3


def test_the_project_replays_its_recipe(stored, tmp_path):
    assert_exits(invoke("push-and-bench", "--project", stored, *BRIEFLY, "-o", tmp_path / "run"), 0)
    (artifact,) = tmp_path.glob("run/artifacts/*")
    assert deploykit.load_artifact(artifact).manifest.app_runtime_version == "1.0"
