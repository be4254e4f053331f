"""Reads and writes video."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from omni_core.api import Audio, InputError, Video
from omni_core.media.audio_writer import supported_rate
from omni_core.media.damage import MAX_LOST_SECONDS, Damage
from omni_core.media.demuxer import Demuxer
from omni_core.media.files import MICROSECONDS, FileView, is_pipe, moving_streams, open_container
from omni_core.media.metadata import ProvenanceLevel, parameters_text
from omni_core.media.video_frames import to_rgb, to_yuv

MAX_FPS = 240
MAX_PIXELS = 2**30
"""In all the frames that are read: 15 seconds of 1080p at 24 frames a second fit."""
_FALLBACK_FPS = 25
_PRIMING_SECONDS = 0.1  # Some muxers delay the picture to make room for the sound codec's priming.
_UNKNOWN_RIFF_SIZE = 0x7FFF0000  # A writer that cannot seek states this, or more.
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"  # Its size follows, usually in eight bytes.


class Tracks(NamedTuple):
    """Tracks says which kinds of track a file has."""

    has_video: bool
    """Whether it has moving pictures, which an album's cover is not."""
    has_audio: bool


def tracks_of(source: object) -> Tracks:
    """Returns the tracks in a path or a file's bytes, from the header."""
    with open_container(source) as (container, _):
        return Tracks(bool(moving_streams(container)), bool(container.streams.audio))


def is_video(source: object) -> bool:
    """Says whether a source has video. It is false for an unreadable one, and an unread pipe."""
    try:
        return not is_pipe(source) and tracks_of(source).has_video
    except InputError:
        return False


def read_video(source: object, fps: float, max_frames: int) -> NDArray[np.uint8]:
    """Returns the frames of `shown_frames`, as [frames, height, width, 3]."""
    return np.stack(list(shown_frames(source, fps, max_frames)))


def shown_frames(source: object, fps: float, max_frames: int) -> Iterator[NDArray[np.uint8]]:
    """Yields the start of a video as a player shows it, each frame as [height, width, 3].

    Frames are dropped or repeated by their timestamps, as FFmpeg's `fps` filter does. They start at
    the same moment as the samples that `media.audio` reads from the file.
    """
    first = None
    shown = 0
    with open_container(source) as (container, file):
        streams = moving_streams(container)
        if not streams:
            raise InputError(f"{file.title} has no video track. Give a video, such as an MP4.")
        for frame, until in _timed_frames(container, streams[0], file):
            # How many frames have been shown by then, rounded half up despite float error.
            count = min(math.floor(until * fps + 0.5 + 1e-6), max_frames)
            if count * frame.width * frame.height > MAX_PIXELS:
                raise InputError(f"{file.title} has too many pixels. Shrink it to 1080p.")
            if count > shown:
                pixels = to_rgb(frame, streams[0].sample_aspect_ratio)
                if first is None:
                    first = pixels
                elif pixels.shape != first.shape:
                    pixels = _padded(pixels, first)
                yield from [pixels] * (count - shown)
                shown = count
            if count == max_frames:
                break
    if not shown:
        raise InputError(f"{file.title} is damaged, or shorter than a frame. Give a longer video.")


def _timed_frames(container: Any, stream: Any, file: FileView) -> Iterator[tuple[Any, float]]:
    """Yields each frame, and the time in seconds at which the next one replaces it."""
    demuxer = Demuxer(container, file, stream)
    damage = Damage()
    _note_avi_loss(demuxer, stream, file, damage)
    frame_seconds = 1 / float(stream.average_rate or stream.guessed_rate or _FALLBACK_FPS)
    previous = None
    last_start = end = shift = 0.0
    for count, frame in enumerate(_decoded(demuxer, stream, file)):
        start = end if frame.pts is None else demuxer.seconds(frame.pts) + shift
        is_primed = previous is None and start < _PRIMING_SECONDS
        clock_restarted = start < last_start - MAX_LOST_SECONDS
        if is_primed or clock_restarted:
            shift = shift + end - start
            start = end
        if demuxer.follows_damage and start - end > _PRIMING_SECONDS:
            damage.add(file.title, end, start)
        if count > MAX_FPS * (start + 1):
            raise InputError(f"{file.title} has over {MAX_FPS} frames a second. Give it fewer.")
        if previous is not None:
            yield previous, start
        previous = frame
        last_start = start
        end = start + ((frame.duration or 0) * float(stream.time_base) or frame_seconds)
    if previous is not None:
        yield previous, end
    header_seconds = (container.duration or 0) / MICROSECONDS - demuxer.origin
    if header_seconds - demuxer.reached > MAX_LOST_SECONDS and _is_cut_short(demuxer, file):
        damage.add(file.title, end, header_seconds)


