"""Indexing by constants: each spelling leaves the portable kernels, and no value changes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from deploykit.graph.nodes import FLOAT_ONLY, is_tensor
from tests.support.models import Function
from tests.support.rules import calls, outside, rewritten

BATCH = ({0: Dim("batch", min=1, max=5)},)
BGR = [2, 1, 0]
MEAN = torch.tensor([0.485, 0.456, 0.406], dtype=torch.float64)


def shuffled(count):
    return torch.randperm(count, generator=torch.Generator().manual_seed(count))


def has_float64(graph):
    return any(it.meta["val"].dtype == torch.float64 for it in filter(is_tensor, graph.graph.nodes))


def test_float64_preprocessing_and_its_flip_end_up_in_float32_and_in_the_weights():
    conv = nn.Conv2d(3, 8, 3, padding=1)

    def model(frame):
        return conv((((frame[..., BGR] / 255 - MEAN) / MEAN.flip(0)).permute(0, 3, 1, 2)).float())

    graph = rewritten("wide-arithmetic", Function(model, conv), 255 * torch.rand(1, 9, 8, 3))
    assert not has_float64(graph)
    assert not outside(graph)
    assert calls(graph) == {"permute": 1, "add": 1, "convolution": 1}


def test_an_image_of_bytes_is_converted_before_it_is_permuted():
    frame = torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8)
    model = Function(lambda x: x.flip(-1).permute(0, 3, 1, 2).float() / 255)
    assert outside(rewritten("wide-arithmetic", model, frame)) == {"to"}


def test_bytes_that_only_a_division_converts_are_flipped_in_the_weights():
    conv, frame = nn.Conv2d(3, 8, 3), torch.randint(256, (1, 6, 6, 3), dtype=torch.uint8)
    module = Function(lambda x: conv((x.flip(-1) / 255).permute(0, 3, 1, 2)), conv)
    assert outside(rewritten("reordered-channels", module, frame)) == {"to"}


def test_resizing_to_the_same_size_and_copying_into_a_batch_of_one_leave_nothing():
    def batched(image):  # torchvision's detectors do this to every image.
        batch = image.new_zeros(1, 3, 6, 6)
        batch[0] = F.interpolate(image[None], (6, 6), mode="bilinear")[0]
        return batch.relu()

    graph = rewritten("constant-index", Function(batched), (3, 6, 6), fires=False)
    assert calls(graph).keys() == {"reshape", "relu"}


def test_float64_stays_where_it_may_matter():
    def model(x, start, end):
        wide = x.double()
        results = (
            wide.cumsum(-1).sin(), wide + 1e9 - 1e9, (wide / 0.1).floor(), end - start,
            wide.exp().sum(-1).log(), (wide * wide).mean(-1) - wide.mean(-1) ** 2,
        )  # fmt: skip
        return [each.float() for each in results]

    start = 1.7e9 + torch.rand(4, dtype=torch.float64)
    rewritten("wide-arithmetic", Function(model), (4, 50), start, start + 0.25, fires=False)


def test_channels_are_reordered_in_the_weights_however_that_is_written():
    scale, index = torch.rand(1, 3, 1, 1) + 1, torch.tensor(BGR)
    spellings = [
        lambda x: x[:, BGR] * scale,
        lambda x: F.pad(x.flip(1).tanh(), (1, 0, 1, 0)),
        lambda x: F.avg_pool2d(x.index_select(1, index), 2),
        lambda x: torch.stack([x[:, 2], x[:, 0], x[:, 1]], 1),
        lambda x: torch.cat(x.split(1, 1)[::-1], 1) - scale,
        lambda x: x.roll(1, 1),
        lambda x: x.sigmoid()[:, [1, 2, 0]],
        lambda x: x.amax(1, True).repeat(1, 3, 1, 1),
    ]
    layers = [nn.Conv2d(3, 16, 1) for _ in spellings]
    model = Function(
        lambda x: [it(way(x)) for it, way in zip(layers, spellings, strict=True)], *layers
    )
    graph = rewritten("reordered-channels", model, (2, 3, 6, 6), dynamic_shapes=BATCH)
    assert outside(graph) == {"amax"}
    assert not {"cat", "slice"} & {*calls(graph)}


def test_a_choice_of_outputs_goes_into_the_layer_before():
    linear, scale, kept = nn.Linear(8, 32), torch.rand(32), shuffled(32)[:16]
    model = Function(lambda x: (linear(x).relu() * scale).transpose(1, 2)[:, kept], linear)
    graph = rewritten("reordered-channels", model, (2, 5, 8))
    assert {*calls(graph)} == {"linear", "relu", "mul", "permute"}


def test_a_channel_that_is_not_chosen_may_hold_nan():
    conv, image = nn.Conv2d(3, 16, 1), torch.randn(1, 4, 6, 6)
    image[:, 3] = torch.nan
    graph = rewritten("reordered-channels", Function(lambda x: conv(x[:, BGR]), conv), image)
    assert calls(graph) == {"slice": 1, "convolution": 1}


def test_a_product_with_overlapping_windows_is_a_convolution():
    linear, pointwise, weight = nn.Linear(72, 16), nn.Conv1d(48, 16, 1), torch.randn(16, 72)
    frames = nn.Linear(40, 16)

    def model(x):
        patches = x.unfold(2, 3, 2).unfold(3, 3, 1).permute(0, 2, 3, 4, 5, 1).flatten(3)
        return (
            linear(F.unfold(x, 3, padding=1).transpose(1, 2)),
            weight @ F.unfold(x, 3, dilation=2, stride=(2, 1)),
            pointwise(F.unfold(x, (2, 3), padding=(0, 2), stride=(1, 2))),
            linear(patches),
            frames(x.flatten(2).transpose(1, 2).unfold(1, 5, 2).flatten(2)),
        )

    layers = (linear, pointwise, frames)
    graph = rewritten(
        "unfolded-windows", Function(model, *layers), (2, 8, 12, 11), dynamic_shapes=BATCH
    )
    convolutions = calls(graph, "convolution")
    assert len(convolutions) == 5
    assert not any(it.meta[FLOAT_ONLY] for it in convolutions)
    assert not outside(graph)


WINDOWS = [
    {"kernel_size": 4, "stride": 4},
    {"kernel_size": 3, "padding": 1},
    {"kernel_size": (5, 2), "stride": (2, 3), "padding": (2, 0)},
    {"kernel_size": 3, "dilation": (2, 3), "stride": (1, 2), "padding": 1},
]


@pytest.mark.parametrize("settings", WINDOWS)
def test_unfold_and_fold(settings):
    depth = F.unfold(torch.zeros(1, 4, 16, 13), **settings).shape[1]
    linear = nn.Linear(depth, depth)

    def model(x):
        windows = F.unfold(x, **settings).relu()
        mixed = linear(windows.transpose(1, 2)).transpose(1, 2)
        return [F.fold(each, (16, 13), **settings) for each in (windows, mixed, windows[0])]

    graph = rewritten("unfolded-windows", Function(model, linear), (2, 4, 16, 13))
    assert outside(graph) <= {"index_select"}


def test_reading_at_constant_indices():
    rows, columns = shuffled(16), shuffled(24)
    anywhere = shuffled(2 * 6 * 16 * 24).view(2, 6, 16, 24) % 16

    def model(x):
        return (
            x.roll((-3, 5), (2, 3)), x.flip(1, 3), x.rot90(1, (2, 3)), x[:, [0, 1, -1]],
            x[:, :, rows[:, None], columns], x[:, :, rows, columns[:16]],
            x[:, [[0], [2]], :, [1, 5]],
            x.gather(3, columns.expand(x.shape)), x.gather(2, anywhere),
            F.pad(x, (2, 1, 1, 3), mode="circular"), F.pad(x[0], (0, 4), mode="circular"),
            F.interpolate(x, (9, 30), mode="nearest-exact"), x.unfold(2, 4, 2),
        )  # fmt: skip

    graph = rewritten("constant-index", Function(model), (2, 6, 16, 24), floor=140)
    assert outside(graph) == {"index_select"}


def test_indexing_leaves_dynamic_axes_alone():
    sizes = ({0: Dim("batch", min=1, max=5), 2: Dim("time", min=2, max=50)},)
    model = Function(lambda x: (x.flip(1), x.flip(2), x[:, :, [0, 1]]))
    graph = rewritten("constant-index", model, (2, 4, 30), dynamic_shapes=sizes)
    assert calls(graph)["flip"] == 1


def test_writing_at_constant_indices():
    index, joints = torch.tensor([4, 0, 1]), torch.tensor([5, 0, 0, 2, 5, 0])

    def model(x):
        y = x * 2
        y[:, [1, 3]] = x[:, :2].relu()
        y[:, 0] = x[:, 5] + 1
        y[:, :, 2:5] = 0.5
        y[..., 1::2] = x[..., ::2]
        spread = index[:, None, None].expand(2, 3, 16, 24)
        return (
            y, x.index_copy(1, index, x[:, :3]), x.index_fill(1, index, -1.0),
            x.scatter(1, spread, x[:, 3:]), x.scatter_add(1, spread, x[:, 3:]),
            torch.zeros_like(x).index_add(1, joints, x),
        )  # fmt: skip

    graph = rewritten("constant-index", Function(model), (2, 6, 16, 24))
    assert outside(graph) <= {"index_select"}


def test_a_scatter_into_a_corner_is_left_alone():
    index, values = torch.tensor([[3, 0]]), torch.ones(1, 2)
    model = Function(lambda x: x.scatter(1, index, values))
    rewritten("constant-index", model, (40, 6), fires=False)


@pytest.mark.parametrize("align_corners", [False, True])
def test_resizing_by_any_scale(align_corners):
    resize = partial(F.interpolate, align_corners=align_corners)

    def model(x):
        return (
            *(resize(x, scale_factor=it, mode="bicubic") for it in (2, 1.37, 0.3, (1, 3))),
            *(resize(x, it, mode="bicubic") for it in ((1, 1), (7, 200))),
            resize(x[:, :, :1, :2], (3, 5), mode="bicubic"),
            resize(x.flatten(2), scale_factor=2.5, mode="linear"),
            resize(x[:, None], (5, 9, 70), mode="trilinear"),
        )

    graph = rewritten("fixed-resampling", Function(model), (2, 3, 21, 40))
    assert outside(graph) <= {"index_select"}


@pytest.mark.parametrize("align_corners", [False, True])
def test_bicubic_resizing_of_a_dynamic_size(align_corners):
    sizes = ({2: Dim("height", min=2, max=30), 3: Dim("width", min=2, max=17)},)
    resize = partial(F.interpolate, mode="bicubic", align_corners=align_corners)
    model = Function(lambda x: resize(x, (5, 9)) if align_corners else resize(x, scale_factor=3))
    graph = rewritten("dynamic-resize", model, (1, 3, 7, 6), dynamic_shapes=sizes, floor=90)
    assert calls(graph)["index_select"] == 8


@pytest.mark.parametrize(
    ("mode", "padding"), [("bilinear", "border"), ("nearest", "zeros"), ("bicubic", "reflection")]
)
def test_sampling_on_a_constant_grid(mode, padding):
    grids = [
        F.affine_grid(torch.tensor([matrix]), (1, 1, 20, 18), align_corners=False)
        for matrix in ([[1.1, 0, 0.13], [0, -0.7, 0.21]], [[0.9, 0.3, 0.0], [-0.3, 0.9, 0.1]])
    ]
    model = Function(lambda x: [F.grid_sample(x, it, mode, padding, False) for it in grids])
    graph = rewritten("fixed-resampling", model, (1, 32, 16, 24))
    assert outside(graph) <= {"index_select"}


def test_max_unpooling_breaks_ties_as_pytorch_does():
    def unpooled(x, kernel, size, pool=F.max_pool2d, unpool=F.max_unpool2d):
        pooled, indices = pool(x, kernel, return_indices=True)
        return unpool(pooled + 1, indices, kernel, output_size=size)

    def model(x):
        return (
            unpooled(x, 2, (9, 11)),
            unpooled(x[..., :8, :9], (2, 3), None),
            unpooled(x[:, 0], 2, None, F.max_pool1d, F.max_unpool1d),
        )

    tied = torch.randint(3, (2, 4, 9, 11), generator=torch.Generator().manual_seed(0)) / 1000
    graph = rewritten("max-unpooling", Function(model), tied, dynamic_shapes=BATCH, floor=140)
    assert outside(graph) <= {"slice"}


def test_unpooling_of_overlapping_windows_is_left_alone():
    model = Function(lambda x: F.max_unpool2d(*F.max_pool2d(x, 3, 2, return_indices=True), 3, 2))
    rewritten("max-unpooling", model, (1, 2, 9, 9), fires=False)
