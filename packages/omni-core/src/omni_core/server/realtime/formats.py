"""A session's sound formats: 16-bit PCM at 24 kHz, and G.711's two at 8 kHz. All are mono."""

from dataclasses import dataclass

import numpy as np
import soxr

from omni_core.api import Audio
from omni_core.media import g711
from omni_core.media.samples import Samples

_FULL_SCALE = 32768


@dataclass(frozen=True, eq=False)
class Format:
    rate: int
    width: int
    """Bytes in a sample."""
    law: g711.Law | None = None

    @property
    def bytes_per_ms(self) -> int:
        return self.rate * self.width // 1000

    def decode(self, data: bytes | bytearray) -> Samples:
        values = g711.decode_g711(bytes(data), self.law) if self.law else np.frombuffer(data, "<i2")
        return values.astype(np.float32) / np.float32(_FULL_SCALE)

    def audio(self, data: bytes | bytearray) -> Audio:
        return Audio(sample=0, waveform=self.decode(data)[None], sample_rate=self.rate)

    def encode(self, samples: Samples) -> bytes:
        values = np.rint(samples * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype("<i2")
        return g711.encode_g711(values, self.law) if self.law else bytes(values.tobytes())


FORMATS = {
    "audio/pcm": Format(24000, 2),
    "audio/pcmu": Format(g711.RATE, 1, "pcm_mulaw"),
    "audio/pcma": Format(g711.RATE, 1, "pcm_alaw"),
}


class Encoder:
    """Turns a stage's pieces of sound into one stream."""

    def __init__(self, form: Format) -> None:
        self._format, self._rate = form, form.rate
        self._resampler: soxr.ResampleStream | None = None

    def feed(self, audio: Audio) -> bytes:
        before = b""
        if audio.sample_rate != self._rate:
            before, self._rate = self.finish(), audio.sample_rate
            self._resampler = soxr.ResampleStream(self._rate, self._format.rate, 1)
        samples = np.nan_to_num(audio.waveform.mean(axis=0, dtype=np.float32))
        if self._resampler:
            samples = self._resampler.resample_chunk(samples)
        return before + self._format.encode(samples)

    def finish(self) -> bytes:
        if not self._resampler:
            return b""
        return self._format.encode(self._resampler.resample_chunk(np.zeros(0, "f"), last=True))
