"""Converts a session's mono audio formats: 16-bit PCM at 24 kHz, and G.711's two at 8 kHz."""

from dataclasses import dataclass

import numpy as np
import soxr

from omni_core.api import Audio
from omni_core.media import g711
from omni_core.media.samples import Samples

_FULL_SCALE = 32768


@dataclass(frozen=True, eq=False)
class WireFormat:
    """A WireFormat is one way to send samples over a session's socket."""

    rate: int
    width: int
    """Bytes in a sample."""
    law: g711.Law | None = None

    @property
    def bytes_per_ms(self) -> int:
        """Returns the size of one millisecond of audio."""
        return self.rate * self.width // 1000

    def decode(self, data: bytes | bytearray) -> Samples:
        """Returns the samples in these bytes, from -1 to 1."""
        values = g711.decode_g711(bytes(data), self.law) if self.law else np.frombuffer(data, "<i2")
        return values.astype(np.float32) / np.float32(_FULL_SCALE)

    def audio(self, data: bytes | bytearray) -> Audio:
        """Returns these bytes as a chunk that a stage can read."""
        return Audio(sample=0, waveform=self.decode(data)[None], sample_rate=self.rate)

    def encode(self, samples: Samples) -> bytes:
        """Returns the bytes of these samples, clipped to full scale."""
        values = np.rint(samples * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype("<i2")
        return g711.encode_g711(values, self.law) if self.law else bytes(values.tobytes())


FORMATS = {
    "audio/pcm": WireFormat(24000, 2),
    "audio/pcmu": WireFormat(g711.RATE, 1, "pcm_mulaw"),
    "audio/pcma": WireFormat(g711.RATE, 1, "pcm_alaw"),
}


class WireEncoder:
    """A WireEncoder turns a stage's audio chunks into one stream in a session's format."""

    def __init__(self, wire_format: WireFormat) -> None:
        self._format = wire_format
        self._source_rate = wire_format.rate
        self._resampler: soxr.ResampleStream | None = None

    def feed(self, audio: Audio) -> bytes:
        """Mixes a chunk to mono, resamples it, and returns the bytes that are ready."""
        flushed = b""
        if audio.sample_rate != self._source_rate:
            flushed = self.finish()
            self._source_rate = audio.sample_rate
            self._resampler = soxr.ResampleStream(self._source_rate, self._format.rate, 1)
        samples = np.nan_to_num(audio.waveform.mean(axis=0, dtype=np.float32))
        if self._resampler:
            samples = self._resampler.resample_chunk(samples)
        return flushed + self._format.encode(samples)

    def finish(self) -> bytes:
        """Returns the last bytes, which the resampler was holding back."""
        if not self._resampler:
            return b""
        return self._format.encode(self._resampler.resample_chunk(np.zeros(0, "f"), last=True))
