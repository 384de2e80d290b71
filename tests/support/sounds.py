"""Writes recordings in the formats of phones."""

import av
import numpy as np

# By suffix. The others get their container's usual codec.
_CODECS = {".ogg": "libopus", ".opus": "libopus", ".3gp": "aac", ".caf": "alac"}


def write_sound(path, channels, rate):
    """`channels` has a row for each of one or two channels."""
    layout = ("mono", "stereo")[len(channels) - 1]
    frame = av.AudioFrame.from_ndarray(np.array(channels, "float32"), "fltp", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(str(path), "w") as container:
        codec = _CODECS.get(path.suffix, container.default_audio_codec)
        stream = container.add_stream(codec, rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
