import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from deploykit.graph.nodes import shape
from tests.support.models import Function
from tests.support.rules import calls, outside, rewritten, seeded


@seeded
@given(st.integers(0, 9), st.integers(1, 6), st.integers(1, 3))
@example(9, 6, 3)
def test_dead_rows(start, count, step):
    first, norm, second = nn.Linear(6, 128), nn.LayerNorm(128), nn.Linear(128, 128)

    def forward(x):
        y = norm(first(torch.cat([x, torch.zeros(2, 6, 6)], 1)))
        return (y + second(y).relu()).softmax(-1)[:, start : start + count * step : step]

    graph = rewritten("dead-rows", Function(forward, first, norm, second), (2, 20, 6))
    assert max(shape(node)[1] for node in calls(graph, "linear")) == count


def test_rows_that_are_used_elsewhere_stay():
    linear = nn.Linear(6, 8)
    rewritten(
        "dead-rows",
        Function(lambda x: ((y := linear(x))[:2], y.tanh()), linear),
        (9, 6),
        fires=False,
    )


@seeded
@given(st.integers(0, 2), st.integers(0, 4), st.integers(2, 4), st.integers(9, 12))
@example(1, 0, 2, 9)
def test_strided_slice(axis, start, step, size):
    module = Function(lambda x: x[(*[slice(None)] * axis, slice(start, None, step))])
    assert not outside(rewritten("strided-slice", module, (size, size, size)))


@seeded
@given(
    st.integers(2, 6),
    st.integers(2, 3),
    st.integers(16, 19),
    st.integers(0, 1),
    st.sampled_from(((), (2,))),
)
def test_frame_stacking(context, step, length, first, batch):
    def forward(x):
        count = length - context + 1
        return torch.cat([x[..., at : at + count, :] for at in range(context)], -1)[
            ..., first::step, :
        ]

    assert not outside(rewritten("frame-stacking", Function(forward), (*batch, length, 4)))


@seeded
@given(
    st.integers(-3, 2),
    st.sampled_from(
        (
            lambda x, at: x.chunk(2, at),
            lambda x, at: x.split([1, 3], at),
            lambda x, at: x.select(at, -1),
        )
    ),
)
def test_split(axis, cut):
    assert not outside(rewritten("split", Function(lambda x: cut(x, axis)), (4, 4, 4)))


@seeded
@given(st.permutations(range(4)), st.permutations(range(4)), st.booleans())
def test_move_chain(first, second, through_a_matrix):
    def forward(x):
        y = x.reshape(2, 3, 4, 5).permute(first).transpose(0, 1)
        y = y.flatten(1).t().t().reshape(y.shape) if through_a_matrix else y
        return y.transpose(1, 2).permute(second).flatten(2)

    assert calls(rewritten("move-chain", Function(forward), (6, 20)))["permute"] <= 1


@seeded
@given(
    st.sampled_from(("reflect", "replicate")),
    st.lists(st.integers(1, 3), min_size=4, max_size=4),
    st.sampled_from((1, 2)),
)
def test_edge_padding(mode, widths, rank):
    module = Function(lambda x: F.pad(x, widths[: 2 * rank], mode))
    assert not outside(rewritten("edge-padding", module, (1, 3, *[6] * rank)))


@seeded
@given(st.integers(2, 3), st.integers(1, 3), st.sampled_from((3, 20, 34)), st.booleans())
def test_nearest_upsampling(rows, columns, channels, by_size):
    how = {"size": (5 * rows, 4 * columns)} if by_size else {"scale_factor": (rows, columns)}
    assert not outside(rewritten("nearest-upsampling", nn.Upsample(**how), (1, channels, 5, 4)))


def test_a_fractional_factor_is_left():
    rewritten("nearest-upsampling", nn.Upsample(scale_factor=2.1), (1, 3, 4, 4), fires=False)


@seeded
@given(
    st.integers(2, 4),
    st.integers(1, 3),
    st.integers(0, 1),
    st.booleans(),
    st.integers(7, 10),
    st.sampled_from((None, 5)),
)
def test_pooling_variant(kernel, stride, padding, counts_padding, size, divisor):
    pool = nn.AvgPool2d(kernel, stride, padding, True, counts_padding, divisor)
    assert not outside(rewritten("pooling-variant", pool, (1, 3, size, size + 1)))


@seeded
@given(st.tuples(st.integers(2, 7), st.integers(1, 7)), st.integers(6, 12))
@example((2, 3), 12)
def test_adaptive_pooling(output, size):
    assert not outside(rewritten("pooling-variant", nn.AdaptiveAvgPool2d(output), (2, 3, size, 12)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_arithmetic_broadcasts_an_expanded_operand_itself(dynamic):
    def forward(x, rows, scale):
        return x * rows.expand_as(x), scale.expand_as(x) - x

    length = torch.export.Dim("length", min=2, max=9)
    shapes = ({1: length}, {1: length}, None) if dynamic else None
    inputs = ((2, 5, 8), (2, 5, 1), (8,))
    graph = rewritten("expanded-operand", Function(forward), *inputs, dynamic_shapes=shapes)
    assert not outside(graph)
    assert "add" not in calls(graph)


def test_an_expansion_that_decides_a_shape_is_made_in_the_delegate():
    def forward(x, column):
        wide = column.tanh()
        return torch.cat([x, wide.repeat(1, 1, 32)], 1), wide.expand(2, 16, 32) * column

    graph = rewritten("expanded-operand", Function(forward), (2, 16, 32), (2, 16, 1))
    assert not outside(graph)


def test_nearest_upsampling_between_feature_maps_is_a_broadcast():
    coarse, fine = nn.Conv2d(3, 72, (2, 3), (2, 3)), nn.Conv2d(3, 72, 1)
    module = Function(
        lambda x: fine(x) * F.interpolate(coarse(x).sigmoid(), scale_factor=(2, 3)), coarse, fine
    )
    graph = rewritten("nearest-upsampling", module, (2, 3, 12, 18))
    assert calls(graph)["convolution"] == 2
    assert not outside(graph)
