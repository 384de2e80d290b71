"""Export steers around a fault of the backend, and around nothing else."""

import pytest
import torch
from torch import nn

import deploykit
from deploykit.backends.runtime import HostRuntime
from deploykit.backends.xnnpack import implementation
from deploykit.backends.xnnpack.lowering import partitioner
from deploykit.backends.xnnpack.planning import space
from tests.support.commands import assert_exits, invoke
from tests.support.models import export_module, write_model

LINEAR = """
def build():
    return nn.Linear(48, 40).eval(), torch.randn(16, 48)

def calibration():
    return torch.randn(8, 16, 48)
"""


@pytest.mark.parametrize(
    ("owner", "name", "flags"),
    [
        (space, "limit_table_fusion", ()),
        (space, "legalize", ()),
        (partitioner, "stages_of", ()),  # ExecuTorch calls the code that uses this.
        ("deploykit.backends.xnnpack.stock", "program_of", ("--with-stock",)),
        ("deploykit.frontend.capture", "_with_plain_targets", ()),
    ],
)
def test_a_bug_of_ours_is_reported_as_one(owner, name, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(f"{getattr(owner, '__name__', owner)}.{name}", None)
    model = write_model(tmp_path / "model.py", LINEAR)
    command = ("push-and-bench", "--device", "host") if flags else ("export",)
    result = invoke(
        *command, model, *flags, "--precision", "int8", "--no-cache", "-o", tmp_path / "out"
    )
    assert_exits(result, 3, "report the traceback as a bug")


@pytest.mark.falls_back
def test_a_fault_of_the_backend_gets_a_plainer_plan(tmp_path, monkeypatch):
    seen, plan_space = [], implementation.Xnnpack.plan_space
    lower = implementation.lower_methods

    def noting(self, graph, formats, judge, rules):
        seen.append(formats.formats)
        return plan_space(self, graph, formats, judge, rules)

    def fails_at_first(methods, *rest, **keywords):
        wrong = {"forward": (methods["forward"][0], (torch.randn(3),), None)}
        return lower(methods if len(seen) > 1 else wrong, *rest, **keywords)

    monkeypatch.setattr(implementation.Xnnpack, "plan_space", noting)
    monkeypatch.setattr(implementation, "lower_methods", fails_at_first)
    (tmp_path / "recipe.json").write_text('{"avoid": ["int8"]}')
    layer, example = nn.Linear(64, 64), (torch.randn(64, 64),)
    manifest = export_module(layer, example, tmp_path / "out", recipe=tmp_path).manifest
    assert seen == [{"fp32", "fp16", "int8-dynamic", "int4"}, {"fp32"}]
    assert "because otherwise it cannot be quantized and lowered" in manifest.warnings[0]


def test_a_runtime_that_is_killed_is_no_fault_of_the_program(artifact):
    with HostRuntime(artifact.backend) as runtime:
        runtime._child.kill()
        with pytest.raises(deploykit.SetupError, match="out of memory"):
            runtime.load(artifact.program)
