"""Reads flatbuffers by field name, by default those in a .pte.

`make schema` derives schema.json from the .fbs files that ExecuTorch ships. It is committed because
a host that only measures has no ExecuTorch installed.
"""

import json
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SCHEMA_FILE = Path(__file__).with_name("schema.json")
_SCHEMA = json.loads(SCHEMA_FILE.read_text())
OPTIMIZED_OPS, PORTABLE_OPS = (set(_SCHEMA["kernels"][kind]) for kind in ("optimized", "portable"))
_SCALARS = {
    "byte": "<b", "ubyte": "<B", "short": "<h", "ushort": "<H", "int": "<i",
    "uint": "<I", "long": "<q", "uint64": "<Q",
}  # fmt: skip


class Table:
    """A field is an attribute: a number, a text, an enum's name, a table or a list of those."""

    def __init__(
        self, data: bytes | mmap.mmap, reference: int, kind: str, schema: Any = _SCHEMA
    ) -> None:
        self._data, self._schema, self._fields = data, schema, schema["tables"][kind]
        self._start = reference + self._number("uint", reference)

    def __getattr__(self, field: str) -> Any:
        kind = self._fields[field][1]
        if kind == "union":
            member = getattr(self, f"{field}_type")
            kind = self._schema["aliases"].get(member, member)
            if kind not in self._schema["tables"]:
                return None  # The schema leaves out the tables that nothing reads.
        return self._value(kind, self._position(field))

    def __iter__(self) -> Iterator[str]:
        """Yields the names of the fields."""
        yield from self._fields

    def has(self, field: str) -> bool:
        return self._position(field) is not None

    def start_of(self, field: str) -> int:
        """Where in the file the content of a text or of a list of bytes begins."""
        if (position := self._position(field)) is None:
            raise LookupError(field)
        return position + self._number("uint", position) + 4

    def bytes_of(self, field: str) -> bytes:
        """The content of a list of bytes."""
        if self._position(field) is None:
            return b""
        start = self.start_of(field)
        return self._data[start : start + self._number("uint", start - 4)]

    def _position(self, field: str) -> int | None:
        slot = self._fields[field][0]
        vtable = self._start - self._number("int", self._start)
        offsets = struct.unpack_from(f"<{self._number('ushort', vtable) // 2}H", self._data, vtable)
        # The first two entries are the sizes of the vtable and of the table.
        offset = offsets[slot + 2] if slot + 2 < len(offsets) else 0
        return self._start + offset if offset else None

    def _value(self, kind: str, position: int | None) -> Any:
        if enum := self._schema["enums"].get(kind):
            number = self._value(enum["type"], position)
            return enum["names"].get(str(number), f"{kind} {number}")
        if kind in _SCALARS:
            return 0 if position is None else self._number(kind, position)
        if position is None:
            return ""  # An absent text or list is empty.
        if kind in self._schema["tables"]:
            return Table(self._data, position, kind, self._schema)
        start = position + self._number("uint", position) + 4
        length = self._number("uint", start - 4)
        if kind == "string":
            return self._data[start : start + length].decode()
        step = 8 if kind == "[long]" else 4
        return [self._value(kind[1:-1], start + step * index) for index in range(length)]

    def _number(self, kind: str, position: int) -> int:
        return int(struct.unpack_from(_SCALARS[kind], self._data, position)[0])
