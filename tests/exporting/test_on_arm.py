"""fp16 plans are verified on ARM code, which is less exact than this computer's."""

import platform

import numpy as np
import pytest
import torch
from torch import nn

from deploykit.devices.runner.protocol import Job
from deploykit.support.errors import SetupError
from deploykit.verification import on_arm
from tests.support.models import Function, export_module


@pytest.fixture
def drifting(monkeypatch):
    """A long sum that ARM adds up badly, and a simulation that does not foresee it."""
    for module in ("simulator", "sensitivity"):
        name = f"deploykit.backends.xnnpack.planning.{module}.summation_error"
        monkeypatch.setattr(name, lambda node, values, result: torch.zeros_like(result))
    weights = [(0.3 * torch.randn(2, 8, 1500)).softmax(-1) for _ in range(3)]
    return [(each, torch.randn(2, 1, 16).repeat(1, 1500, 1)) for each in weights]


@pytest.fixture
def arm_calls(monkeypatch):
    jobs, run = [], on_arm.run_calls
    monkeypatch.setattr(on_arm, "run_calls", lambda *given: jobs.extend(given[3]) or run(*given))
    return jobs


@pytest.fixture(params=["devices.emulator.process.find_tool", "verification.on_arm.build_runner"])
def no_emulation(request, monkeypatch):
    """An x86 computer that lacks either QEMU or the means to build the runner."""

    def missing(*_):
        raise SetupError("A tool is not installed.", "Install that tool.")

    monkeypatch.setattr(f"deploykit.{request.param}", missing)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")


def export_sum(data, folder, precision="fp16"):
    options = {"precision": precision, "min_sqnr": 40, "cache": False}
    return export_module(Function(torch.bmm), data[0], folder, samples=data, **options)


def on_phone(artifact, runner):
    result = runner.run(Job(program=artifact.program, inputs=artifact.sample_inputs()))
    return artifact.sqnr_db(result.arrays())


def test_only_the_layer_that_fails_on_arm_leaves_fp16(drifting, runner, tmp_path):
    before, after = nn.Linear(16, 16), nn.Linear(16, 64)
    model = Function(lambda weights, values: after(weights.bmm(before(values))), before, after)
    options = {"precision": "fp16", "min_sqnr": 42, "cache": False}
    artifact = export_module(model, drifting[0], tmp_path, samples=drifting, **options)
    assert on_phone(artifact, runner) > 42
    assert artifact.manifest.layer_precisions == {"fp16": 1.0}
    (region,) = artifact.manifest.float_regions
    assert ("bmm" in region.module, region.precision, "on ARM" in region.reason) == (
        True,
        "fp32",
        True,
    )
    assert not artifact.manifest.warnings


def test_blame_that_does_not_help_ends_after_two_rounds(drifting, runner, tmp_path, monkeypatch):
    blamed = []

    def an_innocent_layer(_, built):
        ((name, plan),) = built.plans.items()
        blamed.append(max(node for node, it in plan.precisions.items() if it == "fp16"))
        return {name: blamed[-1:]}

    monkeypatch.setattr("deploykit.exporting.pipeline.fp16_at_fault", an_innocent_layer)
    after = nn.Sequential(*(it for _ in range(4) for it in (nn.Linear(16, 16, False), nn.ReLU())))
    model = Function(lambda weights, values: after(weights.bmm(values)), after)
    options = {"precision": "fp16", "min_sqnr": 42, "cache": False}
    artifact = export_module(model, drifting[0], tmp_path, samples=drifting, **options)
    assert len(blamed) == 2
    assert on_phone(artifact, runner) > 90


def test_without_emulation_auto_chooses_no_fp16(drifting, runner, no_emulation, tmp_path):
    artifact = export_sum(drifting, tmp_path, "auto")
    assert on_phone(artifact, runner) > 40
    assert not artifact.manifest.verification.unjudged
    assert "Install that tool." in artifact.manifest.warnings[-1]


def test_without_emulation_fp16_on_request_is_not_judged(drifting, runner, no_emulation, tmp_path):
    artifact = export_sum(drifting, tmp_path)
    assert on_phone(artifact, runner) < 40 < artifact.manifest.verification.sqnr_db
    assert artifact.manifest.verification.unjudged == ("its fp16 layers were not verified on ARM",)


@pytest.mark.parametrize(
    ("extensions", "has_fp16"), [(["ASIMD", "ASIMDHP"], True), (["ASIMD"], False)]
)
def test_a_computer_with_arms_fp16_verifies_it_itself(
    extensions, has_fp16, no_emulation, tmp_path, monkeypatch
):
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(np, "show_config", lambda _: {"SIMD Extensions": {"baseline": extensions}})
    layer, example = nn.Linear(256, 256), (torch.randn(64, 256),)
    manifest = export_module(layer, example, tmp_path, min_sqnr=45, cache=False).manifest
    assert ("fp16" in manifest.layer_precisions) == has_fp16
    assert not manifest.verification.unjudged


def test_the_manifest_claims_no_more_than_arm_gives_and_one_safe_call_suffices(
    arm_calls, runner, tmp_path
):
    artifact = export_module(
        nn.Linear(512, 64), (torch.randn(16, 512),), tmp_path, precision="fp16"
    )
    assert artifact.manifest.verification.sqnr_db == pytest.approx(
        on_phone(artifact, runner), abs=1.5
    )
    assert len(arm_calls) == 1


def test_near_the_floor_every_call_runs_on_arm(arm_calls, tmp_path):
    example, options = (torch.randn(16, 512),), {"precision": "fp16", "min_sqnr": 45}
    artifact = export_module(nn.Linear(512, 64), example, tmp_path, **options)
    assert list(artifact.manifest.layer_precisions) == ["fp16"]
    assert len(arm_calls) >= artifact.manifest.verification.samples > 1


def test_a_plan_without_fp16_needs_no_emulator(arm_calls, tmp_path):
    export_module(nn.Linear(24, 24), (torch.randn(4, 24),), tmp_path, precision="int8-dynamic")
    assert not arm_calls
