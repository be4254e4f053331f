"""Says which of a diffusers pipeline's arguments take videos and sounds, and in what way.

Most of that follows from the arguments' names. `MediaTraits` state the rest.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

LENGTH_ARGUMENTS = ("num_frames", "frames", "video_length")
"""The names by which pipelines ask how many frames to make."""
RATE_ARGUMENTS = ("fps", "frame_rate", "target_fps")
"""The names by which pipelines ask for the frame rate."""
DURATION_ARGUMENTS = (
    "audio_end_in_s",
    "audio_length_in_s",
    "audio_duration",
    "audio_duration_s",
    "duration",
)
"""The names by which pipelines ask how many seconds of sound to make."""
MAIN_VIDEO_ARGUMENTS = (
    "video",
    "control_video",
    "controls",
    "reference_conditions",
    "conditions",
    "conditioning_frames",
)
"""The arguments that could take a request's input video, best first."""
MAIN_SOUND_ARGUMENTS = ("audio", "src_audio", "initial_audio_waveforms")
"""The arguments that could take a request's input sound, best first."""

_OTHER_VIDEO_ARGUMENTS = re.compile(r"(?!(is|use|num|enable|return)_)\w+_video")

VideoRole = Literal["aligned", "timed", "opening", "context", "keyframes"]
"""How a video relates to the result.

aligned    The result follows it frame for frame, and pixel for pixel.
timed      The result follows it frame for frame, but it has a size of its own.
opening    The result begins with all of it, and goes on.
context    The pipeline picks a few of its frames, and goes on from those.
keyframes  Its frames are stills, which another argument places in the result.
"""


@dataclass(frozen=True, kw_only=True)
class VideoArgument:
    """A VideoArgument describes one argument that takes a video."""

    role: VideoRole = "aligned"
    pack: Callable[[list[Any]], Any] = list
    """Turns a list of PIL images into what the argument takes."""


@dataclass(frozen=True, kw_only=True)
class MediaTraits:
    """MediaTraits describe how a pipeline takes videos and sounds, and how long its result is."""

    videos: Mapping[str, VideoArgument] = field(default_factory=dict)
    """By name, the arguments that take a video in another way than as a list of aligned frames."""
    siblings: Sequence[str] = ()
    """The diffusers classes that take a video or a sound on the same weights, best first."""
    makes_any_length: bool = False
    """Whether it makes any number of frames, rather than just those that whole latents give."""
    overshoots: bool = False
    """Whether it may make more frames than it is asked for. Its result is then cut to length."""
    enlargement: Callable[[Mapping[str, Any]], float] | None = None
    """For an upscaler. Given its arguments, returns how many times it enlarges each side."""
    max_seconds: Callable[[Any], float] | None = None
    """Given the pipeline, returns the length of the longest sound that it makes."""
    batches_sound: bool = True
    """Whether it takes a sound as [1, channels, samples], rather than as [channels, samples]."""
    prepare: Callable[[Any, dict[str, Any]], None] | None = None
    """Given the pipeline and its finished arguments, changes them in place, or raises `InputError`
    for a request that the pipeline would get wrong."""


def is_video_argument(name: str, names: Collection[str]) -> bool:
    """Returns whether one of the arguments that have these `names` takes a video."""
    if name == "mask":
        return "video" in names
    return name in MAIN_VIDEO_ARGUMENTS or bool(_OTHER_VIDEO_ARGUMENTS.fullmatch(name))


def is_sound_argument(name: str) -> bool:
    """Returns whether an argument takes a sound."""
    return name in (*MAIN_SOUND_ARGUMENTS, "reference_audio")


def makes_video(names: Collection[str]) -> bool:
    """Returns whether a pipeline whose arguments have these names makes video."""
    return any(name in LENGTH_ARGUMENTS or is_video_argument(name, names) for name in names)


def makes_sound(names: Collection[str]) -> bool:
    """Returns whether a pipeline whose arguments have these names makes only sound."""
    has_sound = any(name in DURATION_ARGUMENTS or name.startswith("audio_") for name in names)
    return has_sound and not makes_video(names)
