"""Reads rows of .npy and .npz files on demand. NumPy maps only the first, and keeps its pages."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from deploykit.support.tensors import Array


class LazyArray:
    """Supports `shape`, and slices of the first axis."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape = shape
        self._file, self._dtype, self._start = file, dtype, file.tell()
        self.end = self._start + math.prod(shape) * dtype.itemsize

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        self._file.seek(self._start + start * row_bytes)
        data = self._file.read((stop - start) * row_bytes)
        return np.frombuffer(data, self._dtype).reshape(stop - start, *self.shape[1:])


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, LazyArray | Array]]:
    with ExitStack() as stack:
        if path.suffix.lower() == ".npy":
            # Calling numpy.save again on an open file adds a further array.
            file, size = stack.enter_context(path.open("rb")), path.stat().st_size
            arrays = [_open(file)]
            while (end := getattr(arrays[-1], "end", file.tell())) < size:
                file.seek(end)
                arrays.append(_open(file))
            yield {f"arr_{index}": array for index, array in enumerate(arrays)}
            return
        archive = stack.enter_context(zipfile.ZipFile(path))
        yield {
            name.removesuffix(".npy"): _open(stack.enter_context(archive.open(name)))
            for name in archive.namelist()
        }


def _open(file: IO[bytes]) -> LazyArray | Array:
    start = file.tell()
    if npy.read_magic(file) == (1, 0):
        shape, column_major, dtype = npy.read_array_header_1_0(file)
        if shape and not column_major and not dtype.hasobject:
            return LazyArray(file, shape, dtype)
    file.seek(start)
    return npy.read_array(file, allow_pickle=False)
