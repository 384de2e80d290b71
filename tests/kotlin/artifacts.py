"""Edited copies of artifacts, and a class of an earlier release."""

import json
import shutil
from pathlib import Path

from deploykit.support.generated import write_generated


def with_manifest(artifact, copy, verification=(), **changes):
    """A copy whose manifest has these values."""
    path = shutil.copytree(artifact, copy) / "manifest.json"
    content = json.loads(path.read_text()) | changes
    content["verification"] |= dict(verification)
    path.write_text(json.dumps(content))
    return copy


def tuned(artifact, copy, threads):
    """A copy with the recipe that `tune` writes when this thread count measured best."""
    shutil.copytree(artifact, copy)
    (copy / "recipe.json").write_text(json.dumps({"threads": threads}))
    return copy


def earlier_class(folder):
    """Writes a class for one thread as release 0.2 did, and returns its path."""
    name = "main/java/com/earlier/Earlier.kt"
    content = (Path(__file__).with_name("release_0_2") / "Earlier.kt").read_bytes()
    write_generated(folder, "com.earlier.Earlier", {name: content})
    return folder / name
