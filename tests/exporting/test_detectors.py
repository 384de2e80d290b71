"""Models whose number of results depends on the data: detectors, and routed experts."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from deploykit import BadInputError, VerificationError, load_target, open_artifact
from deploykit.backends.xnnpack.implementation import Xnnpack
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.capture import capture
from deploykit.frontend.loading import model_of
from deploykit.graph.counted import limits
from deploykit.graph.counted.limits import Limits, fitted
from deploykit.reports.artifact import _lines
from tests.support import detectors
from tests.support.detectors import nms, overlaps, scene
from tests.support.models import Function, export_module, like, worst_db
from tests.support.user_models import exported, unseen_calls


def captured(function, example=None):
    model = model_of("model", Function(function).eval(), example or scene(20))
    return Xnnpack(capture(model), load_target())


def assert_same(expected, found):
    expected = [expected] if isinstance(expected, torch.Tensor) else expected
    for one, other in zip(expected, found, strict=True):
        torch.testing.assert_close(torch.as_tensor(other), one)


def chain(length, total=60):
    """Each box overlaps only its neighbours, so the greedy result is every other one."""
    left = torch.arange(total) * 2.0
    boxes = torch.stack([left, 0 * left, left + 9, 0 * left + 9], 1)
    scores = torch.linspace(1, 0.6, total) * (torch.arange(total) < length)
    return boxes, nn.functional.pad(scores[:, None], (0, 2))


@pytest.mark.parametrize("name", ["thresholded", "class_by_class", "unthresholded", "by_count"])
def test_the_graph_gives_the_eager_rows_for_any_number_of_candidates(name):
    function = getattr(detectors, name)
    graph = captured(function).graph
    assert "nms" not in graph.code
    assert graph.code.count("nonzero.default") <= 2  # All classes share one size.
    for passing in (0, 1, 2, 20, 60):
        assert_same(function(*scene(passing, seed=passing)), graph(*scene(passing, seed=passing)))


def test_the_runtime_gives_the_eager_rows_for_any_number_of_candidates(tmp_path):
    def function(*inputs):
        parts = (detectors.by_hand, detectors.by_columns, detectors.only_selected)
        return detectors.with_shortcuts(*inputs), *(it for part in parts for it in part(*inputs))

    artifact = export_module(Function(function), scene(20), tmp_path, samples=0, precision="fp32")
    with open_artifact(artifact) as run:
        for passing in (0, 1, 2, 60, 0, 5):
            assert_same(function(*scene(passing, seed=passing)), run(*scene(passing, seed=passing)))
        with pytest.raises(VerificationError) as failure:
            run(*chain(60))
    assert "1,024 candidates" in failure.value.remedy


def test_limits_grow_with_the_data_and_a_call_beyond_them_fails():
    within, least = captured(detectors.thresholded).graph_within, Limits(16, 8)
    for call in (scene(17), chain(12)):
        with pytest.raises(IndexError):
            within(least)(*call)
    grown = fitted(within, [scene(3), scene(17), chain(12)], least)
    assert grown == Limits(64, 32)
    for call in (scene(60), chain(30)):
        assert_same(detectors.thresholded(*call), within(grown)(*call))


def test_the_best_candidates_suffice_if_they_give_all_the_boxes_that_are_wanted():
    def best_three(boxes, scores):
        return nms(boxes, scores[:, 0], 0.45)[:3]

    graph, (boxes, scores) = captured(best_three).graph_within(Limits(16, 16)), scene(20)
    assert_same(best_three(boxes, scores), graph(boxes, scores))
    with pytest.raises(IndexError):  # The best sixteen are one box, so a later one would be missed.
        graph(torch.where(scores[:, :1] > 0.5, boxes[0], boxes), scores)


def test_data_with_too_many_candidates_is_refused_by_its_line(monkeypatch):
    monkeypatch.setattr(limits, "_MOST", Limits(32, 32))
    with pytest.raises(VerificationError, match=r"more than 16 candidates at .*\.py:\d+"):
        fitted(captured(detectors.by_hand).graph_within, [scene(40)], Limits(16, 16))


def placeholder_if_empty(boxes, scores):
    boxes = boxes[scores[:, 0] > 0.5]
    return boxes if boxes.shape[0] else torch.zeros(1, 4)


def other_path_for_many(boxes, scores):
    boxes = boxes[scores[:, 0] > 0.5]
    return boxes * 2 if boxes.shape[0] > 10 else boxes


def any_without_rows(boxes, scores):
    return boxes.clamp(max=20) if (scores > 0.5).any() else boxes


def greedy_loop(boxes, scores):
    rest, kept = boxes[scores[:, 0] > 0.5], []
    while rest.numel() > 0:
        kept.append(rest[0])
        rest = rest[1:][overlaps(rest)[0, 1:] < 0.5]
    return torch.stack(kept)


@pytest.mark.parametrize(
    "function", [placeholder_if_empty, other_path_for_many, any_without_rows, greedy_loop]
)
def test_a_branch_that_is_no_shortcut_is_refused_by_its_line(function):
    with pytest.raises(BadInputError, match=r"\.py:\d+"):
        _ = captured(function).graph


def test_a_detector_is_quantized_and_finds_the_eager_boxes_on_unseen_inputs():
    manifest, calls = (
        exported("detector_with_nms").manifest,
        list(unseen_calls("detector_with_nms")),
    )
    assert manifest.layer_precisions.keys() <= {"int8", "int8-dynamic"}
    assert "candidates up to 1,024; a call that needs more fails" in _lines(manifest)
    rows = differing = 0
    for expected, found in calls[:-1]:
        count = len(expected["boxes"])
        near = overlaps(torch.cat([expected["boxes"], found["boxes"]]))[:count, count:] > 0.95
        near &= expected["labels"][:, None] == found["labels"]
        near &= (expected["scores"][:, None] - found["scores"]).abs() < 0.03
        rows, differing = rows + count, differing + max(near.shape) - near.any(1).sum()
    assert rows > 50
    assert differing <= 0.1 * rows
    assert [list(each.shape) for each in calls[-1][1].values()] == [[0, 4], [0], [0]]


def test_a_device_may_lose_a_box_but_not_many_and_no_labels():
    artifact = exported("detector_with_nms")
    boxes, scores, labels = outputs = artifact.reference_outputs()
    floor_db = artifact.manifest.verification.min_sqnr_db
    assert artifact.sqnr_db([each[:0:-1] for each in outputs]) >= floor_db
    for wrong in (
        [each[:1] for each in outputs],
        [np.concatenate([each] * 4) for each in outputs],
        [boxes, scores, labels + 1],
        [boxes, scores / 2, labels],
        [boxes + 30, scores, labels],
        [boxes, scores[1:], labels],
        [boxes * np.nan, scores, labels],
    ):
        assert artifact.sqnr_db(wrong) < floor_db


def test_check_reads_a_detector_and_finds_its_layers_quantized():
    layer = nn.Conv2d(3, 32, 3)

    def detect(image):
        rows = layer(image)[0].flatten(1).t()
        rows = rows[rows[:, 4] > 0.5]
        return rows[rows[:, 4].argsort()[:10]]

    model = model_of("model", Function(detect, layer).eval(), (torch.randn(1, 3, 16, 16),))
    kernels = Xnnpack(capture(model), load_target()).survey(NumberFormat.INT8).kernels
    assert [it.precision for it in kernels if it.op == "convolution"] == [NumberFormat.INT8]
    assert not [it.op for it in kernels if it.library == "missing"]


def test_an_export_whose_samples_detect_nothing_says_so(tmp_path):
    layer = nn.Linear(8, 4)
    module = Function(lambda x: (y := layer(x))[y[:, 0] > 100], layer)
    artifact = export_module(module, (torch.randn(9, 8),), tmp_path, precision="fp32")
    assert artifact.manifest.verification.unjudged == ("no sample gave a row of output",)


class Experts(nn.Module):
    """Each expert gets its rows in another of the usual ways."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(64, 3, bias=False)
        self.up, self.gate = (nn.ModuleList(nn.Linear(64, 256) for _ in range(3)) for _ in range(2))
        self.down = nn.ModuleList(nn.Linear(256, 64) for _ in range(3))

    def expert(self, number, x):
        return self.down[number](nn.functional.silu(self.gate[number](x)) * self.up[number](x))

    def forward(self, x):
        share, chosen = self.router(x).softmax(-1).topk(1)
        mixed = torch.zeros_like(x)
        rows, slots = torch.where(chosen == 0)
        mixed.index_add_(0, rows, self.expert(0, x[rows]) * share[rows, slots, None])
        mask = chosen[:, 0] == 1
        if mask.any():
            mixed[mask] += self.expert(1, x[mask]) * share[mask]
        slots, rows = torch.where(nn.functional.one_hot(chosen, 3).permute(2, 1, 0)[2])
        if rows.shape[0] > 0:
            result = self.expert(2, x[None, rows].reshape(-1, 64)) * share[rows, slots, None]
            mixed.index_add_(0, rows, result)
        return mixed


