"""Decodes a recording, in any format that FFmpeg knows, to a mono waveform."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import av
import numpy as np

from deploykit.support.tensors import Array


def sound_pieces(path: Path, rate: int, length: int) -> Iterator[Array]:
    """Yields `length` values at a time, and then the rest. A silent film gives nothing."""
    # FFmpeg gets the open file, as it would take a name with a colon for an address.
    with path.open("rb") as file, av.open(file, "r", metadata_errors="ignore") as container:
        if not container.streams.audio:
            return
        resampler = av.AudioResampler(format="fltp", rate=rate, frame_size=length)
        for frame in chain(container.decode(audio=0), [None]):
            # FFmpeg's own mix of two channels is 3 dB louder than their mean.
            for piece in resampler.resample(frame):
                yield piece.to_ndarray().mean(0, dtype=np.float32)
