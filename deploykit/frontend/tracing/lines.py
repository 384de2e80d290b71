"""Makes each node's stack trace end in the user's own line."""

from contextlib import AbstractContextManager
from traceback import StackSummary
from unittest.mock import patch

from torch.fx.proxy import TracerBase

from deploykit.frontend.user_code import is_library_file, model_frames


def noting_helpers() -> AbstractContextManager[object]:
    """torch notes only the lines of functions called forward, and so none of the user's helpers."""
    stock = TracerBase._filter_traceback_frames

    def kept(tracer: TracerBase, frames: StackSummary) -> StackSummary:
        own = [it for it in model_frames(frames) if not is_library_file(it.filename)]
        return StackSummary.from_list([*stock(tracer, frames), *own[-1:]])

    return patch.object(TracerBase, "_filter_traceback_frames", kept)
