"""Any mix of formats that the planner may choose must lower to a program that is right."""

import pytest
import torch
from torch import nn

from deploykit.backends.xnnpack.planning.kernels import Kernel, Kernels
from deploykit.backends.xnnpack.planning.planner import Planner
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.nodes import label
from tests.support.models import export_module

FP16, INT8, DYNAMIC = NumberFormat.FP16, NumberFormat.INT8, NumberFormat.INT8_DYNAMIC


class Pyramid(nn.Module):
    """A residual block whose sum is an output too, as in a feature pyramid."""

    def __init__(self):
        super().__init__()
        self.stem, self.branch, self.head = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        joined = (self.branch(x) + x).relu()
        return joined, self.head(joined)


@pytest.mark.parametrize(
    ("seed", "stem", "branch"), [(0, FP16, DYNAMIC), (1, INT8, FP16), (2, FP16, INT8)]
)
def test_a_dynamic_convolution_may_follow_a_cast(seed, stem, branch, tmp_path, monkeypatch):
    forced = {"stem": stem, "branch": branch, "head": DYNAMIC}

    def plan(self, *args, **kwargs):
        formats = {unit: forced.get(label(unit.head), NumberFormat.FP32) for unit in self.units}
        return Kernels({unit: Kernel.plain(precision) for unit, precision in formats.items()})

    monkeypatch.setattr(Planner, "plan", plan)
    torch.manual_seed(seed)
    manifest = export_module(Pyramid(), (torch.randn(1, 8, 8, 8),), tmp_path, min_sqnr=20).manifest
    assert not [warning for warning in manifest.warnings if warning.startswith("Exported")]
    assert set(manifest.layer_precisions) == set(forced.values())
