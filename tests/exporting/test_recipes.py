"""Every artifact stores its plan, and a replay searches nothing and verifies everything."""

import pytest

import deploykit
from deploykit import BadInputError, ExportOptions, VerificationError
from deploykit.devices.runner.protocol import Job
from deploykit.exporting.search.trials import Search
from deploykit.verification.judge import Judge
from tests.support import whole_models
from tests.support.commands import assert_exits, invoke
from tests.support.models import write_model

MODEL = """
def build(seed=0, outlier=500, width=64, loss=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(width, width) for _ in range(4)]
    layers[1].weight.data[0] *= outlier
    layers[2].weight.data[:, 0] /= outlier
    layers[3].weight.data[1] /= 1 + loss
    layers[3].bias.data[1] /= 1 + loss
    one, two, three, four = layers
    model = nn.Sequential(one, nn.Tanh(), two, nn.ReLU(), three, nn.Tanh(), four)
    return model.eval(), torch.randn(64, width)

def calibration():
    return torch.randn(12, 64, 64)
"""
TARGET = "arm64-baseline"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("recipes") / "net.py", MODEL)


@pytest.fixture(scope="module")
def searched(model):
    options = ExportOptions(precision="int8")
    return deploykit.export(model, model.with_name("searched"), target=TARGET, options=options)


@pytest.fixture
def no_search(monkeypatch):
    monkeypatch.setattr(Search, "run", None)
    monkeypatch.setattr(Judge, "simulated", None)


def replay(model, artifact, folder, **model_args):
    options = ExportOptions(recipe=artifact.folder, model_args=model_args)
    return deploykit.export(model, folder, target=artifact.manifest.target, options=options)


def test_a_replay_gives_the_same_program_with_the_same_evidence(
    model, searched, no_search, tmp_path
):
    assert searched.recipe().plan.methods["forward"].bases
    again = replay(model, searched, tmp_path)
    assert again.manifest.sha256 == searched.manifest.sha256
    assert again.manifest.verification == searched.manifest.verification
    assert again.recipe() == searched.recipe()


def test_retrained_weights_that_need_no_care_run_the_same_instructions(
    model, searched, no_search, runner, tmp_path
):
    both = (searched, replay(model, searched, tmp_path, seed=1, outlier=1))
    jobs = (
        Job(program=it.program, inputs=it.sample_inputs(), warmup=1, iterations=1) for it in both
    )
    first, second = (runner.run(job).iterations[0].instructions for job in jobs)
    assert both[1].manifest.layer_precisions == searched.manifest.layer_precisions
    assert both[1].manifest.sha256 != searched.manifest.sha256
    assert second == pytest.approx(first, rel=1e-3)


def test_weights_that_the_plan_ruins_are_refused_until_it_is_made_again(model, searched, tmp_path):
    with pytest.raises(VerificationError, match=r"with this recipe, .* output.*\n.*--replan"):
        replay(model, searched, tmp_path / "out", loss=500)
    flags = ("--target", TARGET, "--recipe", searched.folder, "--model-arg", "loss=500", "--replan")
    assert_exits(invoke("export", model, *flags, "-o", tmp_path / "out"), 0, "Trial 1")


def test_a_plan_for_another_graph_is_refused_by_name(searched, tmp_path):
    other = write_model(tmp_path / "net.py", MODEL.replace("nn.ReLU()", "nn.Sigmoid()"))
    with pytest.raises(BadInputError, match=r"does not fit the model: .*(sigmoid|relu)"):
        replay(other, searched, tmp_path / "out")


def test_a_folder_of_recipes_is_written_replayed_and_renewed_for_another_graph(tmp_path):
    model = write_model(tmp_path / "net.py", MODEL)
    command = (
        "export",
        model,
        "--target",
        TARGET,
        "--precision",
        "int8",
        "--recipes",
        tmp_path / "kept",
    )
    command += ("-o", tmp_path / "out")
    assert_exits(invoke(*command), 0, "Wrote the plan to")
    (path,) = (tmp_path / "kept").iterdir()
    first = path.read_text()
    write_model(model, MODEL.replace("seed=0, outlier=500", "seed=2, outlier=1"))
    assert_exits(invoke(*command), 0, "Replaying")
    assert path.read_text() == first
    write_model(model, MODEL.replace("nn.ReLU()", "nn.Sigmoid()"))
    assert_exits(invoke(*command), 0, "no longer fits", "Wrote the plan to")
    assert "sigmoid" in path.read_text()
    write_model(model, MODEL.replace("nn.ReLU()", "nn.Sigmoid()").replace("64", "32"))
    assert_exits(invoke(*command), 0, "Wrote the plan to")
    path.write_text('{"precision": "int8"}')
    assert_exits(invoke(*command), 2, "is your own file")


@pytest.mark.parametrize(
    ("source", "backend"), [(f"{whole_models.__file__}:notebook", "xnnpack"), (None, "qnnpack")]
)
def test_named_methods_and_qnnpack_replay_too(source, backend, model, tmp_path, request):
    first = deploykit.export(
        source or model, tmp_path / "a", options=ExportOptions(backend=backend)
    )
    request.getfixturevalue("no_search")
    again = replay(source or model, first, tmp_path / "b").manifest
    assert (again.backend, again.layer_precisions) == (backend, first.manifest.layer_precisions)
    assert again.verification.sqnr_db == first.manifest.verification.sqnr_db


def test_a_users_own_recipe_beside_the_artifact_is_left_alone(searched, model, tmp_path, caplog):
    options = ExportOptions(precision="int8")
    deploykit.export(model, tmp_path, target=TARGET, options=options)
    (tmp_path / "recipe.json").write_text('{"precision": "int8"}')
    deploykit.export(model, tmp_path, target=TARGET, options=options)
    assert (tmp_path / "recipe.json").read_text() == '{"precision": "int8"}'
    assert "your own file" in caplog.text
