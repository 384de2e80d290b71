import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from deploykit.graph.nodes import op_name, shape
from tests.support.models import Function
from tests.support.rules import calls, outside, rewritten, seeded


@seeded
@given(
    st.sampled_from((1, 2, 3, 12)),
    st.booleans(),
    st.sampled_from(((7, 9), (30,))),
    st.integers(1, 2),
)
def test_group_norm(groups, affine, sizes, batch):
    assert not outside(
        rewritten("group-norm", nn.GroupNorm(groups, 12, affine=affine), (batch, 12, *sizes))
    )


@pytest.mark.parametrize(
    ("norm", "sizes"), [(nn.InstanceNorm2d(6, affine=True), (7, 9)), (nn.InstanceNorm1d(6), (20,))]
)
def test_instance_norm(norm, sizes):
    assert not outside(rewritten("group-norm", norm, (2, 6, *sizes)))


def test_group_norm_keeps_its_precision_under_a_large_mean():
    rewritten("group-norm", nn.GroupNorm(2, 8), torch.randn(1, 8, 16, 16) + 1000, floor=70)


@pytest.mark.parametrize(
    ("batch", "sizes", "affine", "has_dead_channel"),
    [(2, (7, 9), False, True), (1, (33, 26), True, False)],
)
def test_group_norms_between_convolutions_share_their_passes(
    batch, sizes, affine, has_dead_channel
):
    norms = [nn.GroupNorm(groups, 12, affine=affine) for groups in (2, 3, 4)]
    depthwise = nn.Conv2d(12, 12, 3, padding=1, groups=12)
    layers = [nn.Conv2d(4, 12, 1), norms[0], nn.ReLU(), depthwise, norms[1], nn.ReLU()]
    module = nn.Sequential(*layers, nn.Conv2d(12, 12, 1, groups=2), norms[2])
    weight = torch.tensor([1.5, -0.8, 0.0 if has_dead_channel else 1.0] * 4)

    def forward(x):
        return module[2:](F.group_norm(module[0](x), 2, weight, weight / 3 + 0.1))

    graph = rewritten("group-norm", Function(forward, module), (batch, 4, *sizes))
    assert not outside(graph)
    passes = Counter(
        op_name(node)
        for node in graph.graph.nodes
        if node.op == "call_function" and shape(node)[2:] == sizes
    )
    assert (passes["sub"], passes["maximum"], passes["mul"]) == (0, 1, 2 + has_dead_channel)


@seeded
@given(st.integers(16, 48), st.booleans(), st.booleans())
def test_layer_norm(width, affine, after_a_layer):
    first = nn.Linear(width, width) if after_a_layer else nn.Tanh()
    module = nn.Sequential(
        first, nn.LayerNorm(width, elementwise_affine=affine), nn.Linear(width, 8)
    )
    graph = rewritten("layer-norm", module, (2, 9, width))
    assert not outside(graph)
    assert calls(graph)["sub"] == (not after_a_layer)


@seeded
@given(st.sampled_from(((6, 7), (11,))), st.booleans(), st.sampled_from((nn.GELU(), nn.SiLU())))
def test_permute_pair(sizes, residual, activation):
    block = nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 24), activation, nn.Linear(24, 12))
    scale = torch.rand(12)

    def forward(x):
        y = x.movedim(1, -1)
        return (block(y) * scale + y if residual else block(y)).movedim(-1, 1)

    graph = rewritten("permute-pair", Function(forward, block), (2, 12, *sizes))
    assert not {"permute", "linear", "layer_norm"} & set(calls(graph))


def test_a_pointwise_convolution_between_transposes_becomes_linear():
    conv = nn.Conv1d(8, 6, 1)
    graph = rewritten("permute-pair", Function(lambda x: conv(x.mT).relu().mT, conv), (1, 5, 8))
    assert calls(graph) == {"linear": 1, "relu": 1}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@seeded
@given(
    st.sampled_from(
        (nn.SiLU(), nn.Mish(), nn.Hardsigmoid(), nn.Softplus(2), nn.ELU(0.7), nn.SELU())
    ),
    st.sampled_from((1, 5, 200)),
)
def test_unfused_activation(precision, activation, spread):
    graph = rewritten(
        "unfused-activation", activation, torch.randn(4, 300) * spread, precision=precision
    )
    assert not outside(graph)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
        (
            lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3.0))),
            "gelu",
        ),
        (lambda x: x * F.relu6(x + 3) / 6, "hardswish"),
    ],
)
def test_an_activation_written_by_hand_is_recognized(function, op):
    assert calls(rewritten("unfused-activation", Function(function), (4, 300))) == {op: 1}


