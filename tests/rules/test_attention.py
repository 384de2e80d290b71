import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.support.models import Function
from tests.support.rules import calls, outside, rewritten, seeded


@pytest.mark.parametrize("kind", ["none", "causal", "bool", "inf", "lowest"])
@seeded
@given(st.integers(1, 2), st.sampled_from((None, 0.3)))
def test_attention(kind, batch, scale):
    keep = torch.rand(batch, 1, 5, 7) > 0.3
    keep[0, 0, 2] = False  # A fully masked row gives zeros, or an even mix under a finite mask.
    penalties = {"inf": -torch.inf, "lowest": torch.finfo().min}
    masks = (
        [keep]
        if kind == "bool"
        else [torch.where(keep, 0.0, penalties[kind])]
        if kind in penalties
        else []
    )
    module = Function(
        lambda *tensors: F.scaled_dot_product_attention(
            *tensors, is_causal=kind == "causal", scale=scale
        )
    )
    graph = rewritten(
        "attention", module, (batch, 3, 5, 8), (batch, 3, 7, 8), (batch, 3, 7, 4), *masks
    )
    assert (
        calls(graph)["bmm"],
        calls(graph)["softmax"],
        calls(graph)["scaled_dot_product_attention"],
    ) == (2, 1, 0)


@seeded
@given(st.sampled_from((1, 2, 4)), st.integers(1, 2), st.booleans())
def test_packed_projection(heads, batch, batch_first):
    attention = nn.MultiheadAttention(32, heads, batch_first=batch_first)
    module = Function(lambda x: attention(x, x, x, need_weights=False)[0], attention)
    graph = rewritten(
        "packed-projection", module, (batch, 6, 32) if batch_first else (6, batch, 32)
    )
    assert (calls(graph)["linear"], calls(graph)["slice"], calls(graph)["mul"]) == (4, 0, 0)
    assert not outside(graph)


def test_a_masked_encoder_of_dynamic_length_prepares_its_mask_once():
    layer = nn.TransformerEncoderLayer(32, 2, 48, 0.0, batch_first=True)
    module = Function(lambda x, hidden: layer(layer(x, hidden), hidden), layer)
    steps = torch.export.Dim("steps", min=2, max=20)
    mask = torch.ones(6, 6).triu(1).bool()
    graph = rewritten(
        "attention", module, (1, 6, 32), mask, dynamic_shapes=({1: steps}, {0: steps, 1: steps})
    )
    assert calls(graph)["any"] == 1


@seeded
@given(
    st.sampled_from(((5,), (2, 5), (2, 3, 5))),
    st.sampled_from(("constant", "addmm", "activations")),
)
def test_matmul(leading, kind):
    weight, bias = torch.randn(9, 6), torch.randn(9)
    functions = {
        "constant": lambda x: x @ weight.t(),
        "addmm": lambda x: torch.addmm(bias, x.reshape(-1, 6), weight.t()),
        "activations": lambda x: x @ x.tanh().mT,
    }
    graph = rewritten("matmul", Function(functions[kind]), (*leading, 6))
    assert calls(graph)["bmm" if kind == "activations" else "linear"] == 1
    assert "add" not in calls(graph)
    assert not outside(graph)


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_of_a_dynamic_length_with_a_mask_for_each_row_of_the_batch(is_causal):
    def attend(x, padding):
        mask = None if is_causal else padding[:, None, None] > 0
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask, is_causal=is_causal)

    steps = torch.export.Dim("steps", min=2, max=9)
    sizes = ({2: steps}, {1: steps})
    rewritten("attention", Function(attend), (2, 3, 5, 8), (2, 5), dynamic_shapes=sizes)


@pytest.mark.parametrize("axis", [0, 1, -2])
def test_a_softmax_over_any_axis_is_delegated(axis):
    conv = nn.Conv2d(3, 8, 1)
    graph = rewritten("softmax-axis", Function(lambda x: conv(x).softmax(axis), conv), (2, 3, 5, 6))
    assert not outside(graph)


@pytest.mark.parametrize("key_heads", [1, 2])
def test_heads_that_share_their_keys_become_further_queries(key_heads):
    module = Function(lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=key_heads > 1))
    graph = rewritten("attention", module, (2, 4, 5, 8), (2, key_heads, 7, 8), (2, key_heads, 7, 6))
    assert not outside(graph)


def test_a_product_with_a_matrix_that_heads_share_copies_nothing():
    graph = rewritten("matmul", Function(torch.matmul), (2, 4, 5, 8), (2, 1, 8, 7))
    assert calls(graph) == {"reshape": 3, "bmm": 1}
    rewritten("matmul", Function(torch.matmul), (2, 4, 5, 8), (1, 4, 8, 7), fires=False)
