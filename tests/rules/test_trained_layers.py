"""Removing pruned channels and merging parallel branches."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.utils import prune

from deploykit.graph.linear_maps import LinearMap
from deploykit.support.accuracy import sqnr_db
from tests.support.models import Function, randomized
from tests.support.random_graphs import RandomNet
from tests.support.rules import calls, rewritten
from tests.support.trained_graphs import parallel, prune_filters, random_network, unit

SEEDS = range(5)
IMAGE = (1, 3, 12, 12)
ANY_SIZE = ({2: Dim("height", min=8, max=50), 3: Dim("width", min=8, max=50)},)


def shapes(graph):
    """The outputs and inputs of each layer."""
    layers = filter(None, map(LinearMap.of, graph.graph.nodes))
    return [(layer.outputs, layer.inputs) for layer in layers]


def masked(layer, dead, axis=0, *, bias=False):
    """Attaches a mask that zeroes the filters or input channels `dead`."""
    for name in ("weight", *["bias"] * bias):
        mask = torch.ones_like(getattr(layer, name)).index_fill(axis, torch.tensor(dead), 0)
        prune.custom_from_mask(layer, name, mask)
    return layer


def halved(inputs, outputs, kernel=3, **more):
    """A unit whose odd filters are zero, and whose norm turns them into constants."""
    layers = unit(inputs, outputs, kernel, **more)
    masked(layers[0], range(1, outputs, 2))
    return layers


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["pruned", "branched", "both", "of any size"])
def test_random_networks_keep_their_outputs(kind, seed):
    any_size = kind == "of any size"
    module = random_network(
        seed, pruned=kind != "branched", branched=kind != "pruned", any_size=any_size
    )
    sizes = ({2: Dim("h", min=33, max=50), 3: Dim("w", min=33, max=50)},) if any_size else None
    example = torch.randn(1, 3, 33, 36) if any_size else torch.randn(IMAGE)
    rule = "dead-channels" if kind == "pruned" else "parallel-branches"
    graph = rewritten(rule, module, example, dynamic_shapes=sizes, floor=90)
    for size in [(33, 33), (34, 49)] if any_size else [IMAGE[2:]]:
        unseen = 3 * torch.randn(1, 3, *size)
        assert sqnr_db(module(unseen).detach().numpy(), graph(unseen)[0].numpy()) > 90


@pytest.mark.parametrize("seed", SEEDS)
def test_pruned_graphs_of_unusual_ops_keep_their_outputs(seed):
    module = prune_filters(RandomNet(seed), random.Random(seed))
    rewritten("dead-channels", module, *module.example, fires=None, floor=70)


def test_constants_go_into_the_bias_of_a_layer_without_padding():
    module = nn.Sequential(halved(3, 32), halved(32, 64, 1), nn.Conv2d(64, 4, 3))
    assert shapes(rewritten("dead-channels", module, IMAGE)) == [(16, 3), (32, 16), (4, 32)]


def test_one_channel_carries_the_constants_to_a_layer_with_padding():
    first = unit(3, 64, 1)
    masked(first[0], range(15, 64))
    module = nn.Sequential(first, nn.Conv2d(64, 4, 3, padding=1))
    graph = rewritten("dead-channels", module, IMAGE, dynamic_shapes=ANY_SIZE)
    assert shapes(graph) == [(16, 3), (4, 16)]


def test_constants_that_vary_at_the_border_need_few_carriers():
    first = unit(3, 96, 1)
    masked(first[0], range(7, 96))
    module = nn.Sequential(first, unit(96, 96, groups=96), nn.Conv2d(96, 4, 1))
    assert shapes(rewritten("dead-channels", module, IMAGE)) == [(16, 3), (16, 16), (4, 16)]


def test_a_width_is_rounded_up_to_the_kernels_tile():
    module = nn.Sequential(masked(nn.Linear(8, 64), range(31, 64)), nn.ReLU(), nn.Linear(64, 64))
    assert shapes(rewritten("dead-channels", module, (50, 8))) == [(32, 8), (64, 32)]


def test_channels_that_nothing_reads_go_through_sums_and_concatenations():
    block = parallel(nn.Identity(), nn.Sequential(unit(32, 16, 1), unit(16, 32, 1)))
    masked(block.layers[1][0][0], range(16), 1)
    both = parallel(nn.Identity(), nn.MaxPool2d(3, 1, 1), join=lambda parts: torch.cat(parts, 1))
    last = masked(nn.Conv2d(64, 4, 1), [*range(16), *range(32, 48)], 1)
    graph = rewritten("dead-channels", nn.Sequential(unit(3, 32, 1), block, both, last), IMAGE)
    assert shapes(graph) == [(16, 3), (16, 16), (16, 16), (4, 32)]


def test_groups_stay_equally_wide_and_dead_ones_go():
    grouped = masked(nn.Conv2d(96, 96, 1, groups=3), [*range(48), *range(72, 96)], bias=True)
    module = nn.Sequential(unit(3, 96, 1), grouped, nn.ReLU(), nn.Conv2d(96, 4, 1))
    assert shapes(rewritten("dead-channels", module, IMAGE)) == [(64, 3), (32, 64), (4, 32)]


def test_flattened_features_lose_the_columns_of_their_channels():
    module = nn.Sequential(halved(3, 32, 1), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(32 * 9, 4))
    assert shapes(rewritten("dead-channels", module, IMAGE)) == [(16, 3), (4, 16 * 9)]


@pytest.mark.parametrize(
    "after", [nn.Identity(), nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 4))]
)
def test_channels_stay_that_an_output_or_a_norm_needs(after):
    module = nn.Sequential(masked(nn.Linear(8, 32), range(16), bias=True), after)
    rewritten("dead-channels", module, (5, 8), fires=False)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("by", ["columns", "rows", "rows without biases"])
def test_whole_heads_of_attention_go(by, batch):
    attention = nn.MultiheadAttention(64, 4, batch_first=True)
    dead = torch.tensor([*range(16), *range(32, 48)])
    with torch.no_grad():
        attention.in_proj_bias.normal_()
        attention.out_proj.weight[:, dead] *= by != "columns"
        attention.in_proj_weight.view(3, 64, 64)[:, dead] *= by == "columns"
        attention.in_proj_bias.view(3, 64)[:, dead] *= by != "rows"

    def attend(x):
        padding = None if by == "rows without biases" else x[..., 0] > 1
        return attention(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    graph = rewritten("dead-channels", Function(attend, attention), (batch, 10, 64))
    assert shapes(graph) == [(32, 64)] * 3 + [(64, 32)]


def test_heads_go_that_a_mask_on_the_attention_weights_turns_off():
    layers, mask = [nn.Linear(64, 64) for _ in range(4)], torch.tensor([1.0, 0, 0, 1])

    def attend(x):
        q, k, v = (each(x).unflatten(-1, (4, 16)).transpose(1, 2) for each in layers[:3])
        weights = (q @ k.transpose(2, 3) / 4).softmax(-1) * mask[:, None, None]
        return layers[3]((weights @ v).transpose(1, 2).flatten(2))

    graph = rewritten(
        "dead-channels",
        Function(attend, *layers),
        (1, 10, 64),
        dynamic_shapes=({1: Dim("length", max=20)},),
    )
    assert shapes(graph) == [(32, 64)] * 3 + [(64, 32)]


def test_a_layer_in_a_residual_sum_computes_only_its_live_filters():
    module = parallel(nn.Identity(), halved(64, 64))
    assert shapes(rewritten("zeroed-filters", module, (1, 64, 8, 8))) == [(32, 64), (64, 32)]


def test_a_layer_reads_only_its_live_inputs_of_a_tensor_that_stays():
    module = masked(nn.Conv2d(64, 64, 3, padding=1), range(32), 1)
    assert shapes(rewritten("zeroed-filters", module, (1, 64, 8, 8))) == [(32, 64), (64, 32)]


def linear_unit(kernel, groups=1, **more):
    return unit(16, 16, kernel, groups=groups, activation=nn.Identity, **more)


@pytest.mark.parametrize("groups", [1, 16])
def test_the_branches_of_a_block_become_one_convolution(groups):
    kernels = (3, 3, 1, (1, 3), (3, 1))
    parts = [
        *(linear_unit(it, groups) for it in kernels),
        nn.BatchNorm2d(16),
        nn.AvgPool2d(3, 1, 1),
    ]
    graph = rewritten("parallel-branches", parallel(*parts), (1, 16, 9, 8), dynamic_shapes=ANY_SIZE)
    assert calls(graph) == {"convolution": 1}


def test_a_branch_that_is_not_linear_stays():
    module = parallel(linear_unit(3), unit(16, 16), linear_unit(1))
    graph = rewritten("parallel-branches", module, (1, 16, 8, 8))
    assert calls(graph) == {"convolution": 2, "relu": 1, "add": 1}


def test_a_low_rank_adapter_goes_into_its_layer():
    base, down, up = nn.Linear(64, 96), torch.randn(4, 64), torch.randn(96, 4)
    module = Function(lambda x: base(x) + F.dropout(x, training=False) @ down.T @ up.T * 0.25, base)
    assert calls(rewritten("parallel-branches", module, (1, 10, 64))) == {"linear": 1}


@pytest.mark.parametrize(
    "module",
    [
        parallel(nn.Identity(), linear_unit(3)),
        parallel(linear_unit(3), linear_unit(3, dilation=3)),
        parallel(linear_unit(3, 16), linear_unit(1)),
        parallel(nn.Conv2d(16, 16, 1), nn.Linear(16, 16)),
    ],
)
def test_branches_stay_apart_where_one_layer_gains_nothing_or_does_not_exist(module):
    rewritten("parallel-branches", randomized(module), (1, 16, 16, 16), fires=False)


@pytest.mark.parametrize("edges", ["bias", "other", "partly"])
def test_a_border_of_the_bias_lets_two_layers_merge_with_their_branch(edges):
    first, second, beside = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3, padding=1)

    def block(x):
        padded, value = F.pad(first(x), (1, 1, 1, 1)), first.bias.view(1, -1, 1, 1)
        value = value + 1 if edges == "other" else value
        padded[:, :, :1] = padded[:, :, -1:] = padded[..., :1] = value
        if edges != "partly":
            padded[..., -1:] = value
        return second(padded) + beside(x)

    module = Function(block, first, second, beside)
    graph = rewritten("filled-border", module, (1, 8, 12, 12), fires=edges != "partly")
    assert len(shapes(graph)) == (1 if edges == "bias" else 3)
