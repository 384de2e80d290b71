"""Reads a .ptl file without torch. The format declares its operators, but no inputs or outputs."""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from deploykit.backends.xnnpack.reading.flatbuffer import Table
from deploykit.formats.program import Method
from deploykit.support.errors import BadInputError, summarize

_REMEDY = "Save it with _save_for_lite_interpreter(), or pass the model file itself."
Operators = Iterator[tuple[str, str]]  # Each is a name and an overload.
# These are the slots and types of fields in PyTorch's mobile_bytecode.fbs, and a function's tag.
_TABLES = {
    "Module": {"ivalues": (4, "[IValue]")},
    "IValue": {"tag": (0, "ubyte"), "function": (1, "Function")},
    "Function": {"operators": (2, "[Operator]")},
    "Operator": {"name": (0, "string"), "overload": (1, "string")},
}
_FUNCTION_TAG = 16


def read_method(path: Path, name: str = "forward") -> Method:
    """The operators are those of all methods, since the interpreter needs them all to load."""
    try:
        with path.open("rb") as file:
            is_flatbuffer = file.read(8)[4:] == b"PTMF"
            found = set(_in_flatbuffer(path.read_bytes()) if is_flatbuffer else _in_zip(file, path))
    except BadInputError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly any exception.
        message = f"{path} cannot be read as a .ptl: {summarize(error)}."
        raise BadInputError(message, _REMEDY) from error
    return Method(operators=tuple(sorted(".".join(filter(None, parts)) for parts in found)))


class _Ignored:
    """Stands for every class and function that a pickle names, so that none of them runs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Ignored

    def persistent_load(self, _: object) -> None:
        return None


def _in_zip(file: IO[bytes], path: Path) -> Operators:
    archive = zipfile.ZipFile(file)
    member = next((name for name in archive.namelist() if name.endswith("/bytecode.pkl")), None)
    if member is None:
        raise BadInputError(f"{path} has no bytecode for the lite interpreter.", _REMEDY)
    entries: tuple[Any, ...] = _PlainUnpickler(archive.open(member)).load()
    for function in entries:
        if isinstance(function, tuple):  # The first entry is the version.
            yield from (operator[:2] for operator in dict(function[1])["operators"])


def _in_flatbuffer(data: bytes) -> Operators:
    for value in Table(data, 0, "Module", {"tables": _TABLES, "enums": {}}).ivalues:
        if value.tag == _FUNCTION_TAG and value.has("function"):
            yield from ((it.name, it.overload) for it in value.function.operators)
