"""Writes sound: to a file, to bytes, or as a stream."""

import io
import wave
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni_core.api import Audio
from omni_core.media.samples import Samples

PCM_RATE = 24000
Format = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]

_USUAL_RATE = 48000
# No version tags or random serial numbers, so a seed gives the same bytes; and nothing held back.
_MUXING = {"fflags": "+bitexact", "flush_packets": "1"}


class _Kind(NamedTuple):
    media_type: str
    container: str
    codec: str
    bit_rate: int = 0
    """For each channel."""
    options: Mapping[str, str] = {}


FORMATS: Mapping[str, _Kind] = {
    "mp3": _Kind("audio/mpeg", "mp3", "libmp3lame", 64000),
    "opus": _Kind("audio/ogg", "ogg", "libopus", 48000, {"page_duration": "100000"}),
    "aac": _Kind("audio/aac", "adts", "aac", 64000),
    "flac": _Kind("audio/flac", "flac", "flac", 0, {"metadata_header_padding": "0"}),
    "wav": _Kind("audio/wav", "wav", "pcm_s16le"),
    "pcm": _Kind("audio/pcm", "s16le", "pcm_s16le"),
}


class Encoder:
    """Encodes sound piece by piece. What its methods return joins into one stream of no length.

    The first piece sets the rate and the channels, if the format allows them. Over two channels
    are mixed to one, and pcm is always 24 kHz mono.
    """

    def __init__(self, format: Format, file: io.BytesIO | None = None) -> None:
        """With `file`, it writes there instead, and goes back to state the length."""
        self._format, self._ready = format, bytearray()
        self._sink: Any = file or SimpleNamespace(write=self._ready.extend)
        self._stream: Any = None
        self._resampler: Any = None
        self._source_rate = self._written = 0

    def feed(self, audio: Audio) -> bytes:
        import soxr

        if self._stream is None:
            self._open(audio.sample_rate, len(audio.waveform))
        rate, channels = self._stream.rate, self._stream.channels
        if audio.sample_rate != self._source_rate:
            self._drain()
            self._source_rate = audio.sample_rate
            if audio.sample_rate != rate:
                self._resampler = soxr.ResampleStream(audio.sample_rate, rate, channels)
        sound = np.nan_to_num(audio.waveform).clip(-1, 1)
        if len(sound) != channels:
            sound = sound.mean(axis=0, keepdims=True).repeat(channels, axis=0)
        samples = np.ascontiguousarray(sound.T, np.float32)
        self._write(self._resampler.resample_chunk(samples) if self._resampler else samples)
        return self._take()

    def finish(self) -> bytes:
        if self._stream is None:
            self._open(PCM_RATE, 1)
        self._drain()
        if not self._written and self._format not in ("wav", "pcm"):  # No player opens those empty.
            self._write(np.zeros((self._stream.rate // 10, self._stream.channels), np.float32))
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._take()

    def _open(self, rate: int, channels: int) -> None:
        import av

        kind = FORMATS[self._format]
        if self._format == "pcm":
            rate, channels = PCM_RATE, 1
        elif rate not in (av.Codec(kind.codec, "w").audio_rates or [rate]):
            rate = _USUAL_RATE
        options = {**_MUXING, **kind.options}
        self._container = av.open(self._sink, "w", kind.container, container_options=options)
        layout = "stereo" if channels == 2 else "mono"
        self._stream = self._container.add_stream(kind.codec, rate, layout=layout)
        self._stream.bit_rate = kind.bit_rate * self._stream.channels
        self._container.start_encoding()

    def _drain(self) -> None:
        if self._resampler:
            nothing = np.zeros((0, self._stream.channels), np.float32)
            self._write(self._resampler.resample_chunk(nothing, last=True))
        self._resampler = None

    def _write(self, samples: Samples) -> None:
        """Encodes [samples, channels] a second at a time, since a frame holds up other threads."""
        import av

        stream = self._stream
        for start in range(0, len(samples), stream.rate):
            packed = _to_16_bits(samples[start : start + stream.rate]).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(packed, "s16", stream.layout.name)
            frame.sample_rate, frame.pts = stream.rate, self._written + start
            self._container.mux(stream.encode(frame))
        self._written += len(samples)

    def _take(self) -> bytes:
        data = bytes(self._ready)
        self._ready.clear()
        return data


def encode_audio(audio: Audio, format: Format) -> bytes:
    """A whole file's bytes, which state its length if the format can."""
    encoder = Encoder(format, file := io.BytesIO())
    encoder.feed(audio)
    encoder.finish()
    return file.getvalue()


def write_audio(audio: Audio, path: Path) -> None:
    """A 16-bit WAV file, at the sound's own rate and with all of its channels."""
    # Above two channels or 48 kHz, FFmpeg writes a header that Python 3.11's `wave` cannot read.
    with path.open("wb") as file, wave.open(file, "wb") as writer:
        writer.setnchannels(len(audio.waveform))
        writer.setsampwidth(2)
        writer.setframerate(audio.sample_rate)
        writer.writeframes(_to_16_bits(audio.waveform.T).tobytes())


def _to_16_bits(samples: Samples) -> NDArray[np.int16]:
    return np.asarray((samples.clip(-1, 1) * 32767).round(), np.int16)
