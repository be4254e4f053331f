"""Reads a request's sounds at the model's sample rate, and settles the length of its result."""

import math
from numbers import Number
from typing import Any

import numpy as np
import torch

from omni_core.api import InputError
from omni_core.media.audio import read_stereo
from omni_core.media.files import is_pipe, source_name
from omni_core.options.media_arguments import DURATION_ARGUMENTS, is_sound_argument
from omni_core.stages.diffusion.modalities import sound_input
from omni_core.stages.diffusion.outputs import sample_rate_of
from omni_core.stages.diffusion.signature import parameters_of
from omni_core.stages.diffusion.stock_media import media_traits_of

MAX_SECONDS = 600
"""The longest input sound, for a model that states no limit of its own."""

_RATE_ARGUMENT = "initial_audio_sampling_rate"


def fit_sounds(pipeline: Any, arguments: dict[str, Any], input_name: str | None) -> None:
    """Replaces the sounds in `arguments` with tensors. The result has the main one's length.

    `input_name` is the argument that holds the request's input, which is read whatever its type.
    """
    parameters = parameters_of(pipeline)
    duration = next((name for name in DURATION_ARGUMENTS if name in parameters), "")
    asked = _asked_seconds(pipeline, duration, arguments)
    for name in filter(is_sound_argument, list(arguments)):
        source = arguments[name]
        if torch.is_tensor(source) and name != input_name:
            continue
        is_main = name == sound_input(pipeline)
        rate = sample_rate_of(pipeline)
        samples = _read(pipeline, source, rate, asked if is_main else None)
        arguments[name] = samples[None] if media_traits_of(pipeline).batches_sound else samples
        if is_main and duration and asked is None:
            arguments[duration] = _seconds_of(samples.shape[1], rate)
        if is_main and _RATE_ARGUMENT in parameters:
            if _RATE_ARGUMENT in arguments:
                raise InputError(f"The sound states its own rate. Leave `{_RATE_ARGUMENT}` out.")
            arguments[_RATE_ARGUMENT] = rate


def _longest_seconds(pipeline: Any) -> float | None:
    max_seconds = media_traits_of(pipeline).max_seconds
    return None if max_seconds is None else max_seconds(pipeline)


def _asked_seconds(pipeline: Any, duration: str, arguments: dict[str, Any]) -> float | None:
    """Returns the length that is asked for, and refuses one that the pipeline would change."""
    seconds = arguments.get(duration)
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise InputError(f"`{duration}` must be a number of seconds over 0, not {seconds!r:.80}.")
    longest = _longest_seconds(pipeline)
    if longest is not None and seconds > longest:
        raise InputError(f"This model makes at most {longest:g} seconds. Lower `{duration}`.")
    return seconds


def _read(pipeline: Any, source: object, rate: int, seconds: float | None) -> torch.Tensor:
    """Returns a sound, or its first `seconds`, as the model's [channels, samples]."""
    if isinstance(source, list) and not any(isinstance(item, Number) for item in source):
        if len(source) != 1:
            raise InputError(f"This model takes one sound there, not {len(source)}. Give one.")
        source = source[0]
    if is_pipe(source):
        raise InputError("This sound cannot be read from a pipe. Give its bytes, or save it first.")
    longest = _longest_seconds(pipeline) or MAX_SECONDS
    samples = read_stereo(source, rate, min(seconds or math.inf, longest + 1))
    if samples.shape[1] > math.ceil(longest * rate):
        raise InputError(
            f"{source_name(source)} is over {longest:g} seconds long, which is the most that this "
            "model reads. Shorten it, or ask for a shorter result."
        )
    channels = pipeline.vae.config.get("audio_channels", len(samples))
    if len(samples) != channels:
        samples = samples.mean(axis=0, keepdims=True).repeat(channels, axis=0)
    return torch.from_numpy(np.ascontiguousarray(samples))


def _seconds_of(samples: int, rate: int) -> float:
    """Returns a length that gives exactly these samples, though pipelines round it down."""
    seconds = samples / rate
    return seconds if int(seconds * rate) == samples else math.nextafter(seconds, math.inf)
