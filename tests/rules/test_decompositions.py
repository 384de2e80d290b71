"""Ops for which ExecuTorch has no kernel become ops that have one, and no value changes."""

from itertools import product
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from deploykit.backends.xnnpack.missing import without_kernel
from deploykit.frontend.capture import capture, functional_graph
from deploykit.frontend.loading import model_of
from deploykit.graph.normalize import normalize
from tests.support.models import Function
from tests.support.rules import calls, outside

MODES = ("sum", "mean", "max")
TABLE = torch.randn(10, 3, generator=torch.Generator().manual_seed(0))


def normalized(function, example, dynamic_shapes=None):
    model = model_of("model", Function(function), example, dynamic_shapes=dynamic_shapes)
    return model, normalize(functional_graph(capture(model)))


def assert_right(function, *inputs, dynamic_shapes=None):
    """Runs each call through the normalized graph. The first one is the example."""
    model, graph = normalized(function, inputs[0], dynamic_shapes)
    assert not list(without_kernel(graph))
    for call in inputs:
        torch.testing.assert_close(graph(*call), model(call), equal_nan=True)


def with_ties(*shape):
    return torch.randint(-3, 4, shape).float()


def bags(*offsets, length=9):
    return torch.randint(10, (length,)), torch.tensor(offsets), torch.randn(length)


def every_bag(indices, offsets, weights, **settings):
    results = [
        F.embedding_bag(indices, TABLE, offsets, mode=mode, padding_idx=padding, **settings)
        for mode, padding in product(MODES, (None, 2))
    ]
    weighted = {"mode": "sum", "per_sample_weights": weights}
    return [*results, F.embedding_bag(indices, TABLE, offsets, **weighted, **settings)]


def two_bags(indices, offsets, weights):
    return (
        F.embedding_bag(indices, TABLE, offsets, mode="max", padding_idx=2),
        F.embedding_bag(indices, TABLE, offsets, mode="sum", per_sample_weights=weights),
    )


@pytest.mark.parametrize("has_last", [False, True])
def test_bags_may_be_empty_or_hold_only_padding(has_last):
    padding = (torch.tensor([2, 2, 1, 2, 5, 2, 2, 2, 2]), *bags(0, 2, 5, 9)[1:])
    inputs = [bags(0, 2, 3, 9), bags(0, 0, 0, 9), bags(0, 9, 9, 9), bags(0, 1, 1, 6), padding]
    assert_right(lambda *given: every_bag(*given, include_last_offset=has_last), *inputs)


@pytest.mark.parametrize("most_bags", [8, 100])
def test_the_numbers_of_bags_and_of_indices_may_be_dynamic(most_bags):
    length, count = {0: Dim("length", max=12)}, {0: Dim("bags", max=most_bags)}
    inputs = [bags(0, 2, 3), bags(0, length=1), bags(0, length=12), bags(0, 0, 1, 4, 4, length=4)]
    assert_right(two_bags, *inputs, dynamic_shapes=(length, count, length))


@pytest.mark.parametrize("axes", [(), (1,), (0, 1)])
def test_bags_of_a_matrix_need_no_offsets(axes):
    def function(indices, weights):
        return (two_bags if axes else every_bag)(indices, None, weights)

    shapes = [(3, 4), *(tuple(it if at in axes else (3, 4)[at] for at in (0, 1)) for it in (1, 6))]
    inputs = [(torch.randint(4, shape, dtype=torch.int32), torch.randn(shape)) for shape in shapes]
    dynamic = ({axis: Dim(f"size{axis}", max=6) for axis in axes},) * 2 if axes else None
    assert_right(function, *inputs, dynamic_shapes=dynamic)


def test_bags_of_one_fixed_length_are_a_lookup_and_a_reduction():
    _, graph = normalized(lambda x: F.embedding_bag(x, TABLE), (torch.randint(10, (3, 4)),))
    assert calls(graph) == {"embedding": 1, "mean": 1}


