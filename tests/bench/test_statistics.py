import numpy as np
import pytest

from deploykit.bench.judging import statistics
from deploykit.formats.results import Verdict


def rounds(generator, count, scale=1.0):
    """With the spread of a busy machine, and now and then a round that takes twice as long."""
    return scale * generator.lognormal(0, 0.02, count) * (1 + (generator.random(count) < 0.1))


def test_the_interval_covers_the_median_about_95_times_in_100():
    generator = np.random.default_rng(0)
    intervals = [statistics.median_interval(generator.lognormal(0, 0.1, 9)) for _ in range(400)]
    assert 0.9 <= np.mean([low <= 1 <= high for low, high in intervals]) <= 0.99


@pytest.mark.parametrize("ratio", [statistics.paired_ratio, statistics.unpaired_ratio])
@pytest.mark.parametrize(("scale", "least", "most"), [(1.0, 0, 5), (1.1, 90, 100)])
def test_slower_is_said_of_a_tenth_more_and_not_of_noise(ratio, scale, least, most):
    generator = np.random.default_rng(1)
    intervals = [ratio(rounds(generator, 25, scale), rounds(generator, 25))[1] for _ in range(100)]
    assert least <= [statistics.verdict(it, 0.03) for it in intervals].count(Verdict.SLOWER) <= most


def test_a_verdict_needs_the_whole_interval_on_one_side():
    intervals = [(1.04, 1.2), (0.8, 0.96), (0.98, 1.02), (1.02, 1.2), (0.9, 1.1), None]
    verdicts = [statistics.verdict(it, 0.03) for it in intervals]
    assert verdicts == ["slower", "faster", "same", *["inconclusive"] * 3]


@pytest.mark.parametrize("ratio", [statistics.paired_ratio, statistics.unpaired_ratio])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_few_rounds_prove_a_huge_difference_and_no_small_one(ratio, count):
    generator = np.random.default_rng(2)

    def verdicts(scale):
        pairs = [(rounds(generator, count, scale), rounds(generator, count)) for _ in range(200)]
        return [statistics.verdict(ratio(*pair)[1], 0.03) for pair in pairs]

    assert set(verdicts(27)) == {Verdict.SLOWER}
    assert verdicts(1).count(Verdict.INCONCLUSIVE) >= 195


def test_drift_is_a_trend_and_not_scatter():
    assert statistics.drift([10, 10, 11, 11, 12, 12]) == pytest.approx(0.2)
    assert statistics.drift([10, 13, 11, 11, 12, 14]) == 0
