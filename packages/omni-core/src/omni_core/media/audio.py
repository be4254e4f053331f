"""Reads sound in any common format as mono blocks at one rate, in bounded memory."""

import io
import os
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_core.api import Audio, InputError
from omni_core.plugin.errors import summarize

MAX_HOURS = 12
MIN_RATE, MAX_RATE = 4000, 384000
MAX_CHANNELS = 32
MAX_PEAK = 16
"""Full scale is 1. Lossy codecs and float recorders overshoot it."""

Samples = NDArray[np.float32]
_Piece = tuple[Samples, int]
"""[channels, samples], and their rate."""

# Formats that hold their own data. Playlists and scripts would open other files, or URLs.
FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,"
    "ogg,w64,wav,wv"
)
_GUESSED = ("aac", "ac3", "amr", "eac3", "mp3", "mpeg", "mpegts")  # FFmpeg estimates their length.
_TIMED_FROM_ZERO = ("asf", "matroska", "ogg")  # Their header states the end, not the length.
_UNKNOWN_SIZE = 0x7FFF0000  # Programs that write to a pipe put this or more in the header.
_SLACK_BYTES, _SLACK_SECONDS = 64, 0.5
_SEEKING = threading.Lock()
_REMEDY = "Give a whole WAV, MP3, FLAC, Ogg, M4A or WebM file, or a video with sound."


def check_audio(source: object) -> None:
    """Refuses what the header alone shows to be wrong. A pipe can be read only once, so passes."""
    if not _is_pipe(source):
        with opened(source):
            pass


def is_video(source: object) -> bool:
    """Whether a file has moving pictures, which a cover is not. A pipe is left unread."""
    import av

    options = {"format_whitelist": FORMATS, "protocol_whitelist": "none"}
    if not _is_pipe(source):
        with (
            suppress(av.FFmpegError, OSError, ValueError),  # Reading it says what is wrong.
            _file(source) as file,
            av.open(file, "r", container_options=options, metadata_errors="ignore") as own,
        ):
            cover = av.stream.Disposition.attached_pic
            return any(not stream.disposition & cover for stream in own.streams.video)
    return False


def first_rate(source: object) -> int | None:
    """None for a pipe, which is left unread."""
    if _is_pipe(source):
        return None
    with opened(source) as pieces:
        return next((rate for _, rate in pieces), None)


def read_audio(source: object, rate: int) -> Generator[Samples, None, None]:
    """Blocks of about a second. A file object is read from its start, if it can seek."""
    import soxr

    seconds = 0.0
    with opened(source) as pieces:
        # Joined files and broadcasts change their rate and channels on the way.
        for (own, channels), run in groupby(pieces, lambda piece: (piece[1], len(piece[0]))):
            _check_limits(own, channels, seconds)
            resampler = soxr.ResampleStream(own, rate, 1) if own != rate else None
            for block in _mixed(_gathered((samples for samples, _ in run), own), channels):
                seconds += len(block) / own
                _check_limits(own, channels, seconds)
                yield resampler.resample_chunk(block) if resampler else block
            if resampler:
                yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
    if not seconds:
        raise InputError(f"{_title(source)} has no samples. {_REMEDY}")


def measure_audio(data: bytes) -> Iterator[float]:
    """The seconds that a file's header states, or 0, and then those decoded so far."""
    seconds, title = 0.0, "The file"
    with _file(data) as file, _container(file, title) as (pieces, stated):
        yield stated
        for samples, rate in pieces:
            _check_limits(rate, len(samples), seconds := seconds + samples.shape[1] / rate)
            yield seconds
    if not seconds:
        raise InputError(f"{title} has no samples. {_REMEDY}")


def _gathered(pieces: Iterable[Samples], length: int) -> Iterator[Samples]:
    held: list[Samples] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        if (count := count + piece.shape[1]) >= length:
            yield np.concatenate(held, axis=1)
            held, count = [], 0
    if count:
        yield np.concatenate(held, axis=1)


