from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from deploykit.bench import rounds
from deploykit.bench.judging import statistics
from deploykit.devices.runner.protocol import Job

AUTOMATIC = {"warmup": None, "iterations": 2000, "time_limit_s": 0.4}


def after_a_round(paired=True, **settings):
    """A series of a 1 ms model that loaded for 0.1 s, warmed up for 0.25 s and ran for 0.4 s."""
    calls = [SimpleNamespace(start_ns=ms * 10**6, wall_ns=10**6) for ms in range(350, 750)]
    return SimpleNamespace(
        job=Job(program=Path("model.pte"), inputs=[], **AUTOMATIC | settings),
        samples=SimpleNamespace(kept=[SimpleNamespace(iterations=calls, load_ns=10**8)]),
        baseline=object() if paired else None,
    )


def next_job(series, *pauses_s):
    lengths = rounds.RoundLengths([series])
    for pause_s in pauses_s:
        lengths.note_pass([series], 0.65 + pause_s)
    return lengths.job(series)


def test_paired_rounds_are_as_long_as_the_shortest_pause_between_them():
    job = next_job(after_a_round(), 0.5, 0.11, 0.15)
    assert (job.time_limit_s, job.warmup) == (pytest.approx(0.11), 28)
    assert next_job(after_a_round(), 0.001).time_limit_s == 0.03


@pytest.mark.parametrize(
    ("series", "pauses_s"),
    [
        (after_a_round(), []),
        (after_a_round(), [0.3]),
        (after_a_round(paired=False), [0.05]),
        (after_a_round(warmup=5), [0.05]),
        (after_a_round(iterations=50, time_limit_s=0), [0.05]),
        (after_a_round(rate_hz=30), [0.05]),
    ],
    ids=["first", "long pause", "unpaired", "--warmup", "--iterations", "--rate"],
)
def test_other_rounds_keep_their_length_and_their_warm_up(series, pauses_s):
    assert next_job(series, *pauses_s) is series.job


def sequential_verdict(generator, scale):
    """The speed wanders widely, a round differs by 4%, and one round in ten is disturbed."""
    own, other = [], []
    old = SimpleNamespace(subject=SimpleNamespace(role="baseline"), medians=lambda: other)
    new = SimpleNamespace(subject=SimpleNamespace(role="subject"), medians=lambda: own)
    new.baseline = old
    while len(own) < 100 and not (own and rounds.is_settled([new, old], 0.03)):
        noise = generator.lognormal(0, 0.04, 2) * (1 + (generator.random(2) < 0.1))
        first, second = generator.lognormal(0, 0.2) * noise
        own.append(scale * first)
        other.append(second)
    return statistics.verdict(statistics.paired_ratio(own, other)[1], 0.03)


@pytest.mark.parametrize(("scale", "wanted", "least"), [(1, "same", 18), (1.1, "slower", 19)])
def test_stopping_at_a_clear_verdict_gives_the_right_one(scale, wanted, least):
    generator = np.random.default_rng(0)
    verdicts = Counter(sequential_verdict(generator, scale) for _ in range(20))
    assert verdicts[wanted] >= least
    assert set(verdicts) <= {wanted, "inconclusive"}
