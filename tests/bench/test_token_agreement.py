"""How often a device chooses the eager model's token, for a program that often does not."""

import re

import pytest
import torch
from torch import nn

import deploykit
from tests.support.commands import assert_exits, invoke
from tests.support.runs import as_release_0_2, bench

STEPS = 30


class Guesser(nn.Module):
    """Its logits are large and nearly tied, so a good SQNR still leaves the largest in doubt."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(STEPS * 64, 64), nn.Linear(64, 64, bias=False)
        self.head.weight.data = torch.randn(1, 64) + 0.01 * torch.randn(64, 64)

    def guess(self, context):
        return self.head(self.embed(context).sum(1) + 1)


def build():
    return Guesser().eval(), {"guess": deploykit.Method(torch.tensor([[0, 1]]))}


def calibration():
    return range(2)  # Among more, some step's logits are near zero, and need the layer in fp32.


def drive(model, token):
    for step in range(STEPS):
        token = int(model.guess(torch.tensor([[token, 64 * step]])).argmax())
        yield token


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A run, and the number of the program's tokens that the eager model would choose too."""
    folder = tmp_path_factory.mktemp("tokens")
    options = deploykit.ExportOptions(precision="int8-dynamic", min_sqnr=5, check_slices=False)
    artifact = deploykit.export(__file__, folder / "guesser", target="host", options=options)
    assert_exits(bench(folder / "run", artifact.folder), 0)
    eager, calls = (
        Guesser(),
        zip(artifact.manifest.workload.calls, artifact.workload_arrays(), strict=True),
    )
    agreeing = sum(
        call.token_id == int(eager.guess(torch.tensor(arrays.inputs[0])).argmax())
        for call, arrays in calls
    )
    assert 0 < agreeing < STEPS - 3
    return folder / "run", agreeing


def said(run):
    return re.findall(r"eager model's token in (\d+) of (\d+)", invoke("report", run).output)


def stored_by_0_2(run, copy, as_recorded):
    """That release counted the steps in which the device chose the recorded token."""
    generation = deploykit.load_run(run).rows[0].generation.model_dump()
    generation["transcript"]["agreeing"] = as_recorded
    return as_release_0_2(run, copy, generation=generation)


def test_the_figure_is_the_true_one(measured):
    run, agreeing = measured
    assert said(run) == [(str(agreeing), str(STEPS))]


def test_the_figure_of_an_earlier_release_is_corrected(measured, tmp_path):
    run, agreeing = measured
    assert said(stored_by_0_2(run, tmp_path / "old", STEPS)) == [(str(agreeing), str(STEPS))]


@pytest.mark.parametrize("lacks", ["the device's choices", "workload.npz", "manifest.json"])
def test_the_figure_of_an_earlier_release_is_withheld_if_it_cannot_be(lacks, measured, tmp_path):
    is_file = "." in lacks
    old = stored_by_0_2(measured[0], tmp_path / "old", STEPS if is_file else STEPS - 1)
    for path in old.glob(f"artifacts/*/{lacks}"):
        path.unlink()
    assert said(old) == []
    assert "Measure it again" in deploykit.report(old, "markdown")
    assert deploykit.load_run(old).rows[0].generation.transcript.agreeing is None
