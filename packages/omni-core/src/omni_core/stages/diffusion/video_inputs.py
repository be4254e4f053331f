"""Reads a request's videos, and settles the size, length and frame rate of its result.

Pipelines stretch a video to their size, and round its length down to whole latent frames. So the
frames are fitted beforehand, and the last one is repeated to fill a latent, and cut off afterwards.
"""

import os
import threading
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from PIL import Image

from omni_core.api import InputError, Notice, Video
from omni_core.internals.media_traits import VideoArgument
from omni_core.media.clips import InputVideo, open_clip
from omni_core.options.media_arguments import LENGTH_ARGUMENTS, RATE_ARGUMENTS
from omni_core.stages.diffusion.modalities import frame_step, video_arguments, video_input
from omni_core.stages.diffusion.signature import default_options, denoiser_config, parameters_of
from omni_core.stages.diffusion.sizes import Canvas, fit_to_canvas, own_canvas, video_canvas
from omni_core.stages.diffusion.stock_media import media_traits_of
from omni_core.vae.geometry import check_frames, geometry_of

_FOLLOWED_ROLES = ("aligned", "timed")
_SOURCES = (str, bytes, os.PathLike, Image.Image, Video)
_DECODING = threading.Lock()
"""Videos are decoded one at a time, since a small file may come to gigabytes."""


@dataclass
class Timeline:
    """A Timeline is what a request's options and videos decide about the video that it makes."""

    fps: float | None = None
    """The frame rate, or None for the model's."""
    frames: int | None = None
    """How many frames the pipeline works on, or None for the model's default."""
    kept_frames: int | None = None
    """How many of them are the result, if the pipeline may make more."""
    canvas: Canvas | None = None
    """The size that the videos were fitted to, if there are any."""
    notices: list[Notice] = field(default_factory=list)

    def tell(self, message: str) -> None:
        """Adds a notice of something that was done to an input."""
        self.notices.append(Notice(code="adapted_input", message=message))


def take_common_names(parameters: dict[str, Any], arguments: dict[str, Any]) -> None:
    """Renames a pipeline's own words for the length and the rate to `num_frames` and `fps`."""
    for common, *others in (LENGTH_ARGUMENTS, RATE_ARGUMENTS):
        for name in arguments.keys() & parameters.keys() & set(others):
            value = arguments.pop(name)
            if arguments.setdefault(common, value) != value:
                raise InputError(f"`{common}` and `{name}` disagree. Give only one of them.")


def fit_videos(pipeline: Any, arguments: dict[str, Any], input_name: str | None) -> Timeline:
    """Replaces the videos in `arguments` with frames, and sets the size, length and rate there.

    `input_name` is the argument that holds the request's input, which is read whatever its type.
    """
    timeline = Timeline(fps=arguments.pop("fps", None), frames=arguments.pop("num_frames", None))
    _require_video(pipeline, arguments)
    kinds = video_arguments(pipeline)
    clips = {
        name: open_clip(arguments[name], is_mask="mask" in name)
        for name in kinds
        if name == input_name or _is_source(arguments.get(name))
    }
    is_followed = any(kinds[name].role in _FOLLOWED_ROLES for name in clips)
    if timeline.frames is not None and not is_followed:
        _check_length(pipeline, timeline.frames)
        if media_traits_of(pipeline).overshoots:
            timeline.kept_frames = timeline.frames
    if clips:
        with _DECODING:
            _read_videos(pipeline, clips, arguments, timeline)
    parameters = parameters_of(pipeline)
    for names, value in ((LENGTH_ARGUMENTS, timeline.frames), (RATE_ARGUMENTS, timeline.fps)):
        name = next((name for name in names if name in parameters), None)
        if name is not None and value is not None:
            arguments[name] = value
    return timeline


def _require_video(pipeline: Any, arguments: dict[str, Any]) -> None:
    """Refuses a request with no video to a pipeline that has nothing else to give it a length."""
    name = video_input(pipeline)
    has_length = not parameters_of(pipeline).keys().isdisjoint(LENGTH_ARGUMENTS)
    has_latents = any(given.endswith("latents") for given in arguments)
    is_modular = hasattr(pipeline, "modular_outputs")  # Its inputs choose what it does.
    if name is not None and not (name in arguments or has_length or has_latents or is_modular):
        raise InputError(f"{type(pipeline).__name__} needs an input video. Give one.")


