"""Winograd's forms compute what the convolution does, and the planner takes them where they pay."""

import json
import random

import pytest
import torch
from torch import nn
from torch.export import Dim

from deploykit import load_artifact, load_target
from deploykit.backends.xnnpack.planning import tile_offers
from deploykit.backends.xnnpack.program import open_program
from deploykit.devices.emulator.cores import CORES
from deploykit.devices.emulator.jobs import trace_job
from deploykit.devices.emulator.process import Emulator
from deploykit.devices.runner.api import build_runner
from deploykit.devices.runner.protocol import Job
from deploykit.formats.plan import LayerForm, PlanMismatchError
from deploykit.frontend.capture import capture, functional_graph
from deploykit.frontend.loading import model_of
from deploykit.graph import winograd
from deploykit.graph.builder import Builder, replace, tidied
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.normalize import normalize
from deploykit.support.accuracy import sqnr_db
from tests.support.commands import invoke
from tests.support.models import Function, export_module, like, worst_db

TILES = [(2, 1), (1, 2), (4, 1), (1, 4), (2, 2), (4, 2), (4, 4)]


def dense(channels=48, layers=2, **settings):
    torch.manual_seed(0)
    settings = {"kernel_size": 3, "padding": 1} | settings
    parts = ([nn.Conv2d(channels, channels, **settings), nn.ReLU()] for _ in range(layers))
    return nn.Sequential(*(part for pair in parts for part in pair)).eval()


def forms(artifact):
    recipe = json.loads((artifact.folder / "recipe.json").read_text())
    return list(recipe["plan"]["methods"]["forward"]["forms"].values())


def nodes(artifact):
    with open_program(artifact.program) as program:
        graphs = map(program.delegated_graph, program.root.execution_plan[0].delegates)
        return [it.xnode_union_type.removeprefix("XNN") for graph in graphs for it in graph.xnodes]


def on_arm(artifact, call):
    """Returns the output, the estimated cycles and the names of the kernels."""
    target = load_target(artifact.manifest.target)
    emulator = Emulator(CORES[str(target.emulated_cpu)], target.abi)
    job = Job(program=artifact.program, inputs=[it.numpy() for it in call], profile=True)
    result, trace = trace_job(emulator, build_runner(target.abi), job)
    cycles = trace.counts(result.iterations[0].wall_ns).cycles
    return result.arrays()[0], cycles, [kernel.name for kernel in result.kernels]


@pytest.fixture
def only_tile(monkeypatch):
    """Makes the planner take one size of tile, even for a layer that is too small to gain."""

    def force(tile):
        def worthwhile(self, unit, precisions, byte_price):
            return [LayerForm(tile=tile, transforms="fp32", products="fp32")]

        def cost(self, unit, kernel):
            return 0.0 if kernel.tiling else real(self, unit, kernel)

        real = tile_offers.Prices._cost
        monkeypatch.setattr(tile_offers.TileOffers, "_worthwhile", worthwhile)
        monkeypatch.setattr(tile_offers.Prices, "_cost", cost)

    return force


@pytest.mark.parametrize("seed", range(40))
def test_every_form_equals_the_convolution(seed):
    """Sizes, padding, groups and the other axis's stride and dilation are drawn at random."""
    draw, tile = random.Random(seed), TILES[seed % len(TILES)]
    torch.manual_seed(seed)
    kernel = [draw.choice({1: (1, 2, 3), 2: (3, 5, 7), 4: (3, 5)}[size]) for size in tile]
    stride, dilation = ([draw.randint(1, 2) if size == 1 else 1 for size in tile] for _ in "sd")
    padding, groups = [draw.randint(0, taps) for taps in kernel], draw.randint(1, 2)
    conv = nn.Conv2d(4, 6, kernel, stride, padding, dilation, groups, bias=seed % 3 > 0)
    x = torch.randn(draw.randint(1, 2), 4, draw.randint(7, 14), draw.randint(7, 14))
    module = normalize(functional_graph(capture(model_of("model", conv.eval(), (x,)))))
    (node,) = filter(LinearMap.of, module.graph.nodes)
    assert winograd.fits(LinearMap.of(node), tile)
    replace(node, winograd.emit(Builder(node), LinearMap.of(node), tile)[0])
    (result,), expected = tidied(module)(x), conv(x).detach()
    assert result.shape == expected.shape
    assert sqnr_db(expected.numpy(), result.numpy()) > 100


@pytest.mark.parametrize(
    ("target", "precision", "gain", "least_db"),
    [
        ("arm64-dotprod", "fp16", 1.3, 40),
        ("arm64-baseline", "int8", 1.35, 25),
        ("arm32-neon", "auto", 1.35, 25),
    ],
)
def test_dense_layers_take_fewer_cycles(target, precision, gain, least_db, tmp_path):
    module, example = dense(96), (torch.randn(1, 96, 16, 17),)
    options, unseen = {"target": target, "precision": precision}, like(example, 99)
    tiled = export_module(module, example, tmp_path / "tiled", **options)
    direct = export_module(module, example, tmp_path / "direct", rewrite=False, **options)
    assert (len(forms(tiled)), forms(direct)) == (2, [])
    assert [(it.code, it.modules) for it in tiled.manifest.rewrites] == [("DK148", ("0", "2"))]
    assert (tiled.manifest.partitions, tiled.manifest.operators) == (1, ())
    assert "StaticConstantPad" not in nodes(tiled)
    result, cycles, _ = on_arm(tiled, unseen)
    assert sqnr_db(module(*unseen).detach().numpy(), result) > least_db
    assert on_arm(direct, unseen)[1] > gain * cycles


