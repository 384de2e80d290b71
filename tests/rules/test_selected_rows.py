"""Layers that run on rows which the data selects."""

import torch
from torch import nn

from deploykit.backends.xnnpack.kernels.support import is_delegated
from tests.support.models import Function
from tests.support.rules import calls, rewritten


def test_layers_on_selected_rows_are_delegated_and_still_take_no_rows():
    expert = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
    module = Function(lambda x: expert(x[x[:, 0] > 0]), expert)
    graph = rewritten("layers-on-selected-rows", module, (12, 8))
    assert list(map(is_delegated, calls(graph, "linear"))) == [True, True]
    assert graph(-torch.ones(12, 8))[0].shape == (0, 4)
