"""Outputs that mix scales, come from state, or are selected."""

import re

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn

import deploykit
from deploykit.backends.xnnpack.planning.sensitivity import _directions
from deploykit.support.accuracy import sqnr_db
from deploykit.support.selections import aligned
from deploykit.verification.parts import small_parts
from tests.support.models import Function, export_module, like
from tests.support.runs import bench
from tests.support.user_models import exported, unseen_calls, unseen_sqnr_db

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "name", ["box_and_score_one_head", "running_mean_stream", "kv_cache_decoder"]
)
def test_it_is_int8_and_right_on_what_an_app_passes_later(name):
    shares = exported(name).manifest.layer_precisions
    # An average over all frames so far never settles, so the layer after it has no fixed range.
    # For the one row of a decoding step, dynamic int8 is as fast as static.
    dynamic = 0 if name == "box_and_score_one_head" else shares.get("int8-dynamic", 0)
    assert shares["int8"] + dynamic > 0.9
    assert unseen_sqnr_db(name) >= 21


def test_keywords_may_come_in_another_order_than_the_arguments():
    assert exported("keywords_out_of_order").manifest.partitions
    assert unseen_sqnr_db("keywords_out_of_order") >= 21


def test_a_small_part_is_found_by_pooling_and_neither_chance_nor_dead_channels_are_one():
    def calls(scales):
        return list(
            RANDOM.standard_normal((5, 1, len(scales))).astype("float32") * np.float32(scales)
        )

    assert [part.positions for part in small_parts(0, calls([300, 1, 200, 0.7]))] == [(1, 3)]
    assert not any(list(small_parts(0, calls([1] * 9 + [0]))) for _ in range(200))


def test_linear_attention_stays_right_long_after_its_calibration(tmp_path):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.key, self.value = nn.Linear(64, 64), nn.Linear(64, 64)
            self.out = nn.Linear(64, 64)
            self.register_buffer("memory", torch.zeros(32, 64))

        def forward(self, x):
            self.memory.copy_(0.999 * self.memory + self.key(x).sigmoid() * self.value(x).relu())
            return self.out(self.memory)

    model, example = Attention(), (torch.randn(32, 64),)
    artifact = export_module(model, example, tmp_path, precision="int8")
    with deploykit.open_artifact(artifact) as run, torch.no_grad():
        calls = [like(example, seed) for seed in range(100, 200)]
        assert min(sqnr_db(model(*call).numpy(), run(*call)[0]) for call in calls) > 25
    assert any("accumulate" in region.reason for region in artifact.manifest.float_regions)


def test_a_detector_that_ends_in_topk_is_int8_and_finds_the_same_boxes(tmp_path):
    artifact, found = exported("detector_topk_rows"), []
    for expected, actual in unseen_calls("detector_topk_rows"):
        rows, others = linear_sum_assignment(torch.cdist(expected[0], actual[0]))
        pairs = zip(expected[0, rows].numpy(), actual[0, others].numpy(), strict=True)
        found.append(
            np.mean([sqnr_db(row, other) > 21 and row[5] == other[5] for row, other in pairs])
        )
    assert np.mean(found) > 0.85
    assert artifact.manifest.layer_precisions["int8"] > 0.9
    assert bench(tmp_path, artifact.folder).exit_code == 0


@pytest.mark.parametrize(
    "last_step", [lambda y: y.argmax(-1), lambda y: torch.where(y > 0.3, y, 0), lambda y: y.topk(5)]
)
def test_a_last_step_that_selects_is_judged_by_what_it_selects_from(last_step, tmp_path):
    def precisions(layer):
        model = Function(lambda x: last_step(layer(x)), layer)
        manifest = export_module(model, (torch.randn(64, 48),), tmp_path, precision="int8").manifest
        assert len(manifest.outputs) <= 2
        return manifest.layer_precisions

    layer = nn.Linear(48, 40)
    assert precisions(layer) == {"int8": 1.0}
    layer.bias.data[0] = -300  # It is never selected, and would use up the whole int8 range.
    assert "int8" not in precisions(layer)


def test_a_set_may_change_its_order_and_its_edge_but_not_its_bulk():
    rows = RANDOM.standard_normal((2, 20, 6))
    shuffled = rows[:, RANDOM.permutation(20)]
    shuffled[0, :3] = 9
    assert sqnr_db(rows, aligned(rows, shuffled, 1)) == 200
    shuffled[0, :6] = 9
    assert sqnr_db(rows, aligned(rows, shuffled, 1)) < 10
    sparse = np.arange(1000) < 20
    assert sqnr_db(sparse, aligned(sparse, np.zeros_like(sparse), None)) < 25


@pytest.mark.parametrize("is_sample", [True, False])
def test_an_example_is_called_a_placeholder_only_if_the_data_lacks_it(is_sample, tmp_path, caplog):
    torch.manual_seed(0)
    faint = (torch.randn(32, 64) / 100,)
    samples = [(torch.randn(32, 64),) for _ in range(8)] + [faint] * is_sample
    model = nn.Linear(64, 64, bias=False)
    manifest = export_module(model, faint, tmp_path, samples=samples, precision="int8").manifest
    assert (
        "for sample 9" if is_sample else "for the example input"
    ) in manifest.cheaper_plan_problem
    assert ("only a placeholder" in caplog.text) != is_sample


def test_two_logits_that_mirror_each_other_show_their_sensitivity_on_every_sample():
    """The layer's errors cancel in the sum of the logits, and add up in their difference."""
    for seed in range(20):
        first, second = _directions(torch.Size([1, 2]), torch.Generator().manual_seed(seed))
        mirrored = torch.tensor([[1, -1]])
        assert sorted(abs(int((signs * mirrored).sum())) for signs in (first, second)) == [0, 2]


def test_an_undecided_sample_costs_only_the_layer_that_it_needs_in_float(tmp_path):
    class Classifier(nn.Module):
        """The tie-breaker reads a few features that most samples lack."""

        def __init__(self):
            super().__init__()
            self.body = nn.Linear(256, 16, bias=False)
            self.tie_breaker = nn.Linear(64, 16, bias=False)

        def forward(self, usual, rare):
            return self.body(usual) + self.tie_breaker(rare)

    model = Classifier()
    samples = [(torch.randn(32, 256), torch.zeros(32, 64)) for _ in range(32)]
    # These features are large, and all but cancel in the logits.
    cancelling = torch.linalg.svd(model.tie_breaker.weight.detach()).Vh[-32:]
    undecided = (torch.zeros(32, 256), cancelling + 0.001 * torch.randn(32, 64))
    # One is held out, and the other calibrates.
    samples[17], samples[18] = undecided, (undecided[0], undecided[1].flip(0))
    manifest = export_module(model, samples[0], tmp_path, samples=samples).manifest
    assert manifest.layer_precisions["int8"] == pytest.approx(0.8)
    assert [region.module for region in manifest.float_regions] == ["tie_breaker"]
    assert " 0% " not in manifest.float_regions[0].reason
    said = re.search(r"for sample 18 .* are (\d+) times smaller", manifest.cheaper_plan_problem)
    assert 'add to the model file: OUTPUT_KINDS = "logits"' in manifest.cheaper_plan_problem
    with torch.no_grad():
        ratio = model(*samples[1]).norm() / model(*undecided).norm()
    assert int(said[1]) == pytest.approx(ratio.item(), rel=0.2)
