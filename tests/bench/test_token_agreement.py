"""How often a device chooses the eager model's token, for a program that often does not."""

import re

import pytest
import torch

import deploykit
from tests.support.commands import assert_exits, invoke
from tests.support.runs import as_release_0_2, bench
from tests.support.whole_models import random_lm, tokenizer

STEPS, PROMPT = 30, "abcdefgh"


def build():
    return deploykit.causal_lm(
        random_lm(), tokenizer(), context=48, prefill=8, prompt=PROMPT, new_tokens=STEPS
    )


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A run, and the agreement as transformers' own forward pass gives it."""
    folder = tmp_path_factory.mktemp("tokens")
    options = deploykit.ExportOptions(precision="int4")
    artifact = deploykit.export(__file__, folder / "lm", options=options)
    assert_exits(bench(folder / "run", artifact.folder), 0)
    own = [call.token_id for call in artifact.manifest.workload.calls if call.token]
    with torch.no_grad():
        logits = random_lm()(torch.tensor([tokenizer()(PROMPT).input_ids + own[:-1]])).logits
    agreeing = int((logits[0, -STEPS:].argmax(1) == torch.tensor(own)).sum())
    assert 0 < agreeing < STEPS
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
