"""Tells a fault of ExecuTorch or torch, which export can steer around, from a bug of our own."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from deploykit.support.errors import DeploykitError, summarize

_BACKEND_PACKAGES = ("executorch", "torch", "torchao")


class BackendFaultError(Exception):
    """The backend cannot quantize, lower or run a graph. Only this makes export fall back."""


@contextmanager
def backend_faults() -> Iterator[None]:
    """Goes around a call into the backend's libraries, and gives their errors a type."""
    try:
        yield
    except (DeploykitError, BackendFaultError, MemoryError, OSError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # ExecuTorch wraps the error of a pass in one of its own.
            cause = cause.__cause__
        if _is_ours(cause) or isinstance(cause, MemoryError | OSError):
            raise
        raise BackendFaultError(
            f"it cannot be quantized and lowered ({summarize(cause)})"
        ) from error


def _is_ours(error: BaseException) -> bool:
    """The libraries call our passes and our partitioner, so the innermost caller decides."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    packages = [name.partition(".")[0] for name in modules]
    known = [name for name in packages if name in ("deploykit", *_BACKEND_PACKAGES)]
    return known[-1:] == ["deploykit"]