def test_routed_experts_are_quantized_and_their_router_is_not(tmp_path):
    module, example = Experts(), (torch.randn(24, 64),)
    artifact = export_module(module, example, tmp_path)
    assert 0 < artifact.manifest.layer_precisions["fp32"] < 0.01
    assert artifact.manifest.layer_precisions.keys() <= {"int8", "int8-dynamic", "fp32"}
    assert not [op for op in artifact.manifest.operators if re.search("mm|linear|index_put", op)]
    to_one_expert = (example[0][:1].repeat(24, 1),)
    assert worst_db(artifact, module, [to_one_expert, like(example, 50), like(example, 51)]) > 25


@pytest.mark.parametrize("has_run", [True, False])
def test_anchors_that_are_cached_over_a_default_of_the_class_are_no_state(has_run):
    class Head(nn.Module):
        anchors, size = torch.empty(0), None

        def forward(self, x):
            if self.size != x.shape:
                self.anchors, self.size = torch.arange(4.0), x.shape
            return x + self.anchors

    head = Head().eval()
    head.anchors = head.anchors.float()  # Ultralytics does this whenever a model is moved.
    if has_run:
        head(torch.ones(2, 4))  # A checkpoint may have the cache of its last batch.
    model = model_of("head", head, (torch.ones(1, 4),))
    assert not model.attribute_state.matters
    assert capture(model).program.module()(torch.ones(1, 4))[0].tolist() == [[1, 2, 3, 4]]
