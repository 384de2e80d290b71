"""Stops a source of samples that does not end."""

import operator
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
from torch import Tensor

from deploykit.frontend.structure import leaves
from deploykit.support.errors import BadInputError

# Calibration needs a few hundred samples. These limits leave room for many more, and a source that
# never ends reaches one of them soon, whether its samples are small, large or slow to make.
_MOST_SAMPLES, _MOST_GB, _MOST_SECONDS = 100_000, 4, 60

Item = TypeVar("Item")


def limited(samples: Iterable[Item], source: str) -> Iterator[Item]:
    """Refuses a source that goes past a limit, since its beginning may be unlike the rest.

    Samples that are in memory have no limit. A source with a length, such as a DataLoader, may
    take any time for that many. The time before the first sample is not counted.
    """
    if isinstance(samples, list | tuple | Tensor | np.ndarray):
        yield from samples
        return
    promised, size, start = operator.length_hint(samples), 0, None
    for count, sample in enumerate(samples, start=1):
        start = time.monotonic() if start is None else start
        size += _size_bytes(sample)
        if max(count, promised) > _MOST_SAMPLES:
            raise _too_long(source, f"{_MOST_SAMPLES:,} samples")
        if size > _MOST_GB << 30:
            raise _too_long(source, f"{_MOST_GB} GB of samples")
        if count > promised and time.monotonic() - start > _MOST_SECONDS:
            raise _too_long(source, f"{_MOST_SECONDS} seconds")
        yield sample


def _size_bytes(sample: object) -> int:
    return sum(
        len(leaf) if isinstance(leaf, str | bytes) else getattr(leaf, "nbytes", 8)
        for _, leaf in leaves(sample)
    )


def _too_long(source: str, limit: str) -> BadInputError:
    return BadInputError(
        f"{source} does not end within the limit of {limit}.",
        "Make it end after a few hundred samples, taken from all over your data. "
        "If calibration() needs more than the limit, have it return a list.",
    )
