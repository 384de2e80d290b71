"""Padding masks, padding to a multiple and packed sequences trace to what the eager model does."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence as pack
from torch.nn.utils.rnn import pad_packed_sequence

from deploykit import BadInputError
from deploykit.frontend.capture import capture, functional_graph
from deploykit.frontend.loading import model_of
from deploykit.frontend.structure import tensor_leaves
from deploykit.graph.normalize import normalize
from tests.support.models import Function, export_module, randomized, worst_db

SIZES = ({2: Dim("height", min=16, max=40), 3: Dim("width", min=16, max=40)},)
MARGINS = {
    "negated": lambda size: -size % 8,
    "twice": lambda size: (8 - size % 8) % 8,
    "ceiling": lambda size: math.ceil(size / 8) * 8 - size,
    "floor": lambda size: (size + 7) // 8 * 8 - size,
}


def assert_traces_exactly(module, calls, shapes=None):
    model = model_of("model", module.eval(), calls[0], dynamic_shapes=shapes)
    graph = normalize(functional_graph(capture(model)))
    with torch.no_grad():
        for call in calls:
            expected = tuple(tensor_leaves(module(*call)).values())
            torch.testing.assert_close(graph(*call), expected, atol=1e-5, rtol=1e-4)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return randomized(nn.TransformerEncoder(layer, 1, **options))


def masked_calls(*masks):
    rows = [torch.tensor([[int(it) for it in row] for row in mask.split()]) for mask in masks]
    return [(torch.randn(*mask.shape, 8), mask.bool()) for mask in rows]


@pytest.mark.parametrize(
    "options",
    [{}, {"norm": nn.LayerNorm(8)}, {"enable_nested_tensor": False}, {"mask_check": False}],
)
def test_an_encoder_matches_eager_at_its_padded_positions(options):
    layers = encoder(**options)
    model = Function(lambda x, mask: layers(x, src_key_padding_mask=mask), layers)
    calls = masked_calls("00011 00001", "00000 00000", "10000 00011", "00101 00001")
    if options:
        assert_traces_exactly(model, calls)
    else:
        length = Dim("length", min=2, max=9)
        calls += masked_calls("001 011", "0011 1111")
        assert_traces_exactly(model, calls, ({1: length}, {1: length}))


def test_a_decoder_sees_the_zeros_of_its_encoder_and_takes_an_unannounced_causal_mask():
    whole = randomized(nn.Transformer(8, 2, 1, 1, 16, batch_first=True))
    causal = nn.Transformer.generate_square_subsequent_mask(5)
    model = Function(lambda x, mask: whole(x, x, tgt_mask=causal, src_key_padding_mask=mask), whole)
    assert_traces_exactly(model, masked_calls("00011", "01000"))


def padded_net(margin, mode):
    down, up = nn.Conv2d(2, 2, 4, 4), nn.ConvTranspose2d(2, 2, 4, 4)

    def forward(image):
        height, width = image.shape[2:]
        left, top = margin(width) // 2, margin(height) // 2
        x = F.pad(image, (left, margin(width) - left, top, margin(height) - top), mode=mode)
        return (x + up(down(x)))[..., top : top + height, left : left + width].contiguous()

    return Function(forward, down, up)


def images(*sizes):
    return [(torch.randn(1, 2, *size),) for size in sizes]


@pytest.mark.parametrize(
    ("margin", "mode"),
    list(zip(MARGINS, ("constant", "reflect", "replicate", "constant"), strict=True)),
)
def test_padding_to_a_multiple_holds_at_every_size(margin, mode):
    calls = images((24, 24), (16, 40), (17, 39), (21, 32))
    assert_traces_exactly(padded_net(MARGINS[margin], mode), calls, SIZES)


def test_the_runtime_pads_by_a_negative_sizes_remainder_as_python_does(tmp_path):
    model, calls = padded_net(MARGINS["negated"], "constant"), images((24, 24), (17, 39), (21, 32))
    artifact = export_module(model, calls[0], tmp_path, dynamic_shapes=SIZES, precision="fp32")
    assert worst_db(artifact, model, calls) > 100


@pytest.mark.parametrize(
    ("forward", "shapes", "size"),
    [
        (lambda x: x + 1 if x.shape[2] % 8 else x, SIZES, "height = 16"),
        (lambda x: x + 1 if x.shape[2] > x.shape[3] else x, SIZES, "= 17"),
        (lambda x: x + 1 if x.shape[2] % 8 else x, ({2: Dim.DYNAMIC(min=9, max=40)},), "= 16"),
        (lambda x: x + F.avg_pool2d(x, 2).repeat(1, 1, 2, 2), SIZES, "= 17"),
    ],
)
def test_a_guard_that_fails_for_some_size_is_refused_with_that_size(forward, shapes, size):
    model = model_of("model", Function(forward), *images((20, 20)), dynamic_shapes=shapes)
    line = forward.__code__.co_firstlineno
    with pytest.raises(BadInputError, match=rf"{size}.* at .*test_tracing.py:{line}\b"):
        capture(model)


def packed_net(layer, **padding):
    def forward(x, lengths, *state):
        packed = pack(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        output, final = layer(packed, state or None if layer.mode == "LSTM" else (*state, None)[0])
        return pad_packed_sequence(output, batch_first=True, **padding), final

    return Function(forward, layer)


def sequences(*state):
    return [(torch.randn(2, 4, 3), torch.tensor(it), *state) for it in ([4, 2], [1, 3], [2, 2])]


@pytest.mark.parametrize(
    ("layer", "state", "padding"),
    [
        (nn.LSTM(3, 5, 2, bidirectional=True), (), {"total_length": 4}),
        (nn.LSTM(3, 5, bidirectional=True, proj_size=2), [(2, 2, 2), (2, 2, 5)], {}),
        (nn.GRU(3, 5, bidirectional=True), [(2, 2, 5)], {"total_length": 6, "padding_value": -1}),
        (nn.RNN(3, 5, 2, "relu", bias=False), (), {}),
    ],
)
def test_packed_sequences_give_the_eager_outputs_and_final_states(layer, state, padding):
    assert_traces_exactly(packed_net(layer, **padding), sequences(*map(torch.randn, state)))


def test_a_packed_sequence_ends_with_its_longest_row_on_the_runtime(tmp_path):
    model, calls = packed_net(nn.GRU(3, 5)), sequences()
    artifact = export_module(model, calls[0], tmp_path, samples=calls, precision="fp32")
    assert artifact.manifest.verification.sqnr_db > 100


def test_reading_a_packings_data_is_refused_by_its_line():
    def forward(x, lengths):
        return pack(x, lengths, batch_first=True).data

    line = forward.__code__.co_firstlineno + 1
    with pytest.raises(BadInputError, match=rf"packed sequence .*test_tracing.py:{line}\b"):
        capture(model_of("model", Function(forward, nn.GRU(3, 5)), sequences()[0]))
