"""Exports the models of tests/user_models, and runs them as an app later would."""

import runpy
import tempfile
from functools import cache
from pathlib import Path

import torch

import deploykit
from deploykit.formats.config.source import ModelSource
from deploykit.frontend.loading import load_model
from deploykit.frontend.structure import tensor_leaves, with_tensors
from deploykit.support.accuracy import sqnr_db
from tests.support.models import ROOT

USER_MODELS = ROOT / "tests" / "user_models"
_FOLDER = tempfile.TemporaryDirectory()


@cache
def exported(name):
    """With the default options. Tests in one file share it."""
    return deploykit.export(USER_MODELS / f"{name}.py", Path(_FOLDER.name, name))


def unseen_calls(name):
    """Yields the eager result and the exported one for each call, in the model's own structure."""
    path = USER_MODELS / f"{name}.py"
    model, artifact = load_model(ModelSource.parse(path), {}), exported(name)
    eager = runpy.run_path(str(path))["build"]()[0]
    with deploykit.open_artifact(artifact) as run, torch.no_grad():
        for call in runpy.run_path(str(path))["unseen_inputs"]():
            expected = eager(**call) if isinstance(call, dict) else eager(*call)
            outputs = map(torch.from_numpy, run(*model.signature.flatten(call)))
            yield expected, with_tensors(expected, outputs)


def unseen_sqnr_db(name):
    """The worst SQNR of any output in any unseen call, or of any of PARTS over all of them."""
    calls = list(unseen_calls(name))
    pairs = [
        pair
        for call in calls
        for pair in zip(*(tensor_leaves(side).values() for side in call), strict=True)
    ]
    for part in runpy.run_path(str(USER_MODELS / f"{name}.py")).get("PARTS", {}).values():
        pairs.append([torch.cat([part(call[side]).flatten() for call in calls]) for side in (0, 1)])
    return min(sqnr_db(*(side.float().numpy() for side in pair)) for pair in pairs)
