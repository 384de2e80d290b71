"""What release 0.1 wrote must open, whole, in every later one. Never edit format_1/.

format_1/whole has an artifact and a run exactly as release 0.1 wrote them. The other records are
text only: their programs and arrays are made again here, and only the programs' SHA-256 changes.
"""

import hashlib
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

import deploykit
from deploykit.bench.samples import read_samples
from deploykit.devices.runner.bundle import read_bundle
from deploykit.formats.config.project import find_project
from deploykit.formats.results import Results
from deploykit.reports.api import REPORTS
from deploykit.support.documents import read_document
from tests.compatibility.contents import BRIEFLY, assert_keeps, content_of
from tests.support.commands import assert_exits, invoke, rows_of

WHOLE = Path(__file__).with_name("format_1") / "whole"


@pytest.fixture(scope="module", params=["format_1"])
def _restored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    shutil.copytree(Path(__file__).with_name(request.param), folder, dirs_exist_ok=True)
    shutil.rmtree(folder / "whole")
    model, example = runpy.run_path(str(folder / "model.py"))["build"]()
    exported = torch.export.export(model, example)
    edge = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    program = edge.to_executorch().buffer
    for manifest in folder.rglob("manifest.json"):
        manifest.with_name("model.pte").write_bytes(program)
        np.save(manifest.with_name("input0.npy"), example[0])
        np.save(manifest.with_name("output0.npy"), model(*example).detach())
    digest = hashlib.sha256(program).hexdigest()
    for path in folder.rglob("*.json"):
        path.write_text(re.sub(r'(?<=sha256": ")\w+', digest, path.read_text()))
    return folder


@pytest.fixture
def stored(_restored, tmp_path):
    return shutil.copytree(_restored, tmp_path / "stored")


def test_nothing_is_lost_in_reading(stored):
    run = deploykit.load_run(stored / "run")
    recipe = deploykit.Recipe.of(deploykit.ExportOptions(recipe=stored / "artifact"))
    documents = {
        "artifact/manifest.json": deploykit.load_artifact(stored / "artifact").manifest,
        "artifact/recipe.json": recipe,
        "run/results.json": read_document(stored / "run/results.json", Results, ""),
        "target.toml": deploykit.load_target(stored / "target.toml"),
        "deploykit.toml": find_project(stored)[0],
        "bundle.json": read_bundle(stored).manifest,
        "check.json": read_document(stored / "check.json", deploykit.CheckReport, ""),
        **{f"run/{it.samples}": read_samples(run, it) for it in run.rows if it.samples},
    }
    for name, loaded in documents.items():
        assert_keeps(loaded, content_of(stored / name))


def test_the_run_is_reported_compared_and_merged(stored, tmp_path):
    run = stored / "run"
    assert "stock export takes" in invoke("report", run).output
    assert all((run / it.file).stat().st_size for it in REPORTS.values())
    assert [it.comparison.ratio for it in deploykit.compare(run, run).pairs if it.comparison] == [1]
    assert deploykit.merge([run], tmp_path / "merged").rows == deploykit.load_run(run).rows


def test_the_artifact_is_measured_with_the_run_as_its_baseline(stored, tmp_path):
    baseline = ("--baseline", stored / "run", "-o", tmp_path / "run")
    assert_exits(invoke("push-and-bench", stored / "artifact", *BRIEFLY, *baseline), 0)
    seen = [(it["role"], it["sqnr_db"] > 90) for it in rows_of(tmp_path / "run")]
    assert seen == [("subject", True), ("baseline", True)]


def test_the_project_replays_the_recipe_for_the_target(stored, tmp_path):
    assert_exits(invoke("push-and-bench", "--project", stored, *BRIEFLY, "-o", tmp_path / "run"), 0)
    seen = [(it["name"], it["target"], it["precision"]) for it in rows_of(tmp_path / "run")]
    assert seen == [("model", "desk", "fp32"), ("model (stock)", "desk", "fp32")]


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("artifact/manifest.json", "push-and-bench artifact --device host"),
        ("artifact/recipe.json", "export model.py --recipe artifact -o out"),
        ("run/results.json", "report run"),
        ("run/samples/*.json", "report run"),
    ],
)
def test_a_newer_format_is_refused_before_its_keys_are_read(file, command, stored, monkeypatch):
    for path in stored.glob(file):
        path.write_text('{"format": 99, "new_key": 1}')
    monkeypatch.chdir(stored)
    assert_exits(invoke(*command.split()), 2, "has format 99", "Upgrade deploykit")


def test_a_program_that_the_release_wrote_still_runs_on_the_phone(phone, tmp_path):
    where = ("--device", "virtual", "--no-profile", "-o", tmp_path)
    assert_exits(invoke("push-and-bench", WHOLE / "artifact", *where), 0)
    (row,) = deploykit.load_run(tmp_path).rows
    assert (row.precision, row.sqnr_db > 25, row.instructions > 0) == ("int8", True, True)


def test_its_runner_is_refused_with_the_advice_to_build_it_again(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(tmp_path))
    own = tmp_path / "own-runners" / "arm64-v8a-xnnpack"
    own.mkdir(parents=True)
    shutil.copy(WHOLE.with_name("bundle.json"), own)
    packed = shutil.make_archive(str(tmp_path / "runner"), "zip", own)
    assert_exits(invoke("runner", "build"), 3, "Build it again", "runner forget --abi arm64-v8a")
    assert_exits(invoke("runner", "forget"), 0, "The standard runner is used again")
    assert_exits(invoke("runner", "import", packed), 3, "Build it again")
    assert not own.exists()


def test_a_run_of_format_1_learns_its_shapes_from_the_inputs_that_it_kept():
    (row,) = deploykit.load_run(WHOLE / "run").rows
    assert (row.input_shapes, row.dynamic) == (((1, 16, 8),), True)
