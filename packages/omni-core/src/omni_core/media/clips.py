"""Opens an input video in any of its forms, and measures it before its frames are decoded."""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice, repeat
from pathlib import Path
from typing import Any

from PIL import Image, ImageSequence

from omni_core.api import InputError, Video
from omni_core.media.files import MICROSECONDS, is_pipe, moving_streams, open_container, source_name
from omni_core.media.images import image_size, is_image, read_image, read_mask
from omni_core.media.video import MAX_FPS, MAX_PIXELS, is_video, shown_frames
from omni_core.options.diffusion import MAX_FRAMES, MAX_SIDE
from omni_core.plugin.errors import summarize

_ANIMATED_FORMATS = ("GIF", "WEBP", "PNG")
_SHORTEST_DELAY_MS, _DEFAULT_DELAY_MS = 20, 100  # Browsers slow a faster animation to the default.
_SLACK_FRAMES = 60  # Some formats only estimate their length, to within about a second.


@dataclass(frozen=True, kw_only=True)
class InputVideo:
    """An InputVideo has a known size and length, and frames that are yet to be read."""

    title: str
    """What error messages call it."""
    size: tuple[int, int]
    """The width and height as stored, before any rotation."""
    stated_frames: int
    fps: float | None = None
    """None for pictures, which have no frame rate."""
    has_sound: bool = False
    is_length_exact: bool = False
    """Whether the header times the video track itself, and not the longest of the tracks."""
    decode: Callable[[float, int], Iterable[Image.Image]]
    """Given a frame rate and a count, yields at most that many frames from the start."""

    def length_at(self, fps: float | None) -> int:
        """Returns about how many frames it has when it is shown at this rate."""
        if fps is None or self.fps is None:
            return self.stated_frames
        return max(round(self.stated_frames * fps / self.fps), 1)

    def frames(self, fps: float | None, count: int | None = None) -> Iterator[Image.Image]:
        """Yields all of its frames, or the first `count`. Another rate drops or repeats some."""
        stated = self.length_at(fps)
        _check_limits(self.title, self.size, min(stated, count or stated), MAX_PIXELS)
        too_many = stated + _SLACK_FRAMES
        frames = self.decode(fps or self.fps or 1, min(count or too_many, too_many))
        for number, frame in enumerate(frames, 1):
            if number == too_many:
                raise InputError(f"{self.title} is longer than its header says. Encode it again.")
            yield frame


def is_clip(source: object) -> bool:
    """Says whether it is a `Video` or a video file. Pictures, even animated ones, are not."""
    return isinstance(source, Video) or (not is_image(source) and is_video(source))


def is_animation(source: object) -> bool:
    """Says whether a path or a file's bytes hold a GIF, WebP or PNG that has several frames."""
    if not isinstance(source, str | os.PathLike | bytes) or not is_image(source):
        return False
    try:
        with _open_animation(source) as image:
            return bool(getattr(image, "is_animated", False))
    except (OSError, ValueError, IndexError):  # Reading it as a still says what is wrong with it.
        return False


def open_clip(source: object, *, is_mask: bool = False, max_pixels: int = MAX_PIXELS) -> InputVideo:
    """Opens a video file, an animation, a `Video`, a list of pictures or one picture.

    A file is given as a path or as its bytes. A mask's frames are read as `read_mask` does. An
    animation is decoded to be timed, so it is first held to `max_pixels` in all its frames.
    """
    read = read_mask if is_mask else read_image
    if isinstance(source, Video):
        return _clip_of_pictures(source.frames, source.fps, read)
    if isinstance(source, list | tuple):
        if len(source) == 1:
            return open_clip(source[0], is_mask=is_mask, max_pixels=max_pixels)
        if any(map(is_clip, source)):
            raise InputError(f"There are {len(source)} inputs. Give one video, or its frames.")
        return _clip_of_pictures(source, None, read)
    if is_pipe(source):
        raise InputError("A video cannot be read from a pipe. Give its bytes, or save it first.")
    if is_animation(source):
        return _clip_of_animation(source, read, max_pixels)
    if is_image(source):
        return _clip_of_pictures([source], None, read)
    return _clip_of_file(source, "L" if is_mask else "RGB")