def _is_source(value: object) -> bool:
    """Returns whether omni reads it. Tensors and the pipeline's own objects pass untouched."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, _SOURCES) for item in value)
    return isinstance(value, _SOURCES) or hasattr(value, "read")


def _check_length(pipeline: Any, frames: int) -> None:
    if parameters_of(pipeline).keys().isdisjoint(LENGTH_ARGUMENTS):
        title = type(pipeline).__name__
        raise InputError(f"{title} has no choice of length here. Leave `num_frames` out.")
    check_frames(replace(geometry_of(pipeline), temporal=frame_step(pipeline)), frames)


def _read_videos(
    pipeline: Any, clips: dict[str, InputVideo], arguments: dict[str, Any], timeline: Timeline
) -> None:
    kinds = video_arguments(pipeline)
    if timeline.fps is None:
        rate = next((clip.fps for clip in clips.values() if clip.fps), None)
        timeline.fps = int(rate) if rate and rate == int(rate) else rate
    videos = {
        name: _fitted_frames(pipeline, name, clip, arguments, timeline)
        for name, clip in clips.items()
    }
    followed = {name: videos[name] for name in videos if kinds[name].role in _FOLLOWED_ROLES}
    if followed:
        _match_lengths(pipeline, followed, timeline)
    for name, frames in videos.items():
        if kinds[name].role == "opening":
            _fit_opening(pipeline, frames, timeline)
        arguments[name] = kinds[name].pack(frames)
    if any(clip.has_sound for clip in clips.values()):
        timeline.tell("This model does not read a video's sound, so the result does not have it.")


def _fitted_frames(
    pipeline: Any, name: str, clip: InputVideo, arguments: dict[str, Any], timeline: Timeline
) -> list[Image.Image]:
    """Decodes a video, and fits each frame as it comes. The first video chooses the canvas."""
    kind = video_arguments(pipeline)[name]
    count = timeline.frames if kind.role in _FOLLOWED_ROLES else None
    fps = None if kind.role == "keyframes" else timeline.fps
    frames = clip.frames(fps, count)
    if kind.role == "timed":
        return list(frames)
    first = next(frames)
    if timeline.canvas is None:
        has_size = "width" in arguments or "height" in arguments
        timeline.canvas = _choose_canvas(pipeline, kind, first, arguments)
        is_moving = kind.role != "keyframes" and clip.stated_frames > 1
        if is_moving and not has_size and timeline.canvas.kept != first.size:
            width, height = timeline.canvas.kept
            timeline.tell(
                f"The video's {first.width}x{first.height} was scaled to {width}x{height}, which "
                "suits this model. To choose, give a `size`."
            )
    fitted = [fit_to_canvas(frame, timeline.canvas, False) for frame in chain([first], frames)]
    stated = clip.length_at(fps)
    # A greater loss has been refused by now. One frame may be lost to rounding.
    if clip.is_length_exact and len(fitted) < min(stated, count or stated) - 1:
        timeline.tell(f"The video seems cut short: it has {len(fitted)} of its {stated} frames.")
    return fitted


def _choose_canvas(
    pipeline: Any, kind: VideoArgument, frame: Image.Image, arguments: dict[str, Any]
) -> Canvas:
    width, height = arguments.pop("width", None), arguments.pop("height", None)
    if media_traits_of(pipeline).enlargement is not None:
        if width or height:
            title = type(pipeline).__name__
            raise InputError(f"{title} takes its size from its input. Leave the size out.")
        canvas = own_canvas(pipeline, frame)
    else:
        canvas = video_canvas(pipeline, frame, width, height, keeps_size=kind.role == "aligned")
    if "width" in parameters_of(pipeline):
        arguments["width"], arguments["height"] = canvas.size
    return canvas


def _match_lengths(pipeline: Any, videos: dict[str, list[Image.Image]], timeline: Timeline) -> None:
    """Brings the videos that the result follows to one length, which the model can make."""
    leader = max(videos, key=lambda name: len(videos[name]))
    length = timeline.frames or len(videos[leader])
    padded = _padded_length(pipeline, length)
    for name, frames in videos.items():
        is_still_mask = "mask" in name and len(frames) == 1
        if len(frames) != length and not is_still_mask:
            wanted = "`num_frames` is" if timeline.frames else f"`{leader}` has"
            raise InputError(
                f"`{name}` has {len(frames)} frames, but {wanted} {length}. Give a longer video, "
                f"or set `num_frames` to {len(frames)} or fewer."
            )
        frames += frames[-1:] * (padded - len(frames))
    timeline.frames, timeline.kept_frames = padded, length


def _padded_length(pipeline: Any, frames: int) -> int:
    """Returns the fewest frames, from this many up, that the pipeline takes."""
    patch: int = denoiser_config(pipeline).get("patch_size_t") or 1
    if patch == 1:
        return frames + (1 - frames) % frame_step(pipeline)
    geometry = geometry_of(pipeline)  # Its latents must fill whole patches.
    latents = geometry.latent_frames(frames + geometry.temporal - 1)
    return geometry.frames(latents + -latents % patch)


def _fit_opening(pipeline: Any, frames: list[Image.Image], timeline: Timeline) -> None:
    """Refuses an opening that is longer than the result, and cuts it to whole latents."""
    length = timeline.frames or default_options(pipeline).get("num_frames")
    if length is not None and len(frames) > length:
        raise InputError(
            f"The result begins with the video, which has {len(frames)} frames, but is to have "
            f"only {length}. Raise `num_frames`, or give a shorter video."
        )
    geometry = geometry_of(pipeline)
    usable = geometry.frames(geometry.latent_frames(len(frames)))
    if usable < len(frames):
        timeline.tell(
            f"This model reads {geometry.temporal}n + 1 frames, so it goes on from the first "
            f"{usable} of the video's {len(frames)}."
        )
        del frames[usable:]