def test_a_function_that_is_only_near_a_known_one_is_left():
    rewritten(
        "unfused-activation", Function(lambda x: x * F.relu6(x + 3) / 6.01), (4, 300), fires=False
    )


@seeded
@given(
    st.sampled_from((torch.mean, torch.sum)),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from((2.0, 3, 0.5, -1)),
)
def test_reduction(reduce, axis, keepdim, exponent):
    conv = nn.Conv2d(3, 8, 3)
    module = Function(lambda x: reduce((conv(x).abs() + 1) ** exponent, axis, keepdim), conv)
    assert not outside(rewritten("reduction", module, (2, 3, 8, 9)))


@seeded
@given(st.sampled_from((torch.add, torch.sub, torch.mul)), st.integers(4, 20), st.booleans())
def test_narrow_broadcast(operation, channels, swapped):
    conv = nn.Conv2d(3, channels, 3, padding=1)

    def forward(x):
        y = conv(x)
        operands = (y, y.mean((2, 3), keepdim=True).sigmoid())
        return operation(*(operands[::-1] if swapped else operands))

    graph = rewritten("narrow-broadcast", Function(forward, conv), (2, 3, 32, 24))
    (result,) = graph.graph.output_node().all_input_nodes
    assert (2, channels, 1, 24) in map(shape, result.all_input_nodes)


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, torch.var])
@pytest.mark.parametrize("keepdim", [False, True])
def test_reduction_over_several_axes(reduce, keepdim):
    conv = nn.Conv2d(3, 8, 3)

    def forward(x):
        axes = ((2, 3), (1, 2, 3), (0, 2), (1, 3), (3,))
        return [reduce(y, dim=each, keepdim=keepdim) for y in (conv(x), x) for each in axes]

    assert not outside(rewritten("reduction", Function(forward, conv), (2, 3, 8, 9)))


def test_a_feature_map_is_reduced_along_a_side_without_leaving_its_layout():
    conv = nn.Conv2d(3, 8, 3)
    module = Function(lambda x: conv(x).sum(3, keepdim=True), conv)
    assert calls(rewritten("reduction", module, (1, 3, 8, 9))).keys() <= {
        "convolution",
        "avg_pool2d",
        "mul",
    }


def test_the_largest_value_of_a_feature_map_is_pooled():
    conv = nn.Conv2d(3, 8, 3)
    module = Function(lambda x: ((y := conv(x)).amax(1, keepdim=True), y.amax((2, 3))), conv)
    assert not outside(rewritten("reduction", module, (2, 3, 8, 9)))


def test_layer_norm_before_a_residual_is_delegated_only_amid_fp16():
    def module():
        norm, layer = nn.LayerNorm(64), nn.Linear(64, 64)
        return Function(lambda x: (y := norm(x)) + layer(y).tanh(), norm, layer)

    assert not outside(rewritten("layer-norm", module(), (144, 64)))
    rewritten("layer-norm", module(), (144, 64), precision="fp32", fires=False)


@pytest.mark.parametrize("shifts", [False, True])
def test_gated_residual(shifts):
    conv, weight, bias = nn.Conv2d(3, 8, 1), torch.randn(1, 8, 1, 1), torch.randn(1, 8, 1, 1)

    def forward(x):
        y = conv(x).relu()
        gated = y * y.mean((2, 3), keepdim=True).sigmoid()
        return y + (gated + bias if shifts else gated) * weight

    graph = rewritten("gated-residual", Function(forward, conv), (2, 3, 4, 5))
    passes = [it for name in ("add", "mul") for it in calls(graph, name) if shape(it)[2] > 1]
    assert len(passes) == 1 + shifts


def test_a_gate_as_large_as_its_tensor_is_left_alone():
    module = Function(lambda x, gate: x + x * gate)
    rewritten("gated-residual", module, (1, 8, 6, 6), (1, 8, 6, 6), fires=False)
