"""Quick runs on the host, and edited copies of them."""

import json
import shutil
from functools import cache

import deploykit
from deploykit.support.files import cache_dir
from tests.support.commands import invoke
from tests.support.models import ROOT

WHOLE_MODELS = ROOT / "tests" / "support" / "whole_models.py"
BRIEFLY = ("--threads", "1", "--rounds", "1", "--warmup", "0", "--iterations", "2", "--no-profile")


def bench(folder, *arguments, device="host"):
    """Later arguments override the brief settings."""
    where = ("--device", device) if device else ()
    return invoke("push-and-bench", *BRIEFLY, *where, *arguments, "-o", folder)


@cache
def whole_artifact(function, file=WHOLE_MODELS):
    """Tests share it, so they change only copies."""
    precision = {"language_model": "int4", "speech_model": "int8-dynamic"}.get(function)
    options = deploykit.ExportOptions(precision=precision)
    return deploykit.export(f"{file}:{function}", cache_dir() / "whole" / function, options=options)


def target_file(folder, name, text="", base="host"):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.toml").write_text(f'extends = "{base}"\n{text}')
    return folder / f"{name}.toml"


def edited(run, copy, **changes):
    """A copy of a run with these keys changed in every row."""
    shutil.copytree(run, copy)
    content = json.loads((copy / "results.json").read_text())
    content["results"] = [row | changes for row in content["results"]]
    (copy / "results.json").write_text(json.dumps(content))
    return copy


def renamed(artifact, copy, name):
    manifest = shutil.copytree(artifact, copy) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"name": name}))
    return copy


def noted(artifact, copy, *warnings, **verification):
    """A copy of an artifact whose manifest has these warnings, and these keys in `verification`."""
    manifest = shutil.copytree(artifact, copy) / "manifest.json"
    content = json.loads(manifest.read_text())
    content["verification"] |= verification
    manifest.write_text(json.dumps(content | {"warnings": warnings}))
    return copy


def as_release_0_2(run, copy, **changes):
    """A copy of a run as release 0.2 stored it, with these keys changed in every row."""
    content = json.loads((edited(run, copy, **changes) / "results.json").read_text())
    for row in content["results"]:
        row.pop("export", None)
    (copy / "results.json").write_text(json.dumps(content | {"format": 2}))
    return copy
