"""What is left outside the delegate is costed truly, reported, and kept exact."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import deploykit
from deploykit.devices.emulator.cores import CORES
from deploykit.devices.emulator.jobs import trace_job
from deploykit.devices.emulator.process import Emulator
from deploykit.devices.runner.protocol import Job
from tests.support.models import Function, export_module, worst_db


def test_a_slow_op_is_named_with_its_line_and_with_the_share_that_it_takes(tmp_path):
    conv = nn.Conv2d(4, 16, 3, padding=1)

    def model(x):
        order = (x[:, :1] > 0).long().expand(1, 16, 24, 24)
        return conv(x).gather(1, order)

    artifact = export_module(Function(model, conv), (torch.randn(1, 4, 24, 24),), tmp_path)
    slowest, line = artifact.manifest.slow_ops[0], inspect.getsourcelines(model)[1] + 2
    (warning,) = (it for it in artifact.manifest.warnings if "outside the delegate" in it)
    assert f"gather at test_outside_the_delegate.py:{line} ({slowest.share:.0%})" in warning
    assert "index_select" in warning
    job = Job(program=artifact.program, inputs=artifact.sample_inputs(), profile=True)
    emulator = Emulator(CORES["cortex-a76"], "arm64-v8a")
    result, trace = trace_job(emulator, deploykit.build_runner("arm64-v8a"), job)
    (gather,) = (it.duration_ns for it in result.kernels if "gather" in it.name)
    measured = trace.counts(gather).cycles / trace.counts(result.iterations[0].wall_ns).cycles
    assert slowest.share == pytest.approx(measured, abs=0.12)


def test_constant_indexing_of_every_kind_runs_in_the_delegate(tmp_path):
    conv = nn.Conv2d(3, 16, 3, padding=1, padding_mode="circular")

    def model(frame):
        image = (frame.flip(-1).double() / 255).permute(0, 3, 1, 2).float()
        pooled, indices = F.max_pool2d(conv(image), 2, return_indices=True)
        windows = F.unfold(F.max_unpool2d(pooled, indices, 2), 3, stride=2).relu()
        return F.interpolate(F.fold(windows, (16, 16), 3, stride=2), (40, 23), mode="bicubic")

    module, example = Function(model, conv), (torch.randn(1, 16, 16, 3),)
    artifact = export_module(module, example, tmp_path, precision="fp32")
    assert {*artifact.manifest.operators} <= {"aten::index_select.out"}
    assert not artifact.manifest.slow_ops
    assert worst_db(artifact, module, [(torch.randn(1, 16, 16, 3),)]) > 100


def test_float64_stays_where_digits_cancel_and_the_other_rules_still_apply(tmp_path):
    def model(x):
        return ((x.double() / 1000 + 3000) - 3000).float().flip(0)

    module, example = Function(model), (torch.randn(2, 640),)
    artifact = export_module(module, example, tmp_path, precision="fp32")
    assert [each.rule for each in artifact.manifest.rewrites] == ["constant-index"]
    assert not artifact.manifest.warnings
    assert worst_db(artifact, module, [(torch.randn(2, 640),)]) > 100
