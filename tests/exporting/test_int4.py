"""4-bit weights and tables, and fitting a file to a size."""

import re

import pytest
import torch
from torch import nn

import deploykit
from deploykit.graph.linear_maps import LinearMap
from deploykit.quantization.moments import Moments
from deploykit.quantization.rounding import int4
from deploykit.support.accuracy import sqnr_db
from tests.support.models import export_module


class TwoPaths(nn.Module):
    """The large layer adds little to the result, so it alone can afford 4 bits."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.main, self.faint = nn.Linear(512, 64), nn.Linear(512, 1024)

    def forward(self, x):
        return self.main(x) + self.faint(x).view(-1, 16, 64).amax(1).tanh() / 20


def two_paths(folder, rows=1, **options):
    return export_module(TwoPaths(), (torch.randn(rows, 512),), folder, **options)


@pytest.mark.parametrize("precision", ["int4", "auto"])
def test_a_layer_gets_4_bits_only_where_the_floor_allows(precision, tmp_path):
    manifest = two_paths(tmp_path, precision=precision, min_sqnr=30).manifest
    assert manifest.layer_precisions["int4"] == pytest.approx(16 / 17, abs=0.001)
    assert precision == "auto" or [region.module for region in manifest.float_regions] == ["main"]
    assert (tmp_path / "model.pte").stat().st_size < 0.7 * 512 * 1088


def test_a_size_limit_is_met_or_the_smallest_size_is_named(tmp_path):
    """With many rows int8 is the fastest, so only the limit asks for 4 bits."""
    roomy = two_paths(tmp_path / "roomy", 64, max_size_mb=5)
    assert "int4" not in roomy.manifest.layer_precisions
    tight = two_paths(tmp_path / "tight", 64, max_size_mb=0.4)
    assert tight.program.stat().st_size <= 400_000 < roomy.program.stat().st_size
    with pytest.raises(deploykit.VerificationError, match="smallest plan") as refusal:
        two_paths(tmp_path / "none", 64, max_size_mb=0.1)
    smallest = float(re.search(r"takes ([\d.]+) MB", refusal.value.message)[1])
    assert smallest == pytest.approx(tight.program.stat().st_size / 1e6, abs=0.03)
    assert not (tmp_path / "none").exists()


def test_a_table_in_4_bits_gives_its_rows(tmp_path):
    torch.manual_seed(0)
    table, indices = nn.Embedding(4096, 64), torch.randint(4096, (2, 9))
    artifact = export_module(table, (indices,), tmp_path, precision="int4", min_sqnr=15)
    assert list(artifact.manifest.embedding_precisions.values()) == ["int4"]
    assert artifact.program.stat().st_size < 0.62 * 4096 * 64
    assert artifact.manifest.verification.sqnr_db > 20.5


def test_a_width_without_the_kernel_falls_back_and_says_so(tmp_path):
    artifact = export_module(nn.Linear(48, 8), (torch.randn(1, 48),), tmp_path, precision="int4")
    assert "int4" not in artifact.manifest.layer_precisions
    assert artifact.manifest.precision != "int4"
    assert any("kernel in int4" in warning for warning in artifact.manifest.warnings)


def test_rounding_with_feedback_beats_the_nearest_levels_on_unseen_inputs():
    torch.manual_seed(0)
    weight, mixing = torch.randn(64, 128), torch.randn(128, 128) * torch.logspace(0, -2, 128)
    seen, unseen = torch.randn(2, 700, 128) @ mixing.t() + 1
    moments = Moments(LinearMap(None, weight, None))
    moments.add(seen)
    plain, fed = int4._rounded(weight, None), int4._rounded(weight, moments)
    results = [unseen @ plain.weight.dequantized().t(), unseen @ fed.weight.dequantized().t()]
    results[1] += fed.shift
    nearest_db, fed_db = (sqnr_db((unseen @ weight.t()).numpy(), each.numpy()) for each in results)
    assert fed.weight.fits_4_bits
    assert torch.equal(fed.weight.scales, fed.weight.scales.bfloat16().float())
    assert fed_db > nearest_db + 4
