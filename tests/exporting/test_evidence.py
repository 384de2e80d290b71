"""What outputs mean decides the plan, and what export claims comes from its test samples."""

import pytest
import torch
from torch import nn

import deploykit
from deploykit import ExportOptions
from deploykit.quantization import calibration
from deploykit.verification.judge import Judge
from tests.support import whole_models
from tests.support.commands import assert_exits, invoke
from tests.support.models import export_module, worst_db, write_model

NO_FP16 = "arm64-baseline"
CLASSIFIER = """
def build():
    torch.manual_seed(0)
    body, head = nn.Linear(256, 256, bias=False), nn.Linear(256, 2, bias=False)
    head.weight.data *= 10
    return nn.Sequential(body, head).eval(), torch.randn(1, 256)

def calibration():
    model, data = build()[0], torch.randn(24, 1, 256)
    both = (model[1].weight @ model[0].weight).detach()
    data[5] -= 0.99 * data[5] @ both.T @ torch.linalg.pinv(both.T)  # Its logits are near zero.
    return data
"""


def test_the_line_that_the_message_gives_frees_a_classifier_from_float(phone, tmp_path):
    model, flags = (
        write_model(tmp_path / "net.py", CLASSIFIER),
        ("--target", NO_FP16, "--no-rewrite"),
    )
    held = invoke("export", model, *flags, "-o", tmp_path / "held")
    assert_exits(held, 0, "for sample 6", 'OUTPUT_KINDS = "logits"')
    assert deploykit.load_artifact(tmp_path / "held").manifest.layer_precisions["fp32"] > 0.9
    assert_exits(
        invoke("export", model, "--max-kl", "0.1", "-o", tmp_path / "x"), 2, "OUTPUT_KINDS"
    )
    write_model(model, CLASSIFIER + 'OUTPUT_KINDS = "logits"')
    freed = invoke("export", model, *flags, "-o", tmp_path / "freed")
    assert_exits(freed, 0, "mean KL divergence", "6 of 6 decisions on 6 test samples")
    assert (
        deploykit.load_artifact(tmp_path / "freed").manifest.layer_precisions.get("fp32", 0) < 0.1
    )
    measuring = ("--device", "virtual", "--no-profile", "--no-estimate", "--strict")
    run = invoke("push-and-bench", tmp_path / "freed", *measuring, "-o", tmp_path / "run")
    assert_exits(run, 0, "Passed", "mean KL divergence")


def test_the_figure_is_that_of_the_samples_that_neither_calibrated_nor_steered(
    tmp_path, monkeypatch
):
    model, data, used = nn.Linear(64, 64), [(each,) for each in torch.randn(20, 8, 64)], []
    watched, simulated = calibration.run_watched, Judge.simulated

    def calibrating(module, samples, *rest):
        used.extend(samples := list(samples))
        watched(module, samples, *rest)

    def steering(judge, *given, **keywords):
        used.extend(judge.calls)
        return simulated(judge, *given, **keywords)

    monkeypatch.setattr(calibration, "run_watched", calibrating)
    monkeypatch.setattr(Judge, "simulated", steering)
    artifact = export_module(model, data[0], tmp_path, samples=data, precision="int8", cache=False)
    unused = [call for call in data if not any(torch.equal(call[0], x) for (x,) in used)]
    (evidence,) = artifact.manifest.verification.evidence
    assert evidence.samples == len(unused) == 5
    assert evidence.value == pytest.approx(worst_db(artifact, model, unused))


def test_with_data_a_placeholder_changes_nothing(tmp_path):
    model, data = nn.Linear(64, 64, bias=False), [(each,) for each in torch.rand(12, 16, 64)]
    examples = (data[0][0], torch.zeros(16, 64), torch.full((16, 64), 1e-3), torch.randn(16, 64))
    programs = {
        export_module(model, (x,), tmp_path, samples=data, target=NO_FP16).manifest.sha256
        for x in examples
    }
    assert len(programs) == 1


def test_a_real_example_with_signs_that_the_data_lacks_stays_right(tmp_path):
    model, data = nn.Linear(64, 64), [(each,) for each in torch.rand(12, 16, 64)]
    wave = (torch.linspace(0, 40, 1024).sin().view(16, 64),)
    artifact = export_module(model, wave, tmp_path, samples=data, target=NO_FP16)
    assert worst_db(artifact, model, [wave]) > 25
    assert "has to suit both ranges" in artifact.manifest.warnings[0]


def test_too_few_samples_to_test_are_said_to_be_no_forecast(tmp_path):
    body = "def build():\n    return nn.Linear(8, 8).eval(), torch.randn(4, 8)\n"
    model = write_model(tmp_path / "net.py", body + "calibration = lambda: torch.randn(3, 4, 8)")
    result = invoke("export", model, "--target", NO_FP16, "-o", tmp_path / "out")
    assert_exits(result, 0, "none was left to test the result")


def test_accuracy_compares_the_layers_of_named_methods():
    options = ExportOptions(precision="int8")
    report = deploykit.layer_accuracy(f"{whole_models.__file__}:notebook", options=options)
    layers = [layer for layer in report.layers if layer.op == "linear"]
    assert {layer.module.rpartition(" in ")[2] for layer in layers} == {"write", "read"}
    assert all(25 < layer.own_sqnr_db < 60 for layer in layers)
    assert list(report.outputs) == ["read.output"]
