"""Reads sound from a file in any common format, or from an array, in bounded memory."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from omni_core.api import Audio, InputError
from omni_core.media.audio_track import REMEDY, AudioTrack
from omni_core.media.damage import Damage
from omni_core.media.files import UnreadableError, is_pipe, open_container, source_name
from omni_core.media.samples import Block, Samples, check_limits, check_peak, to_float
from omni_core.plugin.errors import summarize

_CANCELLED_SHARE = 0.25  # A mix with less of its channels' power than this is cancelling itself.


class _Sound(NamedTuple):
    blocks: Iterator[Block]
    stated_seconds: float


def check_audio(source: object, damage: Damage | None = None) -> None:
    """Refuses audio whose header is wrong. It skips a pipe, which can be read only once."""
    if not is_pipe(source):
        with _open_blocks(source, damage):
            pass


def first_rate(source: object) -> int | None:
    """Returns a sound's first sample rate, or None for a pipe, which is left unread."""
    if is_pipe(source):
        return None
    with _open_blocks(source) as (blocks, _):
        return next((block.rate for block in blocks), None)


def read_audio(
    source: object,
    rate: int,
    damage: Damage | None = None,
    on_length: Callable[[float], None] | None = None,
) -> Generator[Samples, None, None]:
    """Yields mono at `rate`, about a second at a time, and notes a file's losses in `damage`.

    The source is a path, bytes, a binary file, an `Audio` or (samples, rate). A file is read from
    its start, if it can seek. `on_length` is first given the seconds that it states, or else 0.
    """
    import soxr

    is_empty = True
    with _open_blocks(source, damage) as (blocks, stated_seconds):
        if on_length is not None:
            on_length(stated_seconds)
        for (source_rate, channels), group in _group_by_format(blocks):
            resampler = soxr.ResampleStream(source_rate, rate, 1) if source_rate != rate else None
            for samples in _to_mono(_join_blocks(group, source_rate), channels):
                is_empty = False
                yield resampler.resample_chunk(samples) if resampler else samples
            if resampler:
                yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
    if is_empty:
        raise _no_samples(source)


def read_stereo(source: object, rate: int, seconds: float) -> Samples:
    """Returns at most the first `seconds`, as [channels, samples]. Mono stays mono."""
    import soxr

    pieces = []
    with _open_blocks(source) as (blocks, _):
        for (source_rate, channels), group in _group_by_format(_first_seconds(blocks, seconds)):
            samples = np.concatenate([block.samples for block in group], axis=1)
            check_peak(samples)
            if channels > 2:
                samples = next(_to_mono([samples], channels))[None]
            if source_rate != rate:
                samples = soxr.resample(samples.T, source_rate, rate).T
            pieces.append(samples)
    if not pieces:
        raise _no_samples(source)
    channels = max(map(len, pieces))
    return np.concatenate(
        [piece.repeat(channels // len(piece), axis=0) for piece in pieces], axis=1
    )


def measure_audio(data: bytes, damage: Damage | None = None) -> Iterator[float]:
    """Yields the seconds that a file's header states, or 0, and then those decoded so far."""
    seconds = 0.0
    with _open_track(data, damage) as track:
        yield track.stated_seconds
        for samples, rate in track.blocks():
            seconds += samples.shape[1] / rate
            yield seconds
    if not seconds:
        raise _no_samples(data)


@contextmanager
def _open_blocks(source: object, damage: Damage | None = None) -> Iterator[_Sound]:
    if isinstance(source, Audio):
        yield _array_blocks(source.waveform, source.sample_rate, channels_first=True)
    elif isinstance(source, tuple) and len(source) == 2:
        yield _array_blocks(*source, channels_first=False)
    elif hasattr(source, "__array__") or isinstance(source, list):
        raise InputError("An array does not say its sample rate. Give (samples, rate).")
    else:
        with _open_track(source, damage) as track:
            yield _Sound(track.blocks(), track.stated_seconds)


@contextmanager
def _open_track(source: object, damage: Damage | None) -> Iterator[AudioTrack]:
    try:
        with open_container(source) as (container, file):
            yield AudioTrack(container, file, damage or Damage())
    except UnreadableError as error:
        message = f"{source_name(source)} is empty, damaged or not a sound file. {REMEDY}"
        raise InputError(message) from error


def _array_blocks(values: Any, rate: Any, channels_first: bool) -> _Sound:
    """Checks the array at once, and converts it a second at a time."""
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
    check_limits(hertz, len(samples), samples.shape[1] / max(hertz, 1))
    to_float(samples[:, :1])  # Refuses a type that has no full scale.
    starts = range(0, samples.shape[1], hertz)
    blocks = (Block(to_float(samples[:, start : start + hertz]), hertz) for start in starts)
    return _Sound(blocks, samples.shape[1] / hertz)


def _group_by_format(blocks: Iterable[Block]) -> Iterator[tuple[tuple[int, int], Iterator[Block]]]:
    """Groups by rate and channels, which joined files and broadcasts change on the way."""
    return groupby(blocks, lambda block: (block.rate, len(block.samples)))


def _first_seconds(blocks: Iterable[Block], seconds: float) -> Iterator[Block]:
    for (rate, _), group in _group_by_format(blocks):
        samples_left = int(seconds * rate)
        for samples, _ in group:
            if samples_left > 0:
                yield Block(samples[:, :samples_left], rate)
            samples_left -= samples.shape[1]
            if samples_left <= 0:
                return
        seconds = samples_left / rate


def _join_blocks(blocks: Iterable[Block], length: int) -> Iterator[Samples]:
    """Joins a codec's short frames until there are at least `length` samples."""
    pending: list[Samples] = []
    count = 0
    for samples, _ in blocks:
        pending.append(samples)
        count += samples.shape[1]
        if count >= length:
            yield np.concatenate(pending, axis=1)
            pending = []
            count = 0
    if count:
        yield np.concatenate(pending, axis=1)


def _to_mono(blocks: Iterable[Samples], channels: int) -> Iterator[Samples]:
    """Yields the mean of the channels, after inverting those that would cancel the loudest."""
    signs = np.ones((channels, 1), np.float32)
    for block in blocks:
        check_peak(block)
        power = np.square(block).sum(axis=1)
        mixed_power = np.square((block * signs).sum(axis=0)).sum()
        if mixed_power < power.sum() * _CANCELLED_SHARE:
            agreement = (block * block[power.argmax()]).sum(axis=1, keepdims=True)
            signs = np.where(agreement < 0, -1, 1).astype(np.float32)
        yield (block * signs).mean(axis=0)


def _no_samples(source: object) -> InputError:
    return InputError(f"{source_name(source)} has no samples. {REMEDY}")
