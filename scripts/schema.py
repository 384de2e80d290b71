"""Derives deploykit/backends/xnnpack/reading/schema.json from the installed ExecuTorch."""

import json
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from deploykit.backends.xnnpack.kernels.fallbacks import optimized_ops, portable_ops

SCHEMAS = (
    "schema/program.fbs",
    "schema/scalar_type.fbs",
    "backends/xnnpack/serialization/schema.fbs",
)
TABLES = (
    "Program", "DataSegment", "ExecutionPlan", "EValue", "Tensor", "Operator", "BackendDelegate",
    "BackendDelegateDataReference", "BackendDelegateInlineData", "Chain", "Instruction",
    "KernelCall", "DelegateCall", "TensorList", "XNNGraph", "XNode", "XValue", "XNNTensorValue",
    "XNNQuantizedTensorValue", "XNNFullyConnected", "XNNStaticTranspose", "XNNStaticConstantPad",
    "XNNStaticResizeBilinear2D", "XNNStaticReshape", "XNNStaticSlice", "XNNELU", "XNNLeakyReLU",
    "_XNNNode1x1", "_XNNNode2x1", "_XNNNodeConv", "_XNNPooling2D", "_XNNCat", "NamedData",
    "ConstantDataOffset", "OptionalTensorList", "Int", "IntList",
)  # fmt: skip
OUTPUT = Path(__file__).parents[1] / "deploykit/backends/xnnpack/reading/schema.json"


def derive() -> dict[str, Any]:
    """The slot and type of each field of TABLES, and the members of the enums that they use.

    It also lists the ops that ExecuTorch has kernels for.
    """
    package = metadata.distribution("executorch")
    text = "".join(Path(str(package.locate_file(f"executorch/{it}"))).read_text() for it in SCHEMAS)
    text = re.sub(r"//.*", "", text)
    declared = re.findall(r"(table|enum|union)\s+(\w+)\s*(?::\s*(\w+))?\s*\{([^}]*)\}", text)
    unions = {name for keyword, name, _, _ in declared if keyword == "union"}
    tables = {name: _fields(body, unions) for _, name, _, body in declared if name in TABLES}
    used = {kind for fields in tables.values() for _, kind in fields.values()}
    enums = {
        name: {"type": base or "ubyte", "names": _members(body, first=int(name in unions))}
        for keyword, name, base, body in declared
        if keyword != "table" and name in used
    }
    members = "".join(body for _, name, _, body in declared if name in unions & used)
    # A member of a union may have another name than its table.
    aliases = dict(re.findall(r"(\w+)\s*:\s*(\w+)", members))
    kernels = {"optimized": sorted(optimized_ops()), "portable": sorted(portable_ops())}
    return {"tables": tables, "enums": enums, "aliases": aliases, "kernels": kernels}


def _fields(body: str, unions: set[str]) -> dict[str, list[Any]]:
    """A union takes two slots: one says which member it holds, and the next points to it."""
    fields: dict[str, list[Any]] = {}
    for name, kind in re.findall(r"(\w+)\s*:\s*(\[?\w+\]?)[^;]*;", body):
        if kind in unions:
            fields[f"{name}_type"] = [len(fields), kind]
        fields[name] = [len(fields), "union" if kind in unions else kind]
    return fields


def _members(body: str, first: int) -> dict[str, str]:
    names, number = {}, first
    for name, given in re.findall(r"(\w+)(?:\s*:\s*\w+)?(?:\s*=\s*(\d+))?", body):
        number = int(given) if given else number
        names[str(number)] = name
        number += 1
    return names


if __name__ == "__main__":
    spread = json.dumps(derive(), indent=1)
    OUTPUT.write_text(re.sub(r'\[\s+(\d+),\s+("[^"]+")\s+\]', r"[\1, \2]", spread) + "\n")
