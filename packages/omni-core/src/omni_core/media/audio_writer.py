"""Writes sound: to a file, to bytes, or as a stream."""

import io
import wave
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni_core.api import Audio
from omni_core.media.metadata import ProvenanceLevel, parameters_text, riff_comment
from omni_core.media.samples import Samples

PCM_RATE = 24000
AudioFileFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]

_FALLBACK_RATE = 48000
_COMPRESSED_FORMATS: Mapping[str, AudioFileFormat] = {
    ".mp3": "mp3",
    ".flac": "flac",
    ".opus": "opus",
    ".ogg": "opus",
}
_SECONDS_AT_A_TIME = 60
"""A file is encoded in pieces this long, so that hours of sound are never copied whole."""
# No version tags or random serial numbers, so a seed gives the same bytes; and nothing held back.
_MUXING = {"fflags": "+bitexact", "flush_packets": "1"}


class _Encoding(NamedTuple):
    media_type: str
    container: str
    codec: str
    bit_rate: int = 0
    """For each channel."""
    options: Mapping[str, str] = {}


FORMATS: Mapping[str, _Encoding] = {
    "mp3": _Encoding("audio/mpeg", "mp3", "libmp3lame", 64000),
    "opus": _Encoding("audio/ogg", "ogg", "libopus", 48000, {"page_duration": "100000"}),
    "aac": _Encoding("audio/aac", "adts", "aac", 64000),
    "flac": _Encoding("audio/flac", "flac", "flac", 0, {"metadata_header_padding": "0"}),
    "wav": _Encoding("audio/wav", "wav", "pcm_s16le"),
    "pcm": _Encoding("audio/pcm", "s16le", "pcm_s16le"),
}


