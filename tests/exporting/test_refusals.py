"""A refusal names every obstacle at once, each with its line and its own remedy."""

import inspect
import random

import numpy as np
import pytest
import torch

import deploykit
from deploykit import BadInputError, VerificationError
from deploykit.exporting.pipeline import Pipeline
from tests.support.commands import assert_exits, invoke
from tests.support.models import Function, export_module, write_model

EXAMPLE = (torch.randn(4, 4),)
LOUD = """
class Net(nn.Module):
    def forward(self, wave):
        {}
        return wave.tanh()

def build():
    return Net().eval(), torch.randn(1, 16)
"""


def refusal(forward, folder, kind=VerificationError, **options):
    with pytest.raises(kind) as raised:
        export_module(Function(forward), EXAMPLE, folder, precision="fp32", **options)
    return str(raised.value)


def assert_names(said, function, causes):
    """`causes` has, for a piece of the function's source, what must be said of its line."""
    source, first = inspect.getsourcelines(function)
    for piece, cause in causes.items():
        line = first + next(at for at, text in enumerate(source) if piece in text)
        assert f"{cause} at {__file__}:{line}" in said


def test_all_obstacles_are_named_before_any_search(tmp_path, monkeypatch):
    def forward(x):
        y = torch.linalg.inv(x)
        y = y + torch.lgamma(x.abs())
        y = y + torch.randn(4)
        y = y * random.random()
        return y + x.to(torch.float8_e4m3fn).float()

    monkeypatch.delattr(Pipeline, "_searched")
    said = refusal(forward, tmp_path)
    causes = {
        "inv": "no kernel for linalg_inv",
        "lgamma": "no kernel for lgamma",
        "randn": "draws random numbers with randn",
        "random.": "from Python or NumPy",
        "float8": "a conversion on float8_e4m3fn",
    }
    assert_names(said, forward, causes)
    assert len(said.splitlines()) == 1 + 2 * len(causes)


def test_branches_are_named_together_with_what_lies_behind_them(tmp_path):
    def forward(x):
        if x.sum() > 0:
            x = x * 2
        for _ in range(int(x.abs().max())):
            x = x + 1
        return torch.linalg.inv(x)

    causes = {"if": "on a tensor's value", "for _": "a Python number", "inv": "linalg_inv"}
    assert_names(refusal(forward, tmp_path, BadInputError), forward, causes)


def test_a_size_without_bounds_is_named_and_exports_with_them(tmp_path):
    def forward(x, bounded=False):
        count = (x[0] > -9).sum().item()
        if bounded:
            torch._check(count >= 1)
            torch._check(count <= 4)
        return torch.arange(count).float().tanh()

    assert_names(refusal(forward, tmp_path), forward, {"item": "is read from a tensor"})
    export_module(Function(lambda x: forward(x, True)), EXAMPLE, tmp_path, precision="fp32")


def test_noise_under_the_floor_is_no_obstacle(tmp_path):
    model = Function(lambda x: x + 1e-5 * torch.randn(4))
    artifact = export_module(model, EXAMPLE, tmp_path, precision="fp32")
    assert artifact.manifest.verification.sqnr_db > 80


def test_a_trace_that_differs_from_the_model_is_not_blamed_on_randomness(tmp_path):
    said = refusal(lambda x: -x if torch.compiler.is_exporting() else x.tanh(), tmp_path)
    assert "traced graph already differs" in said
    assert "random" not in said


def test_a_failure_inside_a_library_names_both_lines(tmp_path):
    def forward(x):
        return torch.tensor(np.cov(x))

    said = refusal(forward, tmp_path, BadInputError)
    assert_names(said, forward, {"cov": "to NumPy"})
    assert "(in numpy/lib/" in said


@pytest.mark.parametrize("command", ["export", "check"])
def test_a_branch_is_refused_briefly_and_its_graph_needs_verbose(command, tmp_path, capfd):
    model = write_model(
        tmp_path / "loud.py", LOUD.format("wave = wave / 2 if wave.max().item() > 1 else wave")
    )
    arguments = (command, model, *(("-o", tmp_path / "out") if command == "export" else ()))
    result = invoke(*arguments)
    assert_exits(result, 2, "loud.py:7", "torch.where")
    assert len((result.output + "".join(capfd.readouterr())).splitlines()) < 8
    assert "torch.ops.aten.max" in invoke(*arguments, "--verbose").output


def test_check_names_the_line_of_what_the_stock_flow_cannot_lower(tmp_path):
    loop = (
        "torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * 2), (wave.argmax(), wave))"
    )
    with pytest.raises(BadInputError, match=r"while_loop at .*loop.py:7"):
        deploykit.check(write_model(tmp_path / "loop.py", LOUD.format(f"_, wave = {loop}")))


def test_the_remedy_for_a_branch_works(tmp_path):
    text = LOUD.format("wave = torch.where(wave.max() > 1, wave / 2, wave)")
    artifact = deploykit.export(write_model(tmp_path / "loud.py", text), tmp_path / "out")
    assert artifact.manifest.verification.sqnr_db > 25
