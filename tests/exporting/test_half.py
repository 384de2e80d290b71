import pytest
import torch

from deploykit.backends.xnnpack.planning.half_sums import summation_error
from deploykit.devices.runner.protocol import Job
from deploykit.support.accuracy import worst_sqnr_db
from tests.support.models import Function, export_module


def reached_on_the_phone(values, floor, runner, folder):
    """Attention weights spread over 1500 tokens."""
    data = [((0.3 * torch.randn(2, 8, 1500)).softmax(-1), values()) for _ in range(3)]
    artifact = export_module(
        Function(torch.bmm), data[0], folder, samples=data, precision="fp16", min_sqnr=floor
    )
    result = runner.run(Job(program=artifact.program, inputs=artifact.sample_inputs()))
    return worst_sqnr_db(artifact.reference_outputs(), result.arrays())


def test_a_long_sum_of_like_terms_leaves_fp16_where_arm_would_drift(runner, tmp_path):
    def silence():
        return torch.randn(2, 1, 16).repeat(1, 1500, 1)

    assert reached_on_the_phone(silence, 35, runner, tmp_path) > 90


def test_a_long_sum_of_varied_terms_stays_in_fp16(runner, tmp_path):
    assert 35 < reached_on_the_phone(lambda: torch.randn(2, 1500, 16), 35, runner, tmp_path) < 60


def test_a_softmax_leaves_fp16_where_arm_would_flush_its_small_weights(runner, tmp_path):
    def scores():  # A hundred tokens get most of the attention, and each other too little for fp16.
        return torch.randn(2, 8, 1500).mul(0.05).index_fill(-1, torch.arange(100), 5.3)

    model = Function(lambda x, values: x.softmax(-1) @ values)
    data = [(scores(), 1 + 0.1 * torch.randn(2, 1500, 16)) for _ in range(3)]
    artifact = export_module(model, data[0], tmp_path, samples=data, precision="fp16", min_sqnr=30)
    result = runner.run(Job(program=artifact.program, inputs=artifact.sample_inputs()))
    assert worst_sqnr_db(artifact.reference_outputs(), result.arrays()) > 30


def test_the_simulated_error_of_a_sum_is_as_large_as_that_of_adding_up_in_fp16():
    torch.manual_seed(0)
    rows, weight = torch.randn(64, 512).abs(), torch.randn(16, 512) / 20
    weight[0] = weight[0].abs() * 10  # This output is huge, and its error stays with it.
    graph = torch.fx.Graph()
    sides = graph.placeholder("rows"), graph.placeholder("weight")
    node = graph.call_function(torch.ops.aten.linear.default, sides)
    exact = rows @ weight.T
    simulated = summation_error(node, dict(zip(sides, (rows, weight), strict=True)), exact)
    added = (rows[:, None] * weight).half().numpy().cumsum(-1)[..., -1]
    error = torch.from_numpy(added).float() - exact
    ratios = (error.square().mean(0) / simulated.square().mean(0)).sqrt()
    assert 0.5 < ratios.min() < ratios.max() < 2


def test_a_layer_norm_of_small_values_is_right_in_fp16_on_arm(runner, tmp_path):
    """Each square, divided by the width, is too small for fp16, and so is epsilon."""
    norm, layer = torch.nn.LayerNorm(96, eps=1e-6), torch.nn.Linear(96, 96)
    data = [(0.03 * torch.randn(16, 96),) for _ in range(4)]
    model = torch.nn.Sequential(norm, layer)
    artifact = export_module(model, data[0], tmp_path, samples=data, precision="fp16", min_sqnr=20)
    result = runner.run(Job(program=artifact.program, inputs=artifact.sample_inputs()))
    assert not artifact.manifest.operators
    assert not artifact.manifest.float_regions
    assert worst_sqnr_db(artifact.reference_outputs(), result.arrays()) > 35


@pytest.mark.parametrize(("size", "is_lost"), [(0.03, True), (1.0, False)])
def test_the_simulated_error_includes_the_terms_that_arm_flushes(size, is_lost):
    squares, weight = (size * torch.randn(8, 96)).square(), torch.full((1, 96), 1 / 96)
    graph = torch.fx.Graph()
    sides = graph.placeholder("squares"), graph.placeholder("weight")
    node = graph.call_function(torch.ops.aten.linear.default, sides)
    exact = squares @ weight.T
    share = summation_error(node, dict(zip(sides, (squares, weight), strict=True)), exact) / exact
    assert share.mean() > 0.3 if is_lost else share.max() < 0.01
