"""What check says of kernels, against the profile of the stock export as ARM code."""

import re
from collections import Counter

import pytest

import deploykit
from deploykit.devices.emulator.cores import CORES
from deploykit.devices.emulator.jobs import trace_job
from deploykit.devices.emulator.process import Emulator
from deploykit.devices.emulator.trace import NS_PER_CYCLE
from deploykit.devices.runner.protocol import Job
from deploykit.exporting.api import open_exporter
from deploykit.formats.config.source import ModelSource
from deploykit.formats.recipe import Recipe
from tests.support.models import write_model

MODEL = """
def build():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(),
        nn.Conv2d(32, 32, 5, padding=2, groups=32), nn.SiLU(),
        nn.Conv2d(32, 32, (2, 13), padding=(1, 6), groups=32), nn.GELU(),
        nn.Conv2d(32, 43, 1), nn.GroupNorm(1, 43),
        nn.Conv2d(43, 32, 1), nn.ReLU(),
        nn.Conv2d(32, 32, 1, groups=8), nn.AvgPool2d(2, ceil_mode=True),
        nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 16, 1),
        nn.Flatten(), nn.LayerNorm(16), nn.Linear(16, 8),
    )
    return model.eval(), (torch.randn(1, 3, 32, 32),)
"""


@pytest.fixture(scope="module", params=["int8", "fp32"])
def claimed_and_measured(request, tmp_path_factory):
    """The profile's durations are estimated cycles, the unit that `check` works in."""
    path = write_model(tmp_path_factory.mktemp("claims") / "model.py", MODEL)
    options = deploykit.ExportOptions(precision=request.param)
    with open_exporter(ModelSource.parse(path), deploykit.load_target(), options) as exporter:
        stock = exporter.candidate(Recipe(flow="stock", precision=request.param))
    job = Job(program=stock.program, inputs=stock.sample_inputs(), profile=True)
    measurement, _ = trace_job(Emulator(CORES["cortex-a76"]), deploykit.build_runner(), job)
    return deploykit.check(path, options=options), stock.manifest, measurement.kernels


def layers(report, profile):
    claimed = [it for it in report.kernels if it.op in ("convolution", "linear")]
    return zip(claimed, [it for it in profile if re.search("GEMM|DWConv", it.name)], strict=True)


def test_each_layer_gets_the_kernel_and_the_precision_claimed(claimed_and_measured):
    report, _, profile = claimed_and_measured
    for claim, kernel in layers(report, profile):
        assert claim.kernel.split()[-1] in kernel.name.split()
        assert ("QC8" in kernel.name) == (claim.precision == "int8")


def test_fallbacks_partitions_and_tables_are_as_claimed(claimed_and_measured):
    report, manifest, profile = claimed_and_measured
    assert report.partitions == manifest.partitions
    claimed = {it.op for it in report.kernels if not it.delegated} - {"view"}
    assert claimed == {it.name.partition(".")[0] for it in profile if not it.delegated} - {
        "et_view"
    }
    tables = sum("lookup table" in it.kernel for it in report.kernels)
    assert tables == sum(bool(re.match("Invalid Unary|GELU", it.name)) for it in profile) * (
        report.precision == "int8"
    )


def test_hidden_transposes_and_conversions_are_as_claimed(claimed_and_measured):
    report, _, profile = claimed_and_measured
    claimed = Counter(it.op for it in report.kernels)
    # A transpose of a single pixel moves nothing, and takes no measurable time.
    assert claimed["transpose"] == sum(
        it.name.startswith("Transpose") and it.duration_ns > 1000 * NS_PER_CYCLE for it in profile
    )
    assert claimed["conversion"] == sum(it.name.startswith("Convert") for it in profile)


def test_estimated_shares_are_near_the_measured_ones(claimed_and_measured):
    report, _, profile = claimed_and_measured
    total = sum(it.duration_ns for it in profile)
    for claim, kernel in layers(report, profile):
        assert claim.share == pytest.approx(kernel.duration_ns / total, rel=0.25, abs=0.03)