def _mixed(blocks: Iterable[Samples], channels: int) -> Iterator[Samples]:
    """The mean of the channels, with those that would cancel the loudest turned over."""
    signs = np.ones((channels, 1), np.float32)
    for block in blocks:
        if not (peak := np.abs(block).max()) <= MAX_PEAK:
            found = f"reach {peak:g}" if np.isfinite(peak) else "include NaN or infinity"
            raise InputError(f"The sound's samples {found}. Give finite ones, from -1 to 1.")
        power = np.square(block).sum(axis=1)
        if np.square((block * signs).sum(axis=0)).sum() < power.sum() / 4:
            agreement = (block * block[power.argmax()]).sum(axis=1, keepdims=True)
            signs = np.where(agreement < 0, -1, 1).astype(np.float32)
        yield (block * signs).mean(axis=0)


@contextmanager
def opened(source: object) -> Iterator[Iterator[_Piece]]:
    if isinstance(source, Audio):
        yield _array(source.waveform, source.sample_rate, channels_first=True)
    elif isinstance(source, tuple) and len(source) == 2:
        yield _array(*source, channels_first=False)
    else:
        with _file(source) as file, _container(file, _title(source)) as (pieces, _):
            yield pieces


def _array(values: Any, rate: Any, channels_first: bool) -> Iterator[_Piece]:
    if not isinstance(rate, Real) or rate % 1:
        raise InputError("Give sound as (samples, rate), with the rate a whole number of hertz.")
    try:
        samples = np.atleast_2d(np.asarray(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The samples are not an array ({summarize(error)}). Give one.") from error
    if not samples.size or samples.ndim > 2:
        raise InputError(
            f"The samples have the shape {np.shape(values)}. Give at least one, as [samples] or "
            "[channels, samples]."
        )
    if not channels_first and len(samples) > samples.shape[1]:
        samples = samples.T
    hertz = int(float(rate))
    _check_limits(hertz, len(samples), samples.shape[1] / max(hertz, 1))
    _scaled(samples[:, :1])
    starts = range(0, samples.shape[1], hertz)
    return ((_scaled(samples[:, start : start + hertz]), hertz) for start in starts)


def _scaled(samples: NDArray[Any]) -> Samples:
    kind, bits = samples.dtype.kind, samples.dtype.itemsize * 8
    if kind == "f":
        with np.errstate(over="ignore"):  # Infinity is refused later.
            return samples.astype(np.float32)
    if kind not in "iu" or bits > 32:
        raise InputError(
            f"Samples of {samples.dtype} have no known full scale. Give floats from -1 to 1, or "
            "integers of 8, 16 or 32 bits."
        )
    return samples.astype(np.float32) / np.float32(2 ** (bits - 1)) - np.float32(kind == "u")


@contextmanager
def _file(source: Any) -> Iterator[Any]:
    """FFmpeg never gets a name, which it could take for a URL."""
    with ExitStack() as stack:
        if isinstance(source, bytes | bytearray | memoryview):
            source = io.BytesIO(source)
        elif isinstance(source, str | os.PathLike):
            try:
                source = stack.enter_context(Path(source).expanduser().open("rb"))
            except (OSError, ValueError, RuntimeError) as error:
                raise InputError(
                    f"Could not open the sound ({summarize(error)}). Give a local file's path."
                ) from error
        elif hasattr(source, "__array__") or isinstance(source, list):
            raise InputError("An array does not say its sample rate. Give (samples, rate).")
        elif not hasattr(source, "read") or isinstance(source, io.TextIOBase):
            raise InputError(
                "Give sound as a path, bytes, a binary file, an Audio or (samples, rate), not a "
                f"{type(source).__name__}."
            )
        elif getattr(source, "closed", False):
            raise InputError("The sound's file is closed. Keep it open until the request ends.")
        yield _View(source)


class _View:
    """A file with no name, and a position of its own: several requests may be reading it."""

    def __init__(self, file: Any) -> None:
        self._file, self._position = file, 0
        self.is_pipe = _is_pipe(file)

    def seekable(self) -> bool:
        return not self.is_pipe

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with _SEEKING:
            end = self._file.seek(0, os.SEEK_END) if whence == os.SEEK_END else 0
        self._position = max(offset + (self._position if whence == os.SEEK_CUR else end), 0)
        return self._position

    def read(self, size: int) -> bytes:
        if self.is_pipe:
            return bytes(self._file.read(size))
        with _SEEKING:
            self._file.seek(self._position)
            data = bytes(self._file.read(size))
        self._position += len(data)
        return data


@contextmanager
def _container(file: Any, title: str) -> Iterator[tuple[Iterator[_Piece], float]]:
    """Also gives the seconds that the header states, or 0."""
    import av

    if not file.is_pipe:
        _check_size(file, title)
    options = {"format_whitelist": FORMATS, "protocol_whitelist": "none"}
    try:
        container = av.open(file, "r", container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InputError(f"{title} is empty, damaged or not a sound file. {_REMEDY}") from error
    with container:
        if not container.streams.audio:
            raise InputError(f"{title} has no sound track. {_REMEDY}")
        stream: Any = container.streams.best("audio") or container.streams.audio[0]
        if stream.codec_context is None or not stream.rate:
            raise InputError(f"{title} is damaged, or its codec is unknown. {_REMEDY}")
        stated = float((stream.duration or 0) * stream.time_base)
        stated = 0 if file.is_pipe else stated or (container.duration or 0) / av.time_base
        kind = container.format.name.partition(",")[0]
        if kind in _TIMED_FROM_ZERO:
            stated = max(stated - _start(container), 0)
        _check_limits(stream.rate, stream.channels, stated)
        is_guess = kind in _GUESSED and not (kind == "mp3" and stream.start_time)
        yield _decoded(container, stream, stated, title), 0.0 if is_guess else stated


def _start(container: Any) -> float:
    """A recording of a broadcast may begin hours in."""
    return max(float(container.start_time or 0), 0) / 1e6


def _check_size(file: _View, title: str) -> None:
    """FFmpeg takes a WAV, AVI or AIFF file that was cut short for a shorter one."""
    head, size = file.read(8), file.seek(0, os.SEEK_END)
    file.seek(0)
    stated = int.from_bytes(head[4:], "little" if head[:4] == b"RIFF" else "big")
    if head[:4] in (b"RIFF", b"FORM") and size + _SLACK_BYTES < stated < _UNKNOWN_SIZE:
        raise InputError(f"{title} is truncated: it has {size} of {stated + 8} bytes. {_REMEDY}")


def _decoded(container: Any, stream: Any, stated: float, title: str) -> Iterator[_Piece]:
    import av

    seconds = reached = 0.0
    try:
        for packet in container.demux():
            if packet.pts is not None:
                end = (packet.pts + (packet.duration or 0)) * packet.time_base
                reached = max(reached, float(end) - _start(container))
            for frame in _frames(packet) if packet.stream is stream else ():
                samples = frame.to_ndarray()
                if not frame.format.is_planar:
                    samples = samples.reshape(-1, frame.layout.nb_channels).T
                seconds += frame.samples / frame.sample_rate
                yield _scaled(samples), frame.sample_rate
    except (av.FFmpegError, OSError) as error:
        raise InputError(
            f"{title} is truncated or damaged after {seconds:.1f} s ({error.strerror}). {_REMEDY}"
        ) from error
    # Other formats only estimate their length. So does an MP3 whose encoder noted no delay.
    kind = container.format.name.partition(",")[0]
    is_gapless = kind in ("flac", "ogg") or (kind == "mp3" and stream.start_time)
    found = seconds if is_gapless else reached if kind in ("mov", "matroska") else stated
    if found < stated - _SLACK_SECONDS:
        raise InputError(
            f"{title} is truncated or damaged: it has {found:.1f} of {stated:.1f} s. {_REMEDY}"
        )


def _frames(packet: Any) -> Any:
    try:
        return packet.decode()
    except ValueError:
        if bytes(packet).startswith((b"ID3", b"TAG", b"APETAGEX")):  # Where MP3 files were joined.
            return ()
        raise


def _check_limits(rate: int, channels: int, seconds: float) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise InputError(f"The sound's rate is {rate} Hz. Give {MIN_RATE} to {MAX_RATE} Hz.")
    if not 1 <= channels <= MAX_CHANNELS:
        raise InputError(f"The sound has {channels} channels. Give 1 to {MAX_CHANNELS}.")
    if seconds > MAX_HOURS * 3600:
        raise InputError(f"The sound is over {MAX_HOURS} hours long. Cut it into parts.")


def _is_pipe(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        with suppress(OSError):
            return Path(source).is_fifo()
    is_open = hasattr(source, "read") and not getattr(source, "closed", False)
    return is_open and not getattr(source, "seekable", bool)()


def _title(source: object) -> str:
    return repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "The input"
