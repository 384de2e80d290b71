"""With default options, an artifact is right on inputs that its export never saw."""

import numpy as np
import pytest
import torch
from torch import nn

import deploykit
from deploykit.support.accuracy import sqnr_db
from tests.support.commands import assert_exits, invoke
from tests.support.models import Function, export_module, worst_db, write_model

# No emulation is needed for this target, which has every format but fp16.
NO_FP16 = "arm64-baseline"


def segmenter():
    body = [layer for _ in range(2) for layer in (nn.Conv2d(64, 64, 1, bias=False), nn.ReLU())]
    return nn.Sequential(nn.Conv2d(3, 64, 3, 2, bias=False), nn.ReLU(), *body).eval()


def perceptron(width=128):
    layers = [layer for _ in range(3) for layer in (nn.Linear(width, width, bias=False), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


@pytest.mark.parametrize(
    ("backend", "placeholder"), [("xnnpack", torch.rand), ("qnnpack", torch.zeros)]
)
def test_without_data_no_scale_of_the_inputs_is_assumed(backend, placeholder, tmp_path):
    model, shape = segmenter(), (1, 3, 24, 24)
    artifact = export_module(model, (placeholder(shape),), tmp_path, samples=0, backend=backend)
    unseen = [(torch.randn(shape) * scale,) for scale in (1e-5, 1, 255, 32768 * 8)]
    assert worst_db(artifact, model, unseen) > 25
    assert not artifact.manifest.verification.timing_only


def test_without_data_raw_features_of_any_scales_survive_and_the_rest_is_quantized(tmp_path):
    model, scales = perceptron(), torch.logspace(0, 4, 128)
    model[0].weight.data /= scales
    artifact = export_module(model, (torch.randn(16, 128),), tmp_path, samples=0, effort="high")
    assert worst_db(artifact, model, [(torch.randn(16, 128) * scales,)]) > 25
    assert artifact.manifest.layer_precisions["int8-dynamic"] > 0.6
    assert artifact.manifest.verification.unjudged == ("it was verified on no unseen real input",)


def test_without_data_fp16_is_only_for_tensors_that_no_input_makes_overflow(tmp_path):
    def depthwise():
        return nn.Conv2d(32, 32, 5, groups=32)

    layers = (nn.Conv2d(3, 32, 1), nn.ReLU(), depthwise(), nn.ReLU6(), depthwise(), nn.ReLU6())
    model, shape = nn.Sequential(*layers, depthwise()), (1, 3, 32, 32)
    artifact = export_module(model, (torch.randn(shape),), tmp_path, samples=0)
    assert artifact.manifest.layer_precisions["fp16"] > 0.3
    assert worst_db(artifact, model, [(torch.randn(shape) * scale,) for scale in (1, 1e5)]) > 25


def test_an_example_of_zeros_does_not_pass_for_evidence(tmp_path):
    model = perceptron()
    model[0].weight.data[0] *= 3000  # This channel would use up the next layer's int8 range.
    model[2].weight.data[:, 0] /= 3000
    artifact = export_module(model, (torch.zeros(16, 128),), tmp_path, samples=0)
    assert worst_db(artifact, model, [(torch.randn(16, 128),)]) > 25


def test_copies_of_the_example_are_no_data(tmp_path):
    model, example = perceptron(), (torch.rand(16, 128),)
    artifact = export_module(model, example, tmp_path, samples=[example] * 12)
    assert worst_db(artifact, model, [(torch.randn(16, 128),)]) > 25


def test_int8_without_data_is_for_timing_only(tmp_path):
    body = "def build():\n    return nn.Linear(64, 64).eval(), torch.rand(16, 64)"
    model, out = write_model(tmp_path / "model.py", body), tmp_path / "out"
    assert_exits(invoke("export", model, "--precision", "int8", "-o", out), 0, "for timing only")
    manifest = deploykit.load_artifact(out).manifest
    assert (manifest.layer_precisions, manifest.verification.timing_only) == ({"int8": 1}, True)
    briefly = ("--device", "host", "--rounds", "1", "--iterations", "2", "--no-profile")
    run = invoke("push-and-bench", out, *briefly, "--strict", "-o", tmp_path / "run")
    assert (run.exit_code != 0, "Passed" in run.output) == (True, False)
    handoff = invoke("handoff", out, "--package", "com.example", "-o", tmp_path / "src")
    assert_exits(handoff, 2, "timing")


def test_tune_without_data_keeps_no_plan_that_needs_data(phone, tmp_path):
    body = "def build():\n    return nn.Conv2d(16, 32, 3).eval(), torch.randn(1, 16, 24, 24)"
    model = write_model(tmp_path / "model.py", body)
    tuning = deploykit.tune(model, tmp_path / "out", device="virtual", budget_s=0)
    assert not tuning.artifact.manifest.verification.timing_only
    assert "int8 cannot be verified" in " ".join(str(each.problem) for each in tuning.trials)


@pytest.mark.parametrize("quiet", [range(40, 200), range(101, 103)], ids=["most", "two"])
def test_every_part_of_sorted_data_keeps_the_floor(quiet, tmp_path):
    def clips():
        return [(torch.randn(8, 128) * (0.02 if at in quiet else 1),) for at in range(200)]

    model, data = perceptron(), clips()
    artifact = export_module(model, data[0], tmp_path, samples=data, target=NO_FP16)
    checked = artifact.manifest.verification
    assert worst_db(artifact, model, clips()) > 21
    assert worst_db(artifact, model, data) >= checked.sqnr_db - 0.01
    assert checked.samples_run == checked.samples_given == 200


def with_a_rare_sample():
    """One sample is as loud as the others, but only in channels that the model hardly uses."""
    model, data = perceptron(), list(torch.randn(60, 8, 128))
    model[0].weight.data[:, 64:] /= 300
    data[50][:, :64] /= 100
    return model, [(each,) for each in data]


def test_a_sample_that_steered_nothing_keeps_the_floor_too(tmp_path):
    model, data = with_a_rare_sample()
    artifact = export_module(model, data[0], tmp_path, samples=data, target=NO_FP16)
    assert worst_db(artifact, model, data) >= 25


@pytest.mark.parametrize("drive", ["", "def drive(app, sample):\n    app.encode(sample)"])
def test_a_model_with_named_methods_is_run_on_all_of_its_data(drive, tmp_path):
    model, data = with_a_rare_sample()
    torch.save((model.state_dict(), [each for (each,) in data]), tmp_path / "saved.pt")
    body = f"""
import deploykit
from tests.exporting.test_unseen_inputs import perceptron

WEIGHTS, DATA = torch.load({str(tmp_path / "saved.pt")!r})

def build():
    module = nn.ModuleDict({{"encode": perceptron()}})
    module.encode.load_state_dict(WEIGHTS)
    return module.eval(), {{"encode": deploykit.Method(DATA[0])}}

def calibration():
    return DATA

{drive}
"""
    artifact = deploykit.export(
        write_model(tmp_path / "model.py", body), tmp_path / "out", target=NO_FP16
    )
    assert worst_db(artifact, model, data, method="encode") >= 25
    assert artifact.manifest.verification.samples_run == 60


def test_a_program_is_judged_on_the_tokens_that_it_generates_itself(tmp_path):
    """In int8 the two logits tie, and the first of them leads to a step that int8 ruins."""
    body = """
    import deploykit

    class Chooser(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.next = nn.Linear(32, 2, bias=False), nn.Linear(32, 32, bias=False)
            self.head.weight.data[:] = torch.tensor([[1.0], [1.0001]])

        def choose(self, x):
            return self.head(x)

        def step(self, x):
            return self.next(x)

    def build():
        methods = {name: deploykit.Method(torch.rand(4, 32)) for name in ("choose", "step")}
        return Chooser().eval(), methods

    def calibration():
        return torch.rand(8, 4, 32)

    def drive(app, sample):
        token = int(app.choose(sample)[0].argmax())
        yield token
        app.step(sample * (1 if token else 100))
    """
    options = deploykit.ExportOptions(precision="int8")
    artifact = deploykit.export(
        write_model(tmp_path / "model.py", body), tmp_path / "out", options=options
    )
    sample = torch.rand(4, 32)
    with deploykit.open_artifact(artifact) as run:
        scale = 1 if run(sample, method="choose")[0][0].argmax() else 100
        usual, found = (run(sample * each, method="step")[0] for each in (1, scale))
    assert sqnr_db(usual * scale, found) > 21


def test_past_the_bound_the_samples_that_run_are_spread(tmp_path, monkeypatch):
    monkeypatch.setattr("deploykit.verification.calls.MOST_CALLS", 10)
    monkeypatch.setattr("deploykit.frontend.data.samples.MOST_TESTS", 0)
    seen, data = [], [(torch.full((4,), float(at)),) for at in range(100)]
    model = nn.ReLU()
    model.register_forward_pre_hook(
        lambda _, given: seen.append(given[0][0].item()) if type(given[0]) is torch.Tensor else None
    )
    checked = export_module(model, data[0], tmp_path, samples=data, precision="fp32")
    assert checked.manifest.verification.samples_run == 10
    assert np.diff([*sorted(seen[-10:]), 100]).max() < 20


def test_a_sample_that_the_model_itself_fails_on_is_named(tmp_path):
    table, layer = nn.Embedding(10, 64), nn.Linear(64, 64)
    data = [(torch.randint(10, (8,)),) for _ in range(40)]
    data[38][0][0] = 10
    model = Function(lambda ids: layer(table(ids)), table, layer)
    with pytest.raises(deploykit.BadInputError, match=r"index out of range.*sample 39"):
        export_module(model, data[0], tmp_path, samples=data)


def test_an_unseeded_model_file_gives_the_same_artifact_from_the_cache(tmp_path):
    body = """
    import random
    import numpy as np

    SCALE = random.uniform(1, 2) * np.random.uniform(1, 2)

    def build():
        return nn.Linear(64, 64).eval(), torch.randn(16, 64) * SCALE

    def calibration():
        return torch.randn(8, 16, 64) * np.random.uniform(1, 2)
    """
    model, flags = write_model(tmp_path / "model.py", body), ("--precision", "int8")
    assert_exits(invoke("export", model, *flags, "-o", tmp_path / "first"), 0)
    state = torch.manual_seed(5).get_state()
    assert_exits(invoke("export", model, *flags, "-o", tmp_path / "second"), 0, "Reusing")
    assert torch.equal(torch.get_rng_state(), state)
