import torch

from deploykit.accuracy import worst_sqnr_db
from deploykit.runner.protocol import Job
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
