"""The kernels that the installed ExecuTorch has for ops outside the delegate."""

import mmap
import re
from functools import cache
from importlib import metadata
from pathlib import Path

import yaml

from deploykit.backends.xnnpack.reading.flatbuffer import OPTIMIZED_OPS


def _installed(path: str) -> Path:
    return Path(str(metadata.distribution("executorch").locate_file(f"executorch/{path}")))


@cache
def portable_ops() -> set[str]:
    entries = yaml.safe_load(_installed("kernels/portable/functions.yaml").read_text())
    names = (re.split(r"[.(]", entry.get("op") or entry["func"])[0] for entry in entries)
    listed = {name if "::" in name else f"aten::{name}" for name in names}
    return listed | {"aten::_local_scalar_dense"}  # That one is built into the runtime.


@cache
def optimized_ops() -> set[str]:
    """The wheel ships no list of these, but their functions are all called opt_NAME_out."""
    names: set[str] = set()
    for library in _installed("lib").glob("*kernels_optimized*"):
        with (
            library.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            found = re.findall(rb"opt_([a-z0-9_]+?)(?:_scalar|_tensor|_dim)?_out", data)
        names |= {name.decode() for name in found}
    return names or OPTIMIZED_OPS  # Before 1.5, the wheel has no such library.
