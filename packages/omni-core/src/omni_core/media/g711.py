"""Converts the telephone codecs, mu-law and A-law: one byte a sample, with no container."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

RATE = 8000
Law = Literal["pcm_mulaw", "pcm_alaw"]


def decode_g711(data: bytes, law: Law) -> NDArray[np.int16]:
    """Returns one 16-bit sample for each byte."""
    import av

    if not data:  # An empty packet would mean the end of the stream.
        return np.zeros(0, np.int16)
    decoder: Any = av.CodecContext.create(law, "r")
    decoder.sample_rate, decoder.layout = RATE, "mono"
    return np.concatenate([frame.to_ndarray()[0] for frame in decoder.decode(av.Packet(data))])


def encode_g711(samples: NDArray[np.int16], law: Law) -> bytes:
    """Returns one byte for each 16-bit sample."""
    import av

    if not len(samples):
        return b""
    encoder: Any = av.CodecContext.create(law, "w")
    encoder.sample_rate, encoder.layout, encoder.format = RATE, "mono", "s16"
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
    frame.sample_rate = RATE
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))
