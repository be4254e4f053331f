"""Checks a request for MiniMax-H3. Each option is honoured or refused."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from omni_core.api import InputError, Request
from omni_core.config.lora import Lora, parse_loras
from omni_core.families.minimax_h3 import fasth3, references
from omni_core.families.minimax_h3.pipeline import FPS
from omni_core.media.images import fit_image, read_image

DEFAULT_STEPS = 50
_CLIP = ("width", "height", "aspect_ratio", "num_frames", "duration", "fps")
OPTIONS = {
    "encoder": (*_CLIP, "task", "last_image", "references"),
    "denoiser": ("num_inference_steps", "guidance_scale", "lora", *fasth3.SHIFTS),
    "decoder": (),
}
DENOISERS = {"t2va": "transformer", "fl2va": "transformer", "ref2va": "transformer_ref"}
_MEDIA = ("references", "last_image")
_PLACEHOLDER = re.compile(r"<\|(image_pad|video_pad|vision_start|vision_end)\|>")


def encoder_inputs(
    pipeline: Any, request: Request, stated: Mapping[str, Any], denoisers: Collection[str]
) -> tuple[str, dict[str, Any]]:
    """The task, and the stock pipeline's inputs, but with references not yet decoded."""
    options: Mapping[str, Any] = request.options
    given, sources, last = map(_listed, (request.input, *map(options.get, _MEDIA)))
    if sources or options.get("task") == "ref2va" or "transformer" not in denoisers:
        given, sources = [], given + sources
    if sources and last:
        raise InputError("MiniMax-H3 takes references or a last frame, not both. Leave one out.")
    if len(last := given[1:] + last) > 1:
        raise InputError("MiniMax-H3 takes a first and a last frame. Give more as `references`.")
    frames = {"image": given, "last_image": last}
    pictures = {name: read_image(own[0]) for name, own in frames.items() if own}
    task = "ref2va" if sources else "fl2va" if pictures else "t2va"
    if options.get("task", task) != task:
        raise InputError(
            f"`task` is {options['task']!r:.40}, but the inputs make it {task}. t2va takes only "
            "text, fl2va a first or last frame, and ref2va references."
        )
    references.check(sources)
    if request.prompt is None or not (request.prompt or sources or pictures):
        raise InputError("MiniMax-H3 needs a prompt. Give one.")
    if match := _PLACEHOLDER.search(request.prompt):
        raise InputError(f"The prompt has {match[0]}, which stands for media. Take it out.")
    if options.get("fps", FPS) != FPS:
        raise InputError(f"MiniMax-H3 makes only {FPS} frames a second. Leave `fps` out.")
    clip = pipeline.work_for(options, *[own.size for own in pictures.values()][:1])
    if options.get("num_frames") not in (None, clip.frames, stated.get("num_frames")):
        raise InputError(
            f"`duration` comes to {clip.frames} frames, unlike `num_frames`. Give one."
        )
    if pictures:
        # The stock pipeline crops a second picture to the clip's shape, but stretches the first.
        name, first = next(iter(pictures.items()))
        if first.width * clip.height != first.height * clip.width:
            pictures[name] = fit_image(first, clip.width, clip.height)
    size = {"width": clip.width, "height": clip.height, "num_frames": clip.frames}
    return task, {"prompt": request.prompt, "references": sources or None, **pictures, **size}


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def check_task(task: str, denoisers: Collection[str], is_fast: bool) -> None:
    if is_fast and task != "t2va":
        raise InputError(f"FastH3 has only the task t2va, not {task}. Give only a prompt.")
    if DENOISERS[task] not in denoisers:
        other = "Leave the references out" if task == "ref2va" else "Give references"
        raise InputError(
            f"The denoiser for {task} is not loaded. {other}, or start with --task-type {task}."
        )


def for_references(loras: object) -> tuple[Lora, ...]:
    """Both denoisers have the same layers, so a LoRA's keys do not say which one it is for."""
    named = parse_loras(loras)
    return tuple(replace(own, component=own.component or DENOISERS["ref2va"]) for own in named)


def steps_of(options: Mapping[str, Any], is_fast: bool) -> int:
    """Checks the denoiser's other options too."""
    if options.get("guidance_scale", 1) != 1:
        raise InputError("MiniMax-H3 has its guidance built in. Leave `guidance_scale` out.")
    for name, own in fasth3.SHIFTS.items():
        shift = options.get(name, own)
        if not isinstance(shift, Real) or not 0 < float(shift) < math.inf:
            raise InputError(f"`{name}` must be a number over 0, not {shift!r:.40}.")
        if is_fast and shift != own:
            raise InputError(f"FastH3 was trained for a `{name}` of {own:g}. Leave it out.")
    steps: int = options.get("num_inference_steps", fasth3.STEPS if is_fast else DEFAULT_STEPS)
    if is_fast and "lora" in options:
        raise InputError("FastH3 takes no LoRA with a request. Leave `lora` out.")
    if is_fast and steps != fasth3.STEPS:
        raise InputError(f"FastH3 takes exactly {fasth3.STEPS} steps. Leave their number out.")
    if steps < 2:
        raise InputError("MiniMax-H3 counts the clean end as a step. Ask for 2 or more.")
    return steps