def _note_avi_loss(demuxer: Demuxer, stream: Any, file: FileView, damage: Damage) -> None:
    """FFmpeg shortens a truncated AVI's length in proportion, but keeps its count of frames."""
    stated_size = int.from_bytes(file.head[4:8], "little")
    if demuxer.format == "avi" and file.size() < stated_size < _UNKNOWN_RIFF_SIZE:
        seconds = float(stream.frames * stream.time_base)
        damage.add(file.title, seconds * file.size() / stated_size, seconds)


def _is_cut_short(demuxer: Demuxer, file: FileView) -> bool:
    """Says whether a file whose packets end before its stated length has lost some.

    A Matroska file may instead be holding its last frame, so its size decides.
    """
    if demuxer.format != "matroska":
        return demuxer.format in ("mov", "flv")
    _, _, segment = file.peek(0, 256).partition(_MATROSKA_SEGMENT)
    has_size = segment.startswith(b"\x01") and segment[1:2] != b"\xff"
    return demuxer.stopped_early() or (has_size and int.from_bytes(segment[1:8]) > file.size())


def _decoded(demuxer: Demuxer, stream: Any, file: FileView) -> Iterator[Any]:
    import av

    if stream.codec_context is None:
        raise InputError(f"{file.title} has a video codec that is unknown. Convert it to H.264.")
    for packet in demuxer.packets():
        try:
            yield from packet.decode()
        except av.FFmpegError as error:  # The frames that refer to this one would be wrong too.
            seconds = demuxer.seconds(packet.pts) if packet.pts else demuxer.reached
            raise InputError(
                f"{file.title} is truncated or damaged at {seconds:.1f} s. Give a whole copy of it."
            ) from error


def _padded(pixels: NDArray[np.uint8], first: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Fits a frame to the first one's size, as players do when a recording changes size."""
    height, width, _ = first.shape
    return np.asarray(ImageOps.pad(Image.fromarray(pixels), (width, height)))


def read_frames(path: Path, count: int, side: int) -> list[Image.Image]:
    """Returns at most `count` previews of a video that `write_video` made, shrunk to fit `side`."""
    images: list[Image.Image] = []
    with open_container(path) as (container, _):
        stream = container.streams.video[0]
        stride = math.ceil(stream.frames / count)
        for frame in islice(container.decode(stream), 0, stride * (count - 1) + 1, stride):
            images.append(Image.fromarray(to_rgb(frame, stream.sample_aspect_ratio)))
            images[-1].thumbnail((side, side))
    return images


def write_video(
    video: Video, audio: Audio | None, path: Path, level: ProvenanceLevel | None = None
) -> None:
    """Writes an MP4 of H.264, with AAC if there is sound, that can play while it loads."""
    import av

    # By name, since moving the index opens the file again. A relative name could read as a URL.
    name = str(path.absolute())
    faststart = {"movflags": "+faststart"}  # It puts the index first.
    with av.open(name, "w", format="mp4", container_options=faststart) as container:
        if comment := parameters_text(video.provenance, level, video.frames[0].size):
            container.metadata["comment"] = comment
        stream = container.add_stream("h264", Fraction(video.fps).limit_denominator(1001))
        first = to_yuv(video.frames[0])
        stream.width, stream.height, stream.pix_fmt = first.width, first.height, first.format.name
        for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(stream.codec_context, tag, getattr(first, tag))
        # Without cpu-independent, AVX-512 makes the bytes vary with what was in x264's memory.
        stream.options = {"crf": "18", "x264-params": "cpu-independent=1"}
        if audio is not None:
            _write_sound_track(container, audio)
        for image in video.frames:
            container.mux(stream.encode(to_yuv(image)))
        container.mux(stream.encode(None))


def _write_sound_track(container: Any, audio: Audio) -> None:
    import av

    channels = len(audio.waveform)
    layout = {1: "mono", 2: "stereo"}.get(channels, f"{channels}c")
    stream = container.add_stream("aac", supported_rate("aac", audio.sample_rate), layout=layout)
    samples = np.ascontiguousarray(audio.waveform)
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
    frame.sample_rate, frame.pts = audio.sample_rate, 0
    container.mux([*stream.encode(frame), *stream.encode(None)])
