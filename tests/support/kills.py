"""Shows what `kill -9` would leave of a folder at each moment of a command."""

import builtins
import io
import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest


def contents(folder):
    """Each file's bytes, and None for each folder, by their relative paths."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


@contextmanager
def states_of(folder):
    """Collects the folder's contents after each file operation in it, while the block runs.

    A killed process cleans nothing up, so it leaves exactly one of these. A file that was just
    opened for writing is still empty.
    """
    states, lock, reading = [contents(folder)], threading.RLock(), []

    def watched(operation):
        def call(path, *arguments, **keywords):
            if not (isinstance(path, str | Path) and Path(path).is_relative_to(folder)):
                return operation(path, *arguments, **keywords)
            with lock:
                result = operation(path, *arguments, **keywords)
                if not reading:
                    reading.append(True)
                    if (state := contents(folder)) != states[-1]:
                        states.append(state)
                    reading.clear()
                return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        for module in (io, builtins):
            patch.setattr(module, "open", watched(module.open))
        yield states


def each_kill(folder, states):
    """Puts the folder into each of these states in turn."""
    for state in states:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for name, content in sorted(state.items()):
            (folder / name).mkdir() if content is None else (folder / name).write_bytes(content)
        yield state
