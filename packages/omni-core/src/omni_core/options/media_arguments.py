"""Tells from their names which of a diffusers pipeline's arguments are about video and sound."""

import re
from collections.abc import Collection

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
