"""Traces a module and serializes it as a .ptl."""

import io
import warnings

import torch
from torch import nn
from torch.jit.mobile import _export_operator_list, _load_for_lite_interpreter

from deploykit.formats.program import Program
from deploykit.frontend.structure import Tensors
from deploykit.support.errors import SetupError
from deploykit.support.versions import RECOMMENDED


class _Contiguous(nn.Module):
    """Makes the outputs contiguous: QNNPACK returns channels-last, and apps read raw memory."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        return tuple(output.contiguous() for output in self.model(*inputs))


def require_torchscript() -> None:
    if not hasattr(torch.jit, "trace"):
        raise SetupError(
            f"QNNPACK's files are TorchScript, which torch {torch.__version__} cannot write.",
            "Leave --backend out, or export from a virtual environment with "
            f"torch=={RECOMMENDED['torch']}.",
        )


def lower(module: nn.Module, example: Tensors) -> Program:
    tensors = [*module.parameters(), *module.buffers()]
    before = [tensor.detach().clone() for tensor in tensors]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # All of this is deprecated.
        traced = torch.jit.trace(_Contiguous(module), example, check_trace=False)
        for tensor, value in zip(tensors, before, strict=True):  # Tracing has advanced the state.
            tensor.copy_(value)
        content = _without_sources(traced._save_to_buffer_for_lite_interpreter())
        operators = _export_operator_list(_load_for_lite_interpreter(io.BytesIO(content)))
    return Program(content, operators=tuple(sorted(operators)))


def _without_sources(content: bytes) -> bytes:
    """Leaves out the tracebacks of tracing, which hold this computer's paths and lines of code."""
    reader, cleaned = torch._C.PyTorchFileReader(io.BytesIO(content)), io.BytesIO()
    writer = torch._C.PyTorchFileWriter(cleaned)  # Unlike zipfile, it keeps the tensors aligned.
    for name in reader.get_all_records():
        if not name.endswith(".debug_pkl"):
            record = reader.get_record(name)
            writer.write_record(name, record, len(record))
    writer.write_end_of_file()
    return cleaned.getvalue()
