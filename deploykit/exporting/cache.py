"""Keeps exports by what went into them, so that an unchanged model is not exported again."""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import torch
from torch import Tensor

from deploykit.exporting.contents import dynamic_axes, probe_calls, sizes_of_sample
from deploykit.formats.artifact import Artifact, load_artifact
from deploykit.frontend.capture import Capture
from deploykit.graph.nodes import label
from deploykit.support.errors import BadInputError
from deploykit.support.files import cache_dir, combined_digest, folder_digest, locked
from deploykit.support.versions import require_versions
from deploykit.verification.data import Data
from deploykit.verification.recordings import Recordings

_MAX_BYTES = 4 << 30


def export_digest(captures: Mapping[str, Capture], data: Data, settings: object) -> str:
    """Covers what the model computes, not its files: a checkpoint or an import may have changed."""
    methods, package = data.methods, Path(__file__).parents[1]
    notes = [settings, data.provided, data.count, methods.name, methods.first.attribute_state]
    if isinstance(data, Recordings):
        notes += [[(call.method, call.token) for each in data.steering for call in each]]
        notes += [methods.whole.constants, methods.whole.avoid, sizes_of_sample(data)]
        notes += [(call, arrays.inputs) for call, arrays in probe_calls(data)]
    parts = {
        "settings": repr(notes),
        "methods": repr({name: _method_digest(each) for name, each in captures.items()}),
        "samples": tensor_digest(each for call in data.everything() for each in call),
        "deploykit": folder_digest(package, "*.py") + folder_digest(package, "*.json"),
        "libraries": repr(require_versions()),
    }
    return combined_digest(parts)


def _method_digest(captured: Capture) -> str:
    program, model = captured.program, captured.model
    graphs = [
        it.code for it in program.graph_module.modules() if isinstance(it, torch.fx.GraphModule)
    ]
    names = (
        dynamic_axes(captured),
        model.output_kinds,
        model.signature.names,
        model.output_names,
        list(map(label, program.graph.nodes)),
    )
    weights = (*program.state_dict.values(), *program.constants.values())
    return combined_digest(
        {
            "graph": repr((graphs, names, captured.shapes.at(0), captured.shapes.at(1))),
            "weights": tensor_digest(it for it in weights if isinstance(it, Tensor)),
            "example": tensor_digest(model.signature.example),
        }
    )


def cached_place(key: str) -> Path:
    return cache_dir() / "exports" / key


def exclusively(key: str) -> AbstractContextManager[None]:
    """Of two processes that want the same export, the second waits and then finds it."""
    return locked(cached_place(f".{key}.lock"), "another process's export of this model")


def find_cached(key: str) -> Artifact | None:
    try:
        artifact = load_artifact(cached_place(key))
        artifact.sample_inputs(), artifact.reference_outputs(), artifact.workload_arrays()
        artifact.recipe()
    except BadInputError:
        return None
    os.utime(artifact.folder)
    return artifact


def evict(spare: Collection[str]) -> None:
    """Drops the exports that were used longest ago."""
    with suppress(OSError):  # Another process may be doing the same.
        folders = sorted(
            (cache_dir() / "exports").glob("[!.]*"), key=lambda it: -it.stat().st_mtime
        )
        total = 0
        for folder in folders:
            total += sum(path.stat().st_size for path in folder.iterdir())
            if total > _MAX_BYTES and folder.name not in spare:
                shutil.rmtree(folder)
                cached_place(f".{folder.name}.lock").unlink(missing_ok=True)


def tensor_digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
