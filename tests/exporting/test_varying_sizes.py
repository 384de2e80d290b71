"""Sizes that vary hold over their whole range, on ARM's own kernels too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from deploykit import VerificationError, load_target
from deploykit.support.accuracy import sqnr_db
from deploykit.verification.on_arm import ArmVerifier
from tests.support.models import Function, export_module, worst_db


def worst_db_on_arm(artifact, module, calls):
    verifier = ArmVerifier(load_target(), "xnnpack")
    found = verifier.run(artifact.program, [("forward", call) for call in calls], ())
    with torch.no_grad():
        pairs = zip(calls, found, strict=True)
        return min(sqnr_db(module(*call).numpy(), outputs[0]) for call, outputs in pairs)


def test_a_convolution_takes_a_batch_of_sixteen_and_more(tmp_path):
    module, sizes = nn.Conv2d(3, 8, 3), ({0: Dim("batch", min=1, max=32)},)
    calls = [(torch.randn(batch, 3, 6, 6),) for batch in (4, 16, 32)]
    artifact = export_module(module, calls[0], tmp_path, dynamic_shapes=sizes, precision="fp32")
    assert worst_db(artifact, module, calls) > 100


@pytest.mark.parametrize("align_corners", [False, True])
def test_sampling_a_dynamic_grid_gives_its_size_on_arm(align_corners, tmp_path):
    module = Function(lambda x, grid: F.grid_sample(x, grid, align_corners=align_corners))
    sizes = ({3: Dim("width", min=2, max=20)}, {2: Dim("points", min=2, max=30)})
    calls = [(torch.randn(1, 4, 5, it), torch.randn(1, 2, it + 3, 2)) for it in (9, 2, 20)]
    artifact = export_module(module, calls[0], tmp_path, dynamic_shapes=sizes, precision="fp32")
    assert worst_db_on_arm(artifact, module, calls) > 100


def test_keypoints_have_descriptors_however_many_are_found(tmp_path):
    def describe(features):
        scores = features[:, 0]
        peaks = scores * (scores == F.max_pool2d(scores, 3, 1, 1))  # This has no batch axis.
        points = (peaks[0] > 1).nonzero()
        best = peaks[0][points[:, 0], points[:, 1]].topk(min(5, len(points))).indices
        sampled = F.grid_sample(features, (points[best] / 6 - 1).view(1, 1, -1, 2))
        return F.normalize(sampled.reshape(1, 8, -1), dim=1)[0].t()

    features = torch.randn(1, 8, 12, 12)
    third = F.max_pool2d(features[:, 0], 3, 1, 1).unique()[-3]
    calls = [(features,), (features / third,), (features * 0,)]
    module = Function(describe)
    artifact = export_module(module, calls[0], tmp_path, precision="fp32")
    assert [len(module(*call)) for call in calls] == [5, 2, 0]
    assert worst_db_on_arm(artifact, module, calls) > 100


def test_no_plainer_plan_is_written_that_also_fails_to_run_on_arm(tmp_path, monkeypatch):
    monkeypatch.setattr("deploykit.backends.xnnpack.lowering.legalize._ZEROS", None)
    layer = nn.Linear(64, 64)
    module = Function(lambda x, grid: F.grid_sample(layer(x), grid) + grid[..., 0], layer)
    example, sizes = (
        (torch.randn(1, 1, 64, 64), torch.randn(1, 2, 5, 2)),
        (None, {2: Dim("n", max=9)}),
    )
    with pytest.raises(VerificationError, match="even in fp32, it does not run on an emulated"):
        export_module(
            module, example, tmp_path, dynamic_shapes=sizes, precision="fp16", cache=False
        )
