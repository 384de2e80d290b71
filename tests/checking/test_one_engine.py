"""`check` says the same of a model as of the .pte that the stock flow makes of it."""

from collections import Counter

import pytest

import deploykit
from deploykit.backends.xnnpack.stock import stock_program
from deploykit.exporting.api import open_exporter
from deploykit.formats.catalog import explanations
from deploykit.formats.config.source import ModelSource
from deploykit.formats.number_format import NumberFormat
from tests.support.models import write_model

MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(16, 16, 7, padding=3, groups=16), nn.Sigmoid(),
            nn.Conv2d(16, 24, 1, groups=4), nn.GroupNorm(2, 24),
            nn.Conv2d(24, 48, 3, groups=2), nn.ReLU(),
            nn.Conv2d(48, 13, 1),
        )
        self.head = nn.Linear(13, 16)

    def forward(self, x):
        rows = self.head(self.body(x).permute(0, 2, 3, 1))
        return rows[0] @ rows[0].transpose(1, 2), rows > 0

def rows():
    return nn.Sequential(nn.Linear(64, 13), nn.LayerNorm(13)).eval(), (torch.randn(4, 64),)

def build():
    return Net().eval(), (torch.randn(1, 16, 16, 16),)
"""
IN_FLOAT = {"DK101", "DK102", "DK126", "DK202", "DK204", "DK205", "DK209", "DK214"}
ON_KERNELS = {rule.code for rule in explanations() if rule.inspects}
BY_NAME = {rule.code for rule in explanations() if rule.ops}


@pytest.mark.parametrize(
    ("name", "precision", "expected"),
    [
        ("build", "int8", IN_FLOAT | {"DK105", "DK203", "DK206", "DK207"}),
        ("build", "fp32", IN_FLOAT),
        ("rows", "int8-dynamic", {"DK103", "DK126", "DK202", "DK207"}),
    ],
)
def test_a_model_and_its_stock_program_have_the_same_findings(name, precision, expected, tmp_path):
    path, program = f"{write_model(tmp_path / 'model.py', MODEL)}:{name}", tmp_path / "model.pte"
    target = deploykit.load_target("arm64-baseline")
    options = deploykit.ExportOptions(precision=precision)
    with open_exporter(ModelSource.parse(path), target, options) as exporter:
        samples = [exporter.model.signature.example]
        program.write_bytes(stock_program(exporter.model, NumberFormat(precision), samples).content)
    source = deploykit.check(path, target=target, options=options)
    written = deploykit.check(program, target=target)

    def shares(report):
        found = Counter()
        for it in report.findings:
            if it.code in ON_KERNELS:
                found[it.code, it.severity] += it.share
        return found

    def places(report):
        return Counter(it.code for it in report.findings if it.code in ("DK203", "DK204"))

    def messages(report):
        """The other rules name the model's own calls and tensors, which a program lacks."""
        codes = ("DK101", "DK105", "DK126", "DK205", "DK206", "DK209")
        return sorted(it.message for it in report.findings if it.code in codes)

    assert expected <= {it.code for it in written.findings}
    assert shares(written) == pytest.approx(shares(source), abs=0.01)
    assert places(written) == places(source)
    assert messages(written) == messages(source)
    assert {it.code for it in written.findings} & BY_NAME <= {it.code for it in source.findings}
