"""A session's sound formats: 16-bit PCM at 24 kHz, and G.711's two at 8 kHz. All are mono."""

from dataclasses import dataclass

import numpy as np
import soxr

from omni_core.api import Audio
from omni_core.media.audio import Samples

_FULL_SCALE = 32768


@dataclass(frozen=True, eq=False)
class Format:
    rate: int
    width: int
    """Bytes in a sample."""
    levels: Samples | None = None
    """What each byte of G.711 stands for."""

    @property
    def bytes_per_ms(self) -> int:
        return self.rate * self.width // 1000

    def decode(self, data: bytes | bytearray) -> Samples:
        if self.levels is None:
            return np.frombuffer(data, "<i2").astype(np.float32) / np.float32(_FULL_SCALE)
        return self.levels[np.frombuffer(data, np.uint8)]

    def audio(self, data: bytes | bytearray) -> Audio:
        return Audio(sample=0, waveform=self.decode(data)[None], sample_rate=self.rate)

    def encode(self, samples: Samples) -> bytes:
        if self.levels is None:
            scaled = np.rint(samples * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1)
            return bytes(scaled.astype("<i2").tobytes())
        codes = self.levels.argsort().astype(np.uint8)
        rising = self.levels[codes]
        return codes[np.searchsorted((rising[1:] + rising[:-1]) / 2, samples)].tobytes()


def _g711(is_mu: bool) -> Format:
    code = np.arange(256) ^ (0xFF if is_mu else 0xD5)
    shift, step = code >> 4 & 7, (code & 15) * 8
    if is_mu:
        size = (step + 132 << shift) - 132
    else:
        size = np.where(shift, step + 132 << shift, 2 * step + 8)
    return Format(8000, 1, (np.where(code & 128, -size, size) / _FULL_SCALE).astype(np.float32))


FORMATS = {"audio/pcm": Format(24000, 2), "audio/pcmu": _g711(True), "audio/pcma": _g711(False)}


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
