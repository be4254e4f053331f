"""Works out what a diffusers pipeline makes, and which of its arguments takes a request's input.

Unless it says otherwise, each function takes a pipeline or its class.
"""

import inspect
from typing import Any

from omni_core.api import Audio, Chunk, Picture, Text, Video
from omni_core.internals.media_traits import VideoArgument
from omni_core.internals.pipeline_traits import declared_traits
from omni_core.options.media_arguments import (
    MAIN_SOUND_ARGUMENTS,
    MAIN_VIDEO_ARGUMENTS,
    is_video_argument,
    makes_sound,
    makes_video,
)
from omni_core.stages.diffusion.signature import parameters_of
from omni_core.stages.diffusion.stock_media import media_traits_of
from omni_core.vae.geometry import geometry_of


def output_kind(pipeline: Any) -> type[Chunk]:
    """Returns the kind of chunk that is its main output."""
    if outputs := getattr(pipeline, "modular_outputs", None):
        if "videos" in outputs:
            return Video
        return Picture if "images" in outputs else Audio
    names = parameters_of(pipeline)
    if makes_video(names):
        return Video
    return Audio if makes_sound(names) else Picture


def input_kinds(pipeline: Any) -> tuple[type[Chunk], ...]:
    """Returns the kinds of chunk that an earlier stage may give it, or one of its siblings."""
    forms = [pipeline, *sibling_classes(pipeline)]
    if output_kind(pipeline) is Audio:
        return (Text, Audio) if any(map(sound_input, forms)) else (Text,)
    return (Text, Picture, Video) if any(map(video_input, forms)) else (Text, Picture)


def sibling_classes(pipeline: Any) -> list[type]:
    """Returns the classes that take a video or a sound on its weights, best first."""
    import diffusers

    return [getattr(diffusers, name) for name in media_traits_of(pipeline).siblings]


def frame_step(pipeline: Any) -> int:
    """Returns the step between the lengths that a loaded pipeline makes, which start at 1."""
    if declared_traits(type(pipeline)).chunk_frames is not None:
        return 1
    return media_traits_of(pipeline).frame_step or geometry_of(pipeline).temporal


def video_arguments(pipeline: Any) -> dict[str, VideoArgument]:
    """Returns the arguments that take a video, with the main one first."""
    names = parameters_of(pipeline)
    declared = media_traits_of(pipeline).videos
    in_order = dict.fromkeys(name for name in (*MAIN_VIDEO_ARGUMENTS, *names) if name in names)
    return {
        name: declared.get(name, VideoArgument())
        for name in in_order
        if name in declared or is_video_argument(name, names)
    }


def video_input(pipeline: Any) -> str | None:
    """Returns the argument that takes an input video. One that needs a picture has none."""
    parameters = parameters_of(pipeline)
    if "image" in parameters and parameters["image"].default is inspect.Parameter.empty:
        return None
    return next((name for name in MAIN_VIDEO_ARGUMENTS if name in parameters), None)


def sound_input(pipeline: Any) -> str | None:
    """Returns the argument that takes an input sound, if it has one."""
    parameters = parameters_of(pipeline)
    return next((name for name in MAIN_SOUND_ARGUMENTS if name in parameters), None)