def _check_limits(title: str, size: tuple[int, int], frames: int, max_pixels: int) -> None:
    width, height = size
    if max(size) > MAX_SIDE:
        raise InputError(f"{title} is {width}x{height}. Shrink it to {MAX_SIDE} a side.")
    most = min(MAX_FRAMES, max_pixels // max(width * height, 1))
    if frames > most:
        raise InputError(
            f"{title} has {frames} frames of {width}x{height}, and at most {most} of that size "
            "are read. Shorten it, or shrink it."
        )


def _clip_of_file(source: object, mode: str) -> InputVideo:
    with open_container(source) as (container, file):
        streams = moving_streams(container)
        if not streams:
            raise InputError(f"{file.title} has no video track. Give a video, such as an MP4.")
        stream = streams[0]
        if stream.codec_context is None:
            raise InputError(f"{file.title} has an unknown video codec. Convert it to H.264.")
        seconds, fps = _seconds_and_rate(container, stream, file.title)

        def decode(rate: float, count: int) -> Iterator[Image.Image]:
            for pixels in shown_frames(source, rate, count):
                yield Image.fromarray(pixels).convert(mode)

        return InputVideo(
            title=file.title,
            size=(stream.width, stream.height),
            stated_frames=max(round(seconds * fps), 1),
            fps=fps,
            has_sound=bool(container.streams.audio),
            is_length_exact=bool(stream.duration),
            decode=decode,
        )


def _seconds_and_rate(container: Any, stream: Any, title: str) -> tuple[float, float]:
    """Returns a track's length and frame rate, from the header or else from its packets."""
    import av

    seconds = (container.duration or 0) / MICROSECONDS
    if stream.duration:
        wait = (stream.start_time or 0) * stream.time_base
        wait -= (container.start_time or 0) / MICROSECONDS
        seconds = float(stream.duration * stream.time_base + max(wait, 0))
    fps = float(stream.average_rate or 0)
    if seconds > 0 and 0 < fps <= MAX_FPS:
        return seconds, fps
    # A browser's recording states neither.
    try:
        packets = (packet for packet in container.demux(stream) if packet.pts is not None)
        times = sorted(float(packet.pts * stream.time_base) for packet in packets)
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{title} is truncated or damaged. Give a whole copy of it.") from error
    if not times or times[0] == times[-1]:
        raise InputError(f"{title} is damaged, or has only one frame. Give a longer video.")
    if not 0 < fps <= MAX_FPS:
        fps = min((len(times) - 1) / (times[-1] - times[0]), MAX_FPS)
    origin = min((container.start_time or 0) / MICROSECONDS, times[0])
    return times[-1] - origin + 1 / fps, fps


def _clip_of_pictures(
    pictures: Sequence[Any], fps: float | None, read: Callable[[object], Image.Image]
) -> InputVideo:
    if not pictures:
        raise InputError("The video has no frames. Give at least one.")
    if fps is not None and not 0 < fps < math.inf:
        raise InputError(f"The video's `fps` is {fps}. Give it a frame rate over 0.")

    def decode(rate: float, count: int) -> Iterator[Image.Image]:
        delays = repeat(1 / (fps or rate), len(pictures))
        return map(read, islice(_shown_at(rate, pictures, delays), count))

    size = image_size(pictures[0])
    return InputVideo(
        title="The video", size=size, stated_frames=len(pictures), fps=fps, decode=decode
    )


def _clip_of_animation(
    source: Any, read: Callable[[object], Image.Image], max_pixels: int
) -> InputVideo:
    title = source_name(source)
    frames = partial(_animation_frames, source, title, max_pixels)
    delays = [_delay_of(frame) for frame in frames()]

    def decode(rate: float, count: int) -> Iterator[Image.Image]:
        return islice(_shown_at(rate, map(read, frames()), delays), count)

    # Encoders merge frames that are alike, and a GIF rounds each delay to a hundredth of a second.
    shortest = min(delays)
    length = sum(round(delay / shortest) for delay in delays)
    fps = round(length / sum(delays), 3)
    return InputVideo(
        title=title, size=image_size(source), stated_frames=length, fps=fps, decode=decode
    )


def _open_animation(source: Any) -> Image.Image:
    file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).expanduser()
    return Image.open(file, formats=_ANIMATED_FORMATS)


def _animation_frames(source: Any, title: str, max_pixels: int) -> Iterator[Image.Image]:
    try:
        with _open_animation(source) as image:
            _check_limits(title, image.size, getattr(image, "n_frames", 1), max_pixels)
            for frame in ImageSequence.Iterator(image):
                yield frame.copy()
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, IndexError) as error:
        message = f"{title} is truncated or damaged ({summarize(error)}). Give a whole copy of it."
        raise InputError(message) from error


def _delay_of(frame: Image.Image) -> float:
    """Returns the seconds for which an animation shows a frame."""
    delay: float = frame.info.get("duration") or 0
    return (delay if delay >= _SHORTEST_DELAY_MS else _DEFAULT_DELAY_MS) / 1000


def _shown_at(fps: float, frames: Iterable[Any], delays: Iterable[float]) -> Iterator[Any]:
    """Drops or repeats frames that last for `delays` seconds, as `shown_frames` does a file's."""
    shown = 0
    for frame, until in zip(frames, accumulate(delays), strict=True):
        count = max(math.floor(until * fps + 0.5 + 1e-6), 1)
        yield from repeat(frame, count - shown)
        shown = count
