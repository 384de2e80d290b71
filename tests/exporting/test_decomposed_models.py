"""Models with ops that are decomposed, exported whole and run on the real runtimes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import deploykit
from deploykit.devices.runner.bundle import UnsupportedError
from deploykit.devices.runner.protocol import Job
from deploykit.support.accuracy import worst_sqnr_db
from tests.support.arm32 import arm32_runner
from tests.support.models import Function, export_module

ROWS, WIDTH = 4096, 64


def bags(length, *offsets):
    return torch.randint(ROWS, (length,)), torch.tensor(offsets)


def test_a_bag_has_an_int8_table_and_holds_for_lengths_that_calibration_lacks(tmp_path):
    bag, head = nn.EmbeddingBag(ROWS, WIDTH, max_norm=7.0), nn.Linear(WIDTH, 128)
    model = Function(lambda indices, offsets: head(bag(indices, offsets)), bag, head)
    data = [bags(48, 0, 16, 32) for _ in range(8)]
    dynamic = ({0: Dim("length", min=32, max=64)}, {0: Dim("bags", max=4)})
    artifact = export_module(model, data[0], tmp_path, samples=data, dynamic_shapes=dynamic)
    assert list(artifact.manifest.embedding_precisions.values()) == ["int8"]
    assert artifact.program.stat().st_size < 1.2 * ROWS * WIDTH
    with deploykit.open_artifact(artifact) as run, torch.no_grad():
        for call in (bags(32, 0, 1, 1, 2), bags(64, 0)):
            assert worst_sqnr_db([model(*call).numpy()], run(*call)) > 25


def test_decompositions_need_no_rules_and_are_right_on_32_bit_arm(tmp_path):
    bag, activation = nn.EmbeddingBag(ROWS, 7, padding_idx=3), nn.PReLU(7)

    def function(indices, offsets):
        x = activation(bag(indices, offsets))
        return x, F.adaptive_max_pool2d(x[None], (2, 4))

    model, unseen = Function(function, bag, activation), bags(9, 0, 0, 8)
    options = {"samples": 0, "target": "arm32-neon", "precision": "fp32", "rewrite": False}
    artifact = export_module(model, bags(9, 0, 2, 5), tmp_path, **options)
    result = arm32_runner().run(Job(program=artifact.program, inputs=[it.numpy() for it in unseen]))
    assert worst_sqnr_db([it.detach().numpy() for it in model(*unseen)], result.arrays()) > 100


def test_ranks_are_exact_on_the_runtime_and_the_32_bit_engine_names_what_it_lacks(tmp_path):
    model = Function(lambda x: (*x.sort(stable=True), x.median(), x.round(decimals=-1)))
    artifact = export_module(model, (torch.randn(2, 40),), tmp_path, samples=0, rewrite=False)
    tied = torch.randint(-3, 4, (2, 40)) * 5.0
    with deploykit.open_artifact(artifact) as run:
        torch.testing.assert_close(tuple(map(torch.from_numpy, run(tied))), model(tied))
    with pytest.raises(UnsupportedError, match=r"lacks .*topk"):
        deploykit.build_runner("armeabi-v7a").require_support("model", artifact.program)
