"""Puts a request in the terms of Helios's pipelines, and refuses what they would ignore."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from PIL import Image
from pydantic import create_model

from omni_core.api import InputError, Request
from omni_core.families.helios.chunks import CHUNK_FRAMES
from omni_core.media.clips import is_clip, open_clip
from omni_core.options.http import Upload
from omni_core.options.model import Options, option
from omni_core.stages.diffusion.signature import parameters_of

FPS = 24
STEPS = "num_inference_steps"
STEPS_BY_LEVEL = "pyramid_num_inference_steps_list"

_HISTORY_FRAMES = 3 * CHUNK_FRAMES  # The model sees no further back, apart from the first frame.
_MAX_INPUT_FRAMES = 44 * CHUNK_FRAMES  # About a minute.
_OWN_SCHEDULE = "Helios has a schedule of its own"
_TRAINED_LENGTHS = "Helios was trained for one length of chunk and of history"
_REFUSED = {
    "scheduler": _OWN_SCHEDULE,
    "flow_shift": _OWN_SCHEDULE,
    "sigmas": _OWN_SCHEDULE,
    "latents": "Helios draws new noise for each chunk",
    "num_latent_frames_per_chunk": _TRAINED_LENGTHS,
    "history_sizes": _TRAINED_LENGTHS,
    "keep_first_frame": "diffusers' Helios runs only with the first frame in its history",
}
"""By option, why it cannot differ from the pipeline's default."""
_NEEDS_CONFIG = {
    "is_amplify_first_chunk": ("is_distilled", "Helios Distilled"),
    "use_zero_init": ("is_cfg_zero_star", "Helios Mid"),
    "zero_steps": ("is_cfg_zero_star", "Helios Mid"),
}
"""By option, the key of the pipeline's configuration without which it has no effect."""
_NEEDS_GUIDANCE = ("use_zero_init", "zero_steps")


def with_references(model: type[Options]) -> type[Options]:
    """Returns a pipeline's options, with the one by which a client uploads a video."""
    references = option("The video to continue", Upload("files"), values_text="one video")
    return create_model("HeliosOptions", __base__=model, references=(Any, references))


def makers_defaults(pipeline: Any) -> dict[str, Any]:
    """Returns the options with which its makers run this checkpoint. Steps are for each chunk."""
    if pipeline.config.get("is_distilled"):
        return {"fps": FPS, STEPS: 6, "guidance_scale": 1.0, "is_amplify_first_chunk": True}
    return {"fps": FPS, STEPS: 60 if _is_pyramid(pipeline) else 50}


def translate(pipeline: Any, request: Request, deploy_defaults: Mapping[str, Any]) -> Request:
    """Returns the request with the makers' defaults, a pyramid's steps and any video's frames."""
    _refuse_ignored(pipeline, request.options)
    options: dict[str, Any] = makers_defaults(pipeline) | dict(request.options)
    if _is_pyramid(pipeline):
        levels = pipeline.scheduler.config.stages
        steps = options.pop(STEPS)
        if _gives_steps_by_level(request.options, deploy_defaults):
            _check_steps_by_level(options[STEPS_BY_LEVEL], levels)
        else:
            options[STEPS_BY_LEVEL] = _divide_steps(steps, levels)
    return _with_video(replace(request, options=options))


def _is_pyramid(pipeline: Any) -> bool:
    return STEPS_BY_LEVEL in parameters_of(pipeline)


def _refuse_ignored(pipeline: Any, options: Mapping[str, Any]) -> None:
    defaults = {name: parameter.default for name, parameter in parameters_of(pipeline).items()}
    for name in options.keys() & _REFUSED.keys():
        is_plain = isinstance(options[name], int | list)
        if not (is_plain and options[name] == defaults.get(name)):
            raise InputError(f"{_REFUSED[name]}, so `{name}` cannot be set. Leave it out.")
    for name, (key, title) in _NEEDS_CONFIG.items():
        if options.get(name) and not pipeline.config.get(key):
            raise InputError(f"`{name}` is only for {title}. Leave it out.")
    scale = options.get("guidance_scale")
    for name in _NEEDS_GUIDANCE:
        if options.get(name) and isinstance(scale, int | float) and scale <= 1:
            raise InputError(f"`{name}` has no effect unless `guidance_scale` is over 1. Raise it.")


def _gives_steps_by_level(options: Mapping[str, Any], deploy_defaults: Mapping[str, Any]) -> bool:
    """Returns whether the list decides. A caller's own choice wins over a deploy file's default."""
    if STEPS not in options or STEPS_BY_LEVEL not in options:
        return STEPS_BY_LEVEL in options
    chosen = [
        name for name in (STEPS, STEPS_BY_LEVEL) if options[name] != deploy_defaults.get(name)
    ]
    if len(chosen) != 1:
        raise InputError(f"`{STEPS}` and `{STEPS_BY_LEVEL}` both set the steps. Give only one.")
    return chosen == [STEPS_BY_LEVEL]


def _check_steps_by_level(steps: object, levels: int) -> None:
    counts = _as_list(steps)
    if len(counts) != levels or not all(type(count) is int and count > 0 for count in counts):
        raise InputError(
            f"`{STEPS_BY_LEVEL}` must be {levels} whole numbers over 0, one for each level of the "
            f"pyramid, such as {[2] * levels}."
        )


def _divide_steps(steps: int, levels: int) -> list[int]:
    """Shares a chunk's steps among the levels. The largest levels get any that are left over."""
    if steps < levels:
        raise InputError(
            f"This model takes a step at each of its {levels} levels, so `{STEPS}` cannot be "
            f"{steps}. Ask for at least {levels}."
        )
    return [(steps + level) // levels for level in range(levels)]


def _with_video(request: Request) -> Request:
    """Moves a video, given as the input or in `references`, to the pipeline's argument for it."""
    options: dict[str, Any] = dict(request.options)
    references = _as_list(options.pop("references", None))
    inputs = _as_list(request.input)
    are_frames = len(inputs) >= CHUNK_FRAMES
    if are_frames:
        inputs = [inputs]
    if len(references) + len(inputs) + ("video" in options) > 1:
        raise InputError("Helios starts from one picture or one video. Give only one.")
    if "video" in options and not isinstance(options["video"], list):
        references = [options["video"]]
    source = next(iter(references + inputs), None)
    if not (references or are_frames or is_clip(source)):
        return replace(request, options=options)
    options["video"] = _frames_of(source, round(options["fps"]) or 1)
    return replace(request, input=None, options=options)


def _as_list(value: object) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _frames_of(source: object, fps: int) -> list[Image.Image]:
    """Returns the frames of a video that the model reads: its first, and its last few seconds."""
    frames = list(open_clip(source).frames(fps, _MAX_INPUT_FRAMES + 1))
    if not CHUNK_FRAMES <= len(frames) <= _MAX_INPUT_FRAMES:
        length = "shorter" if len(frames) < CHUNK_FRAMES else "longer"
        raise InputError(
            f"Helios continues a video of {CHUNK_FRAMES} to {_MAX_INPUT_FRAMES} frames, at {fps} a "
            f"second, and this one is {length}. Give one of {CHUNK_FRAMES / fps:.1f} to "
            f"{_MAX_INPUT_FRAMES // fps} seconds."
        )
    return [frames[0], *frames[1:][-_HISTORY_FRAMES:]]
