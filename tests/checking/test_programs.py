"""`check` and `push-and-bench` on a program that someone else exported."""

import json
import random
import re

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from torch import nn

import deploykit
from deploykit.bench.samples import read_samples
from tests.support.commands import assert_exits, invoke, spawn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv2d(16, 16, 7, padding=3, groups=16)
        self.small = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.norm, self.mix = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        return self.mix(self.norm(self.depthwise(self.small(x)).permute(0, 2, 3, 1))).cumsum(1)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    rows = ({0: torch.export.Dim("rows", max=9)},)
    methods = {
        "forward": torch.export.export(Block().eval(), (torch.randn(1, 16, 32, 32),)),
        "project": torch.export.export(nn.Linear(8, 4), (torch.randn(3, 8),), dynamic_shapes=rows),
    }
    edge = to_edge_transform_and_lower(
        methods, partitioner=[XnnpackPartitioner()], constant_methods={"max_rows": 9}
    )
    path = tmp_path_factory.mktemp("programs") / "theirs.pte"
    inline = ExecutorchBackendConfig(extract_delegate_segments=False)
    path.write_bytes(edge.to_executorch(inline).buffer)
    return path


def test_methods_kernels_and_slow_patterns_are_read_from_the_file(program):
    report = deploykit.check(program)
    methods = {method.name: method for method in report.methods}
    assert methods.keys() == {"forward", "project", "max_rows"}
    assert [str(spec) for spec in methods["project"].inputs] == ["float32[9, 8] at most"]
    assert [str(spec) for spec in methods["forward"].outputs] == ["float32[1, 32, 32, 16]"]
    assert (methods["forward"].partitions, report.partitions) == ({"XNNPACK": 2}, 3)
    outside = {kernel.kernel for kernel in report.kernels if not kernel.delegated}
    assert outside == {"optimized native_layer_norm", "portable cumsum"}
    convolutions = [kernel.kernel for kernel in report.kernels if kernel.op == "convolution"]
    assert convolutions == ["XNNPACK DWConv", "XNNPACK IGEMM"]
    worst = report.findings[0]
    assert (worst.code, worst.severity, worst.module) == (
        "DK101",
        "warning",
        "forward.0.convolution1",
    )
    assert {"DK103", "DK202", "DK204", "DK205"} <= {found.code for found in report.findings}


def test_the_command_needs_no_torch_and_filters_as_for_a_model(program):
    done = spawn("check", program, "--select", "DK1", python_flags=("-X", "importtime"))
    assert done.returncode == 1, done.stderr
    assert not set(re.findall(r"\| +(\w+)", done.stderr)) & {"torch", "executorch", "torchao"}
    for phrase in ("method project", "portable cumsum, 1 call(s)", "depthwise kernel 7x7"):
        assert phrase in done.stdout
    assert "DK205" not in done.stdout
    ignoring = invoke("check", program, "--ignore", "forward", "--format", "json")
    assert {found["module"] for found in json.loads(ignoring.stdout)["findings"]} == {""}
    assert_exits(invoke("check", program, "--select", "backward"), 2, "matches no module")
    assert_exits(invoke("check", program, "--select", "DK110"), 2, "Check the model file")


def test_a_program_without_partitions(tmp_path):
    traced = torch.export.export(
        nn.Conv2d(4, 4, 3).bfloat16(), (torch.ones(1, 4, 8, 8).bfloat16(),)
    )
    (tmp_path / "plain.pte").write_bytes(to_edge(traced).to_executorch().buffer)
    report = deploykit.check(tmp_path / "plain.pte")
    assert (report.partitions, report.methods[0].inputs[0].dtype) == (0, "bfloat16")
    assert [(found.code, found.severity) for found in report.findings] == [
        ("DK202", "warning"),
        ("DK209", "note"),
    ]


def test_an_artifact_names_its_modules_and_is_judged_for_the_target(artifact):
    report = deploykit.check(artifact.folder, target="arm64-baseline")
    modules = {module for origin in artifact.manifest.origins for _, module in origin.ops}
    layers = [kernel for kernel in report.kernels if kernel.op == "convolution"]
    assert {layer.precision for layer in layers} == {"int8"}
    assert {layer.module for layer in layers} <= modules
    assert "DK207" in {found.code for found in report.findings}


def test_a_damaged_program_is_read_or_refused(program, tmp_path):
    content, path, refused = program.read_bytes(), tmp_path / "damaged.pte", 0
    chance = random.Random(0)
    for _ in range(150):
        damaged = bytearray(content)
        for _ in range(8):
            damaged[chance.randrange(len(content))] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            deploykit.check(path)
        except deploykit.BadInputError:
            refused += 1
    assert refused
    assert_exits(invoke("check", tmp_path / "absent.pte"), 2, "cannot be read")
    assert_exits(invoke("check", tmp_path / "other.ptl"), 2, "Check the model file")


def test_push_and_bench_gives_the_same_findings_beside_the_profile(program, tmp_path):
    quick = ("--device", "host", "--iterations", "3", "--rounds", "1", "-o", tmp_path / "run")
    assert_exits(invoke("push-and-bench", program, *quick), 0, "depthwise kernel 7x7")
    run = deploykit.load_run(tmp_path / "run")
    samples = read_samples(run, run.rows[0])
    checked = deploykit.check(program, target="host", method="forward").findings
    assert [(found.code, found.module) for found in samples.findings] == [
        (found.code, found.module) for found in checked
    ]
    slow = [entry for entry in samples.profile if "DK101" in entry.codes]
    assert [(entry.module, entry.calls) for entry in slow] == [("forward.0.convolution1", 1)]