def test_adaptive_max_pooling_has_eager_windows_and_indices():
    def function(x):
        return [
            F.adaptive_max_pool1d(x[0, 0], 3, return_indices=True),
            F.adaptive_max_pool1d(x[0], 9),
            F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
            F.adaptive_max_pool2d(x[0], (None, 1)),
            F.adaptive_max_pool3d(x, (2, 4, 7), return_indices=True),
            F.adaptive_max_pool3d(torch.stack([x, -x]), (3, 1, 2)),
            F.max_pool3d(x, 2, (1, 2, 3), 1, (1, 2, 1), ceil_mode=True, return_indices=True),
        ]

    assert_right(function, (torch.randn(2, 4, 6, 7),), (with_ties(2, 4, 6, 7),))


def test_adaptive_max_pooling_takes_dynamic_sizes():
    def function(x):
        return F.adaptive_max_pool2d(x, 1), F.adaptive_max_pool2d(x, (2, 3), return_indices=True)

    dynamic = ({2: Dim("height", max=9), 3: Dim("width", max=9)},)
    inputs = [(torch.randn(1, 2, *image),) for image in ((6, 7), (1, 2), (9, 9), (4, 3))]
    assert_right(function, *inputs, dynamic_shapes=dynamic)


def test_even_adaptive_max_pooling_is_one_delegated_kernel():
    _, graph = normalized(nn.AdaptiveMaxPool2d((1, 2)).forward, (torch.randn(1, 4, 6, 8),))
    assert calls(graph) == {"max_pool2d": 1}
    assert not outside(graph)


def test_prelu_takes_any_rank_and_computed_slopes():
    def function(x, slopes):
        fixed = [F.prelu(it, TABLE[0]) for it in (x[0, :, 0], x[0], x, x[..., None])]
        return fixed, F.prelu(x[0, 0, 0], TABLE[0, :1]), F.prelu(x, slopes), F.rrelu(x)

    assert_right(function, (torch.randn(2, 3, 3, 3), torch.randn(3)))


def ranks(x):
    return [
        x.sort().values,
        x.sort(dim=0, descending=True, stable=True),
        x.argsort(stable=True),
        (x > 0).argsort(stable=True),
        x.median(),
        x.median(1),
        x.nanmedian(1, keepdim=True).values,
        x.kthvalue(2).values,
    ]


def test_sorting_keeps_ties_in_their_order():
    holed = with_ties(3, 40).index_fill(1, torch.tensor([4, 30]), nan)
    holed[0], holed[1, 7] = with_ties(40), -inf
    assert_right(ranks, (torch.randn(3, 40),), (with_ties(3, 40),), (holed,))


def test_ranks_and_scans_take_a_dynamic_length():
    def function(x):
        return x.sort(stable=True), x.median(1), x.cummax(1), x.cumprod(1)

    inputs = [(with_ties(2, length),) for length in (5, 1, 9)]
    assert_right(function, *inputs, dynamic_shapes=({1: Dim("length", max=9)},))


def test_scans_and_counts():
    edges = torch.tensor([-2.0, 0.0, 0.5, 1.0])

    def function(x):
        index = x.abs().long().clamp(max=2)
        return [
            (x.cummin(-1), x.cumprod(0), x.logcumsumexp(1), x.mode(1).values, x.quantile(0.3, 1)),
            (torch.bucketize(x, edges), torch.bucketize(x, edges, right=True, out_int32=True)),
            torch.searchsorted(x.sort().values, -x, side="right"),
            x.scatter_reduce(1, index, x, "sum"),
            x.scatter_reduce(0, index, x, "mean", include_self=False),
            (index << 2, -index >> 1),
        ]

    assert_right(function, (torch.randn(3, 5),), (with_ties(3, 5),))


def test_arithmetic():
    def function(x, y):
        return [
            (x.round(decimals=2), (x * 125).round(decimals=-1), (x / 4).round(decimals=1)),
            (x.exp2(), x.ldexp(y), x.hypot(y), x.fmax(y), x.fmin(y), x.dist(y), x.angle()),
            (x.copysign(y), x.copysign(-1), y.signbit(), x.erfc().log()),
            (x.norm(3, 1), x.norm(inf), x.norm(dim=0)),
            (F.bilinear(x, y, TABLE[:6].view(2, 3, 3)), x.addbmm(y[None], y[None], alpha=2)),
        ]

    assert_right(function, *((draw(3, 3), -draw(3, 3)) for draw in (torch.randn, with_ties)))
