"""Casts stay inside a partition, and its transposes are merged."""

import pytest
import torch
from torch import nn

from deploykit.backends.xnnpack.lowering import patches
from deploykit.backends.xnnpack.planning.kernels import Kernel, Kernels
from deploykit.backends.xnnpack.planning.planner import Planner
from deploykit.backends.xnnpack.program import open_program
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.nodes import op_name
from tests.support.models import Function, export_module, like, worst_db

FP32, FP16, INT8 = NumberFormat.FP32, NumberFormat.FP16, NumberFormat.INT8


def node_kinds(artifact):
    with open_program(artifact.program) as program:
        graphs = map(program.delegated_graph, program.root.execution_plan[0].delegates)
        return [node.xnode_union_type for graph in graphs for node in graph.xnodes]


def transposes(artifact):
    return node_kinds(artifact).count("XNNStaticTranspose")


def test_an_fp32_op_between_fp16_layers_ends_no_partition(tmp_path):
    module = nn.Sequential(nn.Conv2d(8, 16, 3), nn.GELU(), nn.Conv2d(16, 8, 3))
    example = (torch.randn(1, 8, 12, 10),)
    artifact = export_module(module, example, tmp_path, precision="fp16")
    manifest = artifact.manifest
    assert (manifest.layer_precisions, manifest.partitions) == ({"fp16": 1.0}, 1)
    assert (manifest.operators, transposes(artifact)) == ((), 2)
    assert node_kinds(artifact)[-1] == "XNNConvert"  # The result is transposed while it is narrow.
    assert worst_db(artifact, module, [like(example, 99)]) > 45


def tokens_between_convolutions():
    first, layer, last = nn.Conv2d(4, 8, 3, padding=1), nn.Linear(8, 12), nn.Conv2d(12, 4, 3)

    def forward(x):
        tokens = layer(first(x).relu().flatten(2).transpose(1, 2)).relu()
        return last(tokens.transpose(1, 2).reshape(2, 12, 6, 5))

    return Function(forward, first, layer, last)


@pytest.mark.parametrize(
    ("image", "tokens"), [(FP32, FP32), (INT8, INT8), (INT8, FP16), (FP32, FP16), (FP32, INT8)]
)
def test_a_feature_map_becomes_tokens_without_a_transpose(image, tokens, tmp_path, monkeypatch):
    """The formats change between a reshape and a permute, so a conversion lies in each chain."""

    def plan(self, *args, **kwargs):
        on_image = ("convolution", "reshape")
        formats = {it: image if op_name(it.head) in on_image else tokens for it in self.units}
        return Kernels({unit: Kernel.plain(precision) for unit, precision in formats.items()})

    monkeypatch.setattr(Planner, "plan", plan)
    module, example = tokens_between_convolutions(), (torch.randn(2, 4, 6, 5),)
    artifact = export_module(module, example, tmp_path, min_sqnr=20, rewrite=False, cache=False)
    assert transposes(artifact) == 2  # These are for the model's input and its output.
    assert worst_db(artifact, module, [like(example, 99)]) > 25


def test_a_shuffle_of_pixels_is_one_transpose_and_a_shared_step_stays(tmp_path, monkeypatch):
    first, last = nn.Conv2d(4, 12, 1), nn.Conv2d(3, 4, 3)

    def forward(x):
        y = first(x).reshape(1, 3, 2, 2, 6, 5).permute(0, 1, 4, 2, 5, 3).reshape(1, 3, 12, 10)
        flat = (z := last(y)).flatten(2)
        return torch.cat([flat.flatten(), flat.transpose(1, 2).flatten(), z.flatten()])

    module, example = Function(forward, first, last), (torch.randn(1, 4, 6, 5),)
    options = {"precision": "fp32", "rewrite": False, "cache": False}
    merged = export_module(module, example, tmp_path / "merged", **options)
    monkeypatch.setattr(patches, "merge_transposes", lambda graph: None)
    plain = export_module(module, example, tmp_path / "plain", **options)
    assert (transposes(merged), transposes(plain)) == (3, 6)
    assert worst_db(merged, module, [like(example, 99)]) > 100


def test_transposes_of_a_dynamic_size_stay_right(tmp_path):
    conv = nn.Conv2d(4, 8, 1)
    module = Function(lambda x: conv(x).flatten(2).transpose(1, 2).tanh(), conv)
    shapes = ({2: torch.export.Dim("height", min=2, max=9)},)
    example = (torch.randn(1, 4, 6, 5),)
    artifact = export_module(module, example, tmp_path, precision="fp32", dynamic_shapes=shapes)
    assert worst_db(artifact, module, [(torch.randn(1, 4, rows, 5),) for rows in (3, 9)]) > 100


@pytest.mark.parametrize(
    ("target", "rows", "layers"),
    [("arm64-dotprod", 12, 3), ("arm64-dotprod", 1, 1), ("arm64-baseline", 12, 1)],
)
def test_a_linear_that_outgrows_the_cache_is_split(target, rows, layers, tmp_path):
    module, example = nn.Sequential(nn.Linear(256, 8500), nn.ReLU()), (torch.randn(1, rows, 256),)
    artifact = export_module(module, example, tmp_path, target=target, precision="int8-dynamic")
    assert node_kinds(artifact).count("XNNFullyConnected") == layers
    assert artifact.manifest.operators == ()
    assert artifact.program.stat().st_size < 1.1 * 256 * 8500
    assert worst_db(artifact, module, [like(example, 99)]) > 35
