"""Reads what a .pte file declares. ExecuTorch's own reader would import torch."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deploykit.backends.xnnpack.reading.flatbuffer import Table
from deploykit.formats.program import Method
from deploykit.support.errors import BadInputError
from deploykit.support.tensors import TensorSpec

# Two headers lie outside the flatbuffers, so no schema describes them.
_PROGRAM_HEADER = struct.Struct("<4x4s2s14xQ")  # The identifier, "eh", and the first segment.
_DELEGATE_HEADER = struct.Struct("<4x4s2xI")  # "XH00", and the offset of the graph.
_DTYPES = {
    "BYTE": "uint8", "CHAR": "int8", "SHORT": "int16", "INT": "int32", "LONG": "int64",
    "HALF": "float16", "FLOAT": "float32", "DOUBLE": "float64", "BOOL": "bool",
}  # fmt: skip
_USUAL_XNN_TYPES = ("fp32", "fp16", "qint8", "qint32", "qcint8", "qcint32", "qdint8")
XNNPACK = "XnnpackBackend"
_REMEDY = "Pass a .pte that ExecuTorch wrote, an artifact folder or a model file."


@dataclass(frozen=True)
class OpenProgram:
    data: bytes | mmap.mmap
    root: Table
    segment_starts: list[int]

    def delegated_graph(self, delegate: Table) -> Table | None:
        """The XNNPACK graph of a partition, or None if the partition is for another delegate."""
        if delegate.id != XNNPACK:
            return None
        if delegate.processed.location == "SEGMENT":
            start = self.segment_starts[delegate.processed.index]
        else:
            start = self.root.backend_delegate_data[delegate.processed.index].start_of("data")
        magic, offset = _DELEGATE_HEADER.unpack_from(self.data, start)
        return Table(self.data, start + (offset if magic == b"XH00" else 0), "XNNGraph")


@contextmanager
def open_program(path: Path) -> Iterator[OpenProgram]:
    """Tables are read as they are used, so damage may show anywhere inside the block."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield opened(data)
    except OSError as error:
        raise BadInputError(f"{path} cannot be read: {error.strerror}.", _REMEDY) from error
    except (ValueError, LookupError, AttributeError, ArithmeticError, struct.error) as error:
        raise BadInputError(f"{path} is no ExecuTorch program, or is damaged.", _REMEDY) from error


def read_method(path: Path, name: str = "forward") -> Method:
    with open_program(path) as program:
        return _read_method(program, name, path)


def takes_and_returns_row_major(path: Path) -> bool:
    with open_program(path) as program:
        for plan in program.root.execution_plan:
            values = plan.values
            outer = (values[index] for index in (*plan.inputs, *plan.outputs))
            if not all(_is_row_major(value.val) for value in outer if value.val_type == "Tensor"):
                return False
    return True


def dtype_of(tensor: Table) -> str:
    return _DTYPES.get(tensor.scalar_type) or str(tensor.scalar_type).lower()


def spec_of(tensor: Table, name: str) -> TensorSpec:
    dynamic = tensor.shape_dynamism != "STATIC"
    return TensorSpec(name=name, dtype=dtype_of(tensor), shape=tuple(tensor.sizes), dynamic=dynamic)


def opened(data: bytes | mmap.mmap) -> OpenProgram:
    identifier, extended, base = _PROGRAM_HEADER.unpack_from(data)
    if identifier != b"ET12":
        raise ValueError("wrong file identifier")
    program = Table(data, 0, "Program")
    segments = [(base + segment.offset, segment.size) for segment in program.segments]
    if extended == b"eh" and any(size and start + size > len(data) for start, size in segments):
        raise ValueError("the file is cut short")
    return OpenProgram(data, program, [start for start, _ in segments])


def _read_method(program: OpenProgram, name: str, path: Path) -> Method:
    plans = {plan.name: plan for plan in program.root.execution_plan}
    if name not in plans:
        raise BadInputError(
            f"{path} has no method {name!r}.", f"Choose one with --method: {', '.join(plans)}."
        )
    plan = plans[name]
    if others := sorted({delegate.id for delegate in plan.delegates} - {XNNPACK}):
        raise BadInputError(
            f"{path} needs {', '.join(others)}, and the runner has only XNNPACK.",
            "Lower the model with XnnpackPartitioner, or pass the model file itself.",
        )
    values, graphs = plan.values, list(filter(None, map(program.delegated_graph, plan.delegates)))
    return Method(
        tuple(_specs([values[index] for index in plan.inputs], "input", path)),
        tuple(_specs([values[index] for index in plan.outputs], "output", path)),
        tuple(f"{op.name}.{op.overload}".rstrip(".") for op in plan.operators),
        len(graphs),
        tuple(sorted({node.xnode_union_type for graph in graphs for node in graph.xnodes})),
        tuple(sorted({*_features(plan), *_delegated_features(graphs)})),
        any(_is_state(value.val) for value in values if value.val_type == "Tensor"),
    )


def _is_state(tensor: Table) -> bool:
    """Only state has both an initial value and a place in the planned memory."""
    return bool(tensor.data_buffer_idx) and tensor.has("allocation_info")


def _is_row_major(tensor: Table) -> bool:
    order = tensor.bytes_of("dim_order")
    return order == bytes(sorted(order))


def _features(plan: Table) -> Iterator[str]:
    for tensor in (value.val for value in plan.values if value.val_type == "Tensor"):
        if tensor.scalar_type not in _DTYPES:
            yield f"{dtype_of(tensor)} tensors"
        if not _is_row_major(tensor):
            yield "channels-last tensors"
    kinds = {step.instr_args_type for chain in plan.chains for step in chain.instructions}
    if kinds - {"KernelCall", "DelegateCall"}:
        yield "control flow"


def tensors_of(graph: Table) -> Iterator[Table]:
    """Yields the tensors of a partition, without their quantization."""
    for entry in graph.xvalues:
        quantized = entry.xvalue_union_type == "XNNQuantizedTensorValue"
        yield entry.xvalue_union.tensor_value if quantized else entry.xvalue_union


def _delegated_features(graphs: list[Table]) -> Iterator[str]:
    for tensor in (tensor for graph in graphs for tensor in tensors_of(graph)):
        if (name := tensor.datatype.removeprefix("xnn_datatype_")) not in _USUAL_XNN_TYPES:
            yield f"{name} tensors"


def _specs(values: list[Any], role: str, path: Path) -> Iterator[TensorSpec]:
    for index, tensor in enumerate(value.val for value in values if value.val_type == "Tensor"):
        if tensor.scalar_type not in _DTYPES:
            raise BadInputError(
                f"{role}{index} of {path} has a type that NumPy cannot hold, such as bfloat16.",
                "Export the model with float32 or float16 inputs and outputs.",
            )
        yield spec_of(tensor, f"{role}{index}")