@pytest.mark.parametrize(
    ("tile", "axes"), [((2, 2), (0,)), ((4, 1), (2,)), ((1, 4), (3,)), ((4, 1), (0, 2, 3))], ids=str
)
def test_a_form_serves_every_dynamic_size(tile, axes, only_tile, tmp_path):
    only_tile(tile)
    module, example = dense(8), (torch.randn(2, 8, 12, 10),)
    shapes = ({axis: Dim(f"size{axis}", min=1 if axis == 0 else 3, max=20) for axis in axes},)
    options = {"precision": "fp32", "dynamic_shapes": shapes, "cache": False}
    artifact = export_module(module, example, tmp_path, **options)
    assert [form["tile"] for form in forms(artifact)] == [list(tile)] * 2
    sizes = (
        [size + axis % 2 if axis in axes else it for axis, it in enumerate(example[0].shape)]
        for size in (3, 4, 5, 6, 9, 19)
    )
    assert worst_db(artifact, module, [(torch.randn(it),) for it in sizes]) > 100


def test_a_sequence_is_tiled_along_its_length(tmp_path):
    module, example = nn.Conv1d(128, 128, 3, padding=1), (torch.randn(1, 128, 301),)
    artifact = export_module(module, example, tmp_path, precision="fp32")
    assert [form["tile"] for form in forms(artifact)] == [[1, 4]]
    assert worst_db(artifact, module, [like(example, 99)]) > 100


def test_a_higher_floor_gets_a_more_exact_form(tmp_path):
    module, example = dense(96, 1), (torch.randn(1, 96, 16, 16),)
    products = {}
    for floor in (20, 45, 80):
        artifact = export_module(module, example, tmp_path / str(floor), min_sqnr=floor)
        products[floor] = {form["products"] for form in forms(artifact)}
        assert worst_db(artifact, module, [like(example, 99)]) > floor
    assert products == {20: {"int8-dynamic"}, 45: {"fp16"}, 80: {"fp32"}}


@pytest.mark.parametrize(
    ("channels", "side"), [(8, 16), (512, 2)], ids=["too little work", "too many bytes"]
)
def test_a_layer_that_gains_too_little_stays_direct(channels, side, tmp_path):
    module, example = dense(channels, 1), (torch.randn(1, channels, side, side),)
    assert forms(export_module(module, example, tmp_path, precision="fp32")) == []


def test_a_size_limit_takes_the_forms_back(tmp_path):
    module, example = dense(96), (torch.randn(1, 96, 16, 16),)
    assert export_module(module, example, tmp_path / "free").program.stat().st_size > 0.25e6
    assert forms(export_module(module, example, tmp_path / "small", max_size_mb=0.2)) == []


def test_values_near_the_end_of_fp16_are_not_transformed_in_it(tmp_path):
    module, example = dense(96, 1), (torch.randn(1, 96, 16, 16),)
    loud = [(1500 * like(example, seed)[0],) for seed in range(8)]
    artifact = export_module(module, example, tmp_path, samples=loud, precision="fp16")
    assert artifact.manifest.layer_precisions == {"fp16": 1.0}
    assert forms(artifact) == []


def test_a_recipe_replays_its_forms_and_can_bar_them(tmp_path):
    module, example = dense(96), (torch.randn(1, 96, 16, 16),)
    first = export_module(module, example, tmp_path / "first")
    stored = first.folder / "recipe.json"
    again = export_module(module, example, tmp_path / "again", recipe=stored, cache=False)
    assert forms(first)
    assert again.program.read_bytes() == first.program.read_bytes()
    with pytest.raises(PlanMismatchError, match="cannot take that form"):
        export_module(dense(96, dilation=2), example, tmp_path / "other", recipe=stored)
    (barring := tmp_path / "barring.json").write_text('{"without_rules": ["DK148"]}')
    assert forms(export_module(module, example, tmp_path / "barred", recipe=barring)) == []


def test_check_finds_no_fault_in_a_tiled_program(tmp_path):
    export_module(dense(96), (torch.randn(1, 96, 32, 32),), tmp_path, precision="fp16")
    assert forms(load_artifact(tmp_path))
    assert "DK" not in invoke("check", tmp_path).output


def test_a_dynamic_pointwise_layer_leaves_its_neighbours_in_fp16(tmp_path):
    """Loudness that varies widely rules static int8 out."""
    torch.manual_seed(0)
    around = [nn.Conv2d(192, 192, 5, padding=2, groups=192, bias=False) for _ in range(2)]
    middle = nn.Conv2d(192, 192, 1, bias=False)
    module = Function(lambda x: around[1](middle(around[0](x)).relu()), middle, *around)
    example = (torch.randn(1, 192, 14, 14),)
    samples = [(like(example, seed)[0] * 30 ** (seed % 2),) for seed in range(8)]
    artifact = export_module(module, example, tmp_path, samples=samples)
    assert [form["tile"] for form in forms(artifact)] == [[1, 1]]
    assert artifact.manifest.rewrites == ()
    result, _, kernels = on_arm(artifact, unseen := like(example, 99))
    layers = [name.partition(" #")[0] for name in kernels if name.startswith(("Conv", "Fully"))]
    assert "Convolution (NHWC, QD8, F16, QC8W) IGEMM" in layers
    assert not [name for name in layers if "F32" in name]
    assert sqnr_db(module(*unseen).detach().numpy(), result) > 30
