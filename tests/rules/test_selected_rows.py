"""Layers that run on rows which the data selects, and the writing back of their results."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from deploykit.backends.xnnpack.kernels.support import is_delegated
from tests.support.models import Function
from tests.support.rules import calls, rewritten


def test_layers_on_selected_rows_are_delegated_and_still_take_no_rows():
    expert = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
    module = Function(lambda x: expert(x[x[:, 0] > 0]), expert)
    graph = rewritten("layers-on-selected-rows", module, (12, 8))
    assert list(map(is_delegated, calls(graph, "linear"))) == [True, True]
    assert graph(-torch.ones(12, 8))[0].shape == (0, 4)


def added_by_first_column(x):
    rows, slots = torch.where(x[:, :3] > 0)  # A row can be chosen up to three times.
    return x.index_add(0, rows, x[rows] * x[rows, slots, None])


def added_by_last_column(x):
    slots, rows = torch.where(x[:, :2].t() > 0)
    return x.index_add(0, rows, x[rows] * x[rows, slots, None])


def overwritten(x):
    (rows,) = torch.where(x[:, 0] > 0)
    return x.index_put((rows,), x[rows].exp())


def by_two_axes(x):
    tokens = torch.stack([x, -x.flip(1)], 1)
    slots, rows = torch.where(tokens[..., 0].t() > 0)
    return tokens.index_put((rows, slots), tokens[rows, slots] * 3)


@pytest.mark.parametrize(
    "function", [added_by_first_column, added_by_last_column, overwritten, by_two_axes]
)
@pytest.mark.parametrize("sizes", [None, ({0: Dim("rows", min=2, max=40)},)])
def test_selected_rows_are_written_back_whole(function, sizes):
    graph = rewritten("scattered-rows", Function(function), (12, 32), dynamic_shapes=sizes)
    assert not calls(graph, "index_put")
    infinite = torch.randn(12, 32).index_fill(0, torch.tensor(3), torch.inf)
    for x in (-torch.ones(12, 32), torch.ones(12, 32), infinite):
        torch.testing.assert_close(graph(x)[0], function(x))


def test_rows_stay_scattered_if_the_index_is_not_that_of_their_axis():
    def into_slots(x):
        rows, slots = torch.where(x[:, :3] > 0)
        return x.index_add(0, slots, x[rows])

    rewritten("scattered-rows", Function(into_slots), (12, 32), fires=False)