class AudioEncoder:
    """An AudioEncoder encodes audio piece by piece, into a stream whose length is not yet known.

    A WAV stream states the greatest length there is, so that readers go on to its end. FLAC has no
    such value that all readers accept, so it is held back until `finish`.

    The first piece sets the rate and the channels, if the format allows them. Over two channels are
    mixed to one, and pcm is always 24 kHz mono. Its provenance becomes the file's comment.
    """

    def __init__(
        self,
        format: AudioFileFormat,
        file: BinaryIO | None = None,
        level: ProvenanceLevel | None = None,
    ) -> None:
        """Given a `file`, it returns no bytes, but writes there, and states the length in it."""
        self._format = format
        self._level = level
        self._output = bytearray()
        self._held_back = io.BytesIO()
        self._sink: Any = file
        if file is None:
            stream = SimpleNamespace(write=self._output.extend)
            self._sink = self._held_back if format == "flac" else stream
        self._stream: Any = None
        self._resampler: Any = None
        self._source_rate = self._samples_written = 0

    def feed(self, audio: Audio) -> bytes:
        """Encodes the next piece, and returns the bytes that are ready."""
        import soxr

        if self._stream is None:
            comment = parameters_text(audio.provenance, self._level)
            self._open(audio.sample_rate, len(audio.waveform), comment)
        rate, channels = self._stream.rate, self._stream.channels
        if audio.sample_rate != self._source_rate:
            self._flush_resampler()
            self._source_rate = audio.sample_rate
            if audio.sample_rate != rate:
                self._resampler = soxr.ResampleStream(audio.sample_rate, rate, channels)
        sound = np.nan_to_num(audio.waveform).clip(-1, 1)
        if len(sound) != channels:
            sound = sound.mean(axis=0, keepdims=True).repeat(channels, axis=0)
        samples = np.ascontiguousarray(sound.T, np.float32)
        self._write(self._resampler.resample_chunk(samples) if self._resampler else samples)
        return self._take_output()

    def finish(self) -> bytes:
        """Ends the stream, and returns its last bytes."""
        if self._stream is None:
            self._open(PCM_RATE, 1)
        self._flush_resampler()
        # No player opens an empty file of a compressed format, so it gets 0.1 s of silence.
        if not self._samples_written and self._format not in ("wav", "pcm"):
            self._write(np.zeros((self._stream.rate // 10, self._stream.channels), np.float32))
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._take_output() + self._held_back.getvalue()

    def _open(self, rate: int, channels: int, comment: str | None = None) -> None:
        import av

        encoding = FORMATS[self._format]
        if self._format == "pcm":
            rate, channels = PCM_RATE, 1
        rate = supported_rate(encoding.codec, rate)
        options = {**_MUXING, **encoding.options}
        self._container = av.open(self._sink, "w", encoding.container, container_options=options)
        if comment:
            self._container.metadata["comment"] = comment
        layout = "stereo" if channels == 2 else "mono"
        self._stream = self._container.add_stream(encoding.codec, rate, layout=layout)
        self._stream.bit_rate = encoding.bit_rate * self._stream.channels
        self._container.start_encoding()

    def _flush_resampler(self) -> None:
        if self._resampler:
            no_samples = np.zeros((0, self._stream.channels), np.float32)
            self._write(self._resampler.resample_chunk(no_samples, last=True))
        self._resampler = None

    def _write(self, samples: Samples) -> None:
        """Encodes [samples, channels] a second at a time, since a frame holds up other threads."""
        import av

        stream = self._stream
        for start in range(0, len(samples), stream.rate):
            packed = _to_16_bits(samples[start : start + stream.rate]).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(packed, "s16", stream.layout.name)
            frame.sample_rate, frame.pts = stream.rate, self._samples_written + start
            self._container.mux(stream.encode(frame))
        self._samples_written += len(samples)

    def _take_output(self) -> bytes:
        data = bytes(self._output)
        self._output.clear()
        return data


def encode_audio(
    audio: Audio, format: AudioFileFormat, level: ProvenanceLevel | None = None
) -> bytes:
    """Returns a whole file's bytes, which state its length if the format can."""
    file = io.BytesIO()
    encoder = AudioEncoder(format, file, level)
    encoder.feed(audio)
    encoder.finish()
    return file.getvalue()


def write_audio(audio: Audio, path: Path, level: ProvenanceLevel | None = None) -> None:
    """Writes MP3, FLAC or Opus if the path's extension asks for one, and otherwise WAV."""
    format = _COMPRESSED_FORMATS.get(path.suffix.lower())
    with path.open("wb") as file:
        if format is None:
            _write_wav(audio, file, parameters_text(audio.provenance, level))
            return
        encoder = AudioEncoder(format, file, level)
        for piece in _pieces(audio):
            encoder.feed(piece)
        encoder.finish()


def _write_wav(audio: Audio, file: BinaryIO, comment: str | None) -> None:
    """Writes 16 bits, at the sound's own rate and with all of its channels."""
    # Above two channels or 48 kHz, FFmpeg writes a header that Python 3.11's `wave` cannot read.
    with wave.open(file, "wb") as writer:
        writer.setnchannels(len(audio.waveform))
        writer.setsampwidth(2)
        writer.setframerate(audio.sample_rate)
        writer.setnframes(audio.waveform.shape[1])
        for piece in _pieces(audio):
            writer.writeframesraw(_to_16_bits(piece.waveform.T).tobytes())
    if comment:
        file.write(riff_comment(comment))
        riff_size = file.tell() - 8  # It counts all that follows its own field.
        file.seek(4)
        file.write(riff_size.to_bytes(4, "little"))


def _pieces(audio: Audio) -> Iterator[Audio]:
    length = _SECONDS_AT_A_TIME * audio.sample_rate
    for start in range(0, audio.waveform.shape[1], length):
        yield replace(audio, waveform=audio.waveform[:, start : start + length])


def supported_rate(codec: str, rate: int) -> int:
    """Returns `rate` if the codec can encode at it, and otherwise 48 kHz."""
    import av

    rates = av.Codec(codec, "w").audio_rates
    return _FALLBACK_RATE if rates and rate not in rates else rate


def _to_16_bits(samples: Samples) -> NDArray[np.int16]:
    return np.asarray((samples.clip(-1, 1) * 32767).round(), np.int16)
