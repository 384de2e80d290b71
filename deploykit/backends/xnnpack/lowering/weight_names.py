"""Gives a program's weights names that no other program has.

An app has one XNNPACK weights cache, which knows packed weights only by their names. ExecuTorch
names a weight by its bytes, but packing also adds scales and depends on the layer. So a program
could get the weights that were packed for another.
"""

import hashlib
from collections.abc import Iterator

from deploykit.backends.xnnpack.program import OpenProgram, opened

_MARK = "dk"  # ExecuTorch's names are hexadecimal, so none of them begins like this.


def with_own_names(content: bytes) -> bytes:
    """Mixes the digest of the whole program into each name. Doing so again changes nothing."""
    names = dict(_names(opened(content)))
    if all(name.startswith(_MARK) for name in names.values()):
        return content
    salt, view = hashlib.sha256(content).digest(), memoryview(content)
    pieces, end = list[bytes | memoryview](), 0
    for start, name in sorted(names.items()):
        # A name of the same length leaves every offset in the file as it is.
        renamed = _MARK + hashlib.shake_256(salt + name.encode()).hexdigest(len(name))
        pieces += [view[end:start], renamed[: len(name)].encode()]
        end = start + len(name)
    return b"".join([*pieces, view[end:]])


def _names(program: OpenProgram) -> Iterator[tuple[int, str]]:
    """Yields each name with its position, in the table of weights and wherever it is used."""
    for entry in program.root.named_data:
        yield entry.start_of("key"), entry.key
    delegates = (each for plan in program.root.execution_plan for each in plan.delegates)
    for graph in filter(None, map(program.delegated_graph, delegates)):
        for constant in graph.constant_data:
            if constant.named_key:
                yield constant.start_of("named_key"), constant.named_key
