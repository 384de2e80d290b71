"""An app has one XNNPACK weights cache, which must never change a program's results."""

import copy
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import deploykit
from deploykit.backends.xnnpack.program import open_program
from deploykit.backends.xnnpack.stock import stock_program
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.loading import model_of
from deploykit.support.files import sha256_of
from tests.kotlin.artifacts import with_manifest
from tests.support.models import Function, export_module, write_model

LIBRARIES = ("executorch", "executorch_backend_xnnpack", "executorch_kernels_optimized")
IMAGE, ROWS = (1, 8, 12, 12), (16, 64)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Runs programs in one process, and returns the outputs of each of their methods."""
    sdk = Path(metadata.distribution("executorch").locate_file("executorch"))
    binary = tmp_path_factory.mktemp("one_process") / "one_process"
    command = [
        "g++", "-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS", f"-I{sdk}/include",
        f"-I{sdk}/include/executorch/runtime/core/portable_type/c10",
        Path(__file__).with_name("one_process.cpp"), "-o", binary, f"-L{sdk}/lib",
        f"-Wl,-rpath,{sdk}/lib,--no-as-needed", "-lexecutorch_kernels_quantized",
        *(f"-l{name}" for name in LIBRARIES),
    ]  # fmt: skip
    subprocess.run(command, check=True, timeout=600)

    def run(cache, *programs):
        printed = subprocess.check_output([binary, cache, *programs], text=True, timeout=60)
        return [np.array(line.split(), np.float32) for line in printed.splitlines()]

    return run


def cache_changes(results, *programs):
    """Whether any result differs with the cache on, in either order of loading."""
    return any(
        not np.array_equal(*pair)
        for order in (programs, programs[::-1])
        for pair in zip(results("off", *order), results("on", *order), strict=True)
    )


def exported(folder, module, shape, precision, gain=1):
    data = [(gain * torch.randn(shape),) for _ in range(4)]
    artifact = export_module(module, data[0], folder, samples=data, precision=precision, min_sqnr=9)
    assert precision in artifact.manifest.layer_precisions
    return artifact.program


def stock_file(path, module, shape, gain):
    example = (gain * torch.randn(shape),)
    program = stock_program(model_of("stock", module, example), NumberFormat.INT8, [example])
    path.write_bytes(program.content)
    return path


def doubled(layer):
    """The copy is quantized to the same integers, with other scales."""
    other = copy.deepcopy(layer)
    other.weight.data *= 2
    return other


def reshaped(layer, other):
    other.weight.data = layer.weight.data.reshape(other.weight.shape).clone()
    return other


def pairs():
    """Each has two sets of arguments for `exported`, whose weights are stored as the same bytes."""
    conv, linear = nn.Conv2d(8, 8, 3, bias=False), nn.Linear(64, 64, bias=False)
    biased, twice = nn.Linear(64, 64), (1, 8, 24, 24)
    wide, pointwise = nn.Linear(32, 128, bias=False), nn.Conv2d(72, 8, 1, bias=False)
    return {
        "two sizes": [(conv, IMAGE, "int8"), (conv, twice, "int8", 2)],
        "static and dynamic": [(linear, ROWS, "int8"), (linear, ROWS, "int8-dynamic")],
        "dynamic": [(layer, ROWS, "int8-dynamic") for layer in (biased, doubled(biased))],
        "int4": [(layer, ROWS, "int4") for layer in (linear, doubled(linear))],
        "fp16 and fp32": [(conv, IMAGE, "fp16"), (conv, IMAGE, "fp32")],
        "shape": [(linear, ROWS, "fp32"), (reshaped(linear, wide), (16, 32), "fp32")],
        "kind": [
            (averaging(conv), IMAGE, "fp32"),
            (averaging(pointwise), (1, 72, 4, 4), "fp32"),
        ],
    }


def averaging(layer):
    """Its bytes are the same in every layout."""
    other = copy.deepcopy(layer)
    other.weight.data = torch.arange(8.0).reshape(8, 1, 1, 1).expand_as(other.weight).clone() / 72
    return other


@pytest.mark.parametrize("case", pairs())
def test_two_artifacts_with_the_same_weights_leave_each_other_alone(case, results, tmp_path):
    first, second = pairs()[case]
    programs = exported(tmp_path / "first", *first), exported(tmp_path / "second", *second)
    assert not cache_changes(results, *programs)
    assert not weight_names(programs[0]) & weight_names(programs[1])


def weight_names(path):
    with open_program(path) as program:
        return {entry.key for entry in program.root.named_data}


def test_stock_programs_disturb_each_other_but_no_artifact(results, tmp_path):
    layer = nn.Linear(64, 64, bias=False).eval()
    stock = [stock_file(tmp_path / f"{gain}.pte", layer, ROWS, gain) for gain in (2, 4)]
    assert cache_changes(results, *stock)
    assert not cache_changes(results, stock[0], exported(tmp_path / "ours", layer, ROWS, "int8"))


def test_handoff_separates_the_programs_of_earlier_releases(tiny, results, tmp_path):
    """They have ExecuTorch's own names for their weights, as stock programs do."""
    layer, assets = nn.Linear(8, 8, bias=False).eval(), []
    for gain in (2, 4):
        earlier = with_manifest(tiny, tmp_path / f"artifact{gain}")
        program = stock_file(earlier / "model.pte", layer, (32, 8), gain)
        digest = sha256_of(program)
        earlier = with_manifest(earlier, tmp_path / f"earlier{gain}", sha256=digest)
        written = deploykit.handoff(earlier, tmp_path / "src", package=f"a.b{gain}")
        assets += [path for path in written.files if path.suffix == ".pte"]
        assert np.array_equal(results("off", program), results("off", assets[-1]))
    assert not cache_changes(results, *assets)


@pytest.mark.parametrize("case", ["scales", "dilation"])
def test_the_layers_of_one_program_leave_each_other_alone(case, results, tmp_path):
    linear, conv = nn.Linear(64, 64, bias=False), nn.Conv2d(8, 8, 3, padding=1)
    twice = doubled(linear)
    function, shape, precision = {
        "scales": (lambda x: (linear(x), twice(x)), ROWS, "int8-dynamic"),
        "dilation": (
            lambda x: (conv(x), F.conv2d(x, conv.weight, conv.bias, 1, 5, 5)),
            IMAGE,
            "int8",
        ),
    }[case]
    module = Function(function, linear, twice, conv)
    assert not cache_changes(results, exported(tmp_path, module, shape, precision))


METHODS = """
from deploykit import Method

class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(256, 256)

    def many(self, x):
        return self.layer(x)

    def one(self, x):
        return self.layer(x).relu()

def build():
    torch.manual_seed(0)
    return Shared().eval(), {"many": Method(torch.randn(8, 256)), "one": Method(torch.ones(1, 256))}
"""


def test_methods_still_share_their_weights_and_exports_repeat(results, tmp_path):
    model = write_model(tmp_path / "model.py", METHODS)
    options = deploykit.ExportOptions(precision="int8-dynamic", cache=False)
    first, second = (deploykit.export(model, tmp_path / name, options=options) for name in "ab")
    assert first.manifest.sha256 == second.manifest.sha256
    assert first.program.stat().st_size < 1.5 * 256 * 256
    assert len(weight_names(first.program)) == 3  # So the weight, scales and bias are packed once.
    assert not cache_changes(results, first.program, second.program)
