"""The record that states how a pipeline takes videos and sounds, where its signature cannot."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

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
    frame_step: int | None = None
    """It makes `frame_step` * n + 1 frames, so 1 means any number. By default its VAE decides."""
    overshoots: bool = False
    """Whether it may make more frames than it is asked for. Its result is then cut to length."""
    crops_own_picture: bool = False
    """Whether it must be given its picture whole, since other arguments measure its pixels."""
    enlargement: Callable[[Mapping[str, Any]], float] | None = None
    """For an upscaler. Given its arguments, returns how many times it enlarges each side."""
    max_seconds: Callable[[Any], float] | None = None
    """Given the pipeline, returns the length of the longest sound that it makes."""
    batches_sound: bool = True
    """Whether it takes a sound as [1, channels, samples], rather than as [channels, samples]."""
    prepare: Callable[[Any, dict[str, Any]], None] | None = None
    """Given the pipeline and its finished arguments, changes them in place, or raises `InputError`
    for a request that the pipeline would get wrong."""
