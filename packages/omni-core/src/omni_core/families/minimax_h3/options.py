"""Declares the request options of MiniMax-H3, and checks how they fit together."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from omni_core.api import InputError, Request
from omni_core.config.lora import Lora, parse_loras
from omni_core.families.minimax_h3 import references
from omni_core.families.minimax_h3.pipeline import FPS
from omni_core.families.minimax_h3.student import BASE_SHIFTS, Student
from omni_core.media.images import fit_image, read_image
from omni_core.options.diffusion import MAX_FRAMES, DiffusionOptions
from omni_core.options.http import MAX_SERVED_NUMBER, Counts, ServerRange, Upload
from omni_core.options.model import Options, option

DEFAULT_STEPS = 50
DENOISERS = {"t2va": "transformer", "fl2va": "transformer", "ref2va": "transformer_ref"}
"""By task, the component that denoises for it."""

_CLIP_OPTIONS = ("width", "height", "aspect_ratio", "num_frames", "duration", "fps")
OPTIONS_BY_PART = {
    "encoder": (*_CLIP_OPTIONS, "task", "last_image", "references"),
    "denoiser": ("num_inference_steps", "guidance_scale", "lora", "sampler", *BASE_SHIFTS),
    "decoder": (),
}
_MEDIA_PLACEHOLDER = re.compile(r"<\|(image_pad|video_pad|vision_start|vision_end)\|>")


class H3Options(DiffusionOptions):
    """H3Options add MiniMax-H3's own options to the common ones, of which it reads only some."""

    subject = "MiniMax-H3"

    num_frames: int | None = option(
        "How many frames the video has",
        Counts("frames"),
        default_text="the model's",
        ge=1,
        le=MAX_FRAMES,
    )
    fps: float | None = option(
        "The video's frame rate", values_text=f"only {FPS}", default_text=str(FPS), gt=0
    )
    task: Literal["t2va", "fl2va", "ref2va"] | None = option(
        "What the video is made from: text, a first or last frame, or references",
        default_text="what the inputs imply",
    )
    last_image: Any = option(
        "The video's last frame, which a second input gives too",
        Upload("image"),
        values_text="an image",
    )
    references: Any = option(
        "Images, videos and audio clips that the video follows, in order",
        Upload("files"),
        values_text="a list of up to 9 images, 3 videos and 3 audio clips, and 12 in all",
    )
    aspect_ratio: str | None = option(
        "The shape of a video whose size is left out",
        values_text="a ratio such as 16:9",
        default_text="the first frame's, or else 16:9",
    )
    duration: float | None = option(
        "The video's length in seconds, rounded up to a number of frames that the model can make",
        Counts("seconds"),
        gt=0,
        le=15,
    )
    flow_shift: float | None = option(
        "The timestep shift for the video",
        ServerRange(0, MAX_SERVED_NUMBER),
        default_text=f"{BASE_SHIFTS['flow_shift']:g}",
        gt=0,
    )
    audio_flow_shift: float | None = option(
        "The timestep shift for the audio",
        ServerRange(0, MAX_SERVED_NUMBER),
        default_text=f"{BASE_SHIFTS['audio_flow_shift']:g}",
        gt=0,
    )
    sampler: Literal["euler", "res_multistep", "heun"] | None = option(
        "How each step is computed. `heun` takes two passes a step", default_text="`euler`"
    )


def options_model_for(parts: Iterable[str]) -> type[Options]:
    """Returns the options of a stage that runs these parts of the model."""
    return H3Options.only({name for part in parts for name in OPTIONS_BY_PART[part]})


def encoder_inputs(
    pipeline: Any, request: Request, defaults: Mapping[str, Any], denoisers: Collection[str]
) -> tuple[str, dict[str, Any]]:
    """Returns a request's task, and the stock pipeline's inputs with references not yet decoded.

    `defaults` are the stage's `default_sampling_params`, and `denoisers` are those that are loaded.
    """
    options = H3Options.parse_known(request.options)
    frames, sources = _frames_and_references(request, options, denoisers)
    task = "fl2va" if frames else "t2va"
    if sources:
        task = "ref2va"
    if options.task not in (None, task):
        raise InputError(
            f"`task` is {options.task!r}, but the inputs make it {task}. t2va takes only "
            "text, fl2va a first or last frame, and ref2va references."
        )
    references.check(sources)
    if request.prompt is None or not (request.prompt or sources or frames):
        raise InputError("MiniMax-H3 needs a prompt. Give one.")
    if placeholder := _MEDIA_PLACEHOLDER.search(request.prompt):
        raise InputError(f"The prompt has {placeholder[0]}, which stands for media. Take it out.")
    if options.fps not in (None, FPS):
        raise InputError(f"MiniMax-H3 makes only {FPS} frames a second. Leave `fps` out.")
    if frames:
        name, first = next(iter(frames.items()))
        clip = pipeline.work_for(request.options, first.size)
        # The stock pipeline crops a second picture to the clip's shape, but stretches the first.
        if first.width * clip.height != first.height * clip.width:
            frames[name] = fit_image(first, clip.width, clip.height)
    else:
        clip = pipeline.work_for(request.options)
    if options.num_frames not in (None, clip.frames, defaults.get("num_frames")):
        raise InputError(
            f"`duration` comes to {clip.frames} frames, unlike `num_frames`. Give one."
        )
    size = {"width": clip.width, "height": clip.height, "num_frames": clip.frames}
    return task, {"prompt": request.prompt, "references": sources or None, **frames, **size}


def check_task(task: str, denoisers: Collection[str], student: Student | None) -> None:
    """Raises `InputError` unless the loaded denoisers, with or without FastH3, can do a task."""
    if student and task != "t2va":
        raise InputError(f"FastH3 has only the task t2va, not {task}. Give only a prompt.")
    if DENOISERS[task] not in denoisers:
        remedy = "Leave the references out" if task == "ref2va" else "Give references"
        raise InputError(
            f"The denoiser for {task} is not loaded. {remedy}, or start with --task-type {task}."
        )


def for_references(loras: object) -> tuple[Lora, ...]:
    """Returns the LoRAs, with any that names no component given to the denoiser for references.

    Both denoisers have the same layers, so a LoRA's keys do not say which one it is for.
    """
    return tuple(
        replace(lora, component=lora.component or DENOISERS["ref2va"])
        for lora in parse_loras(loras)
    )


def denoising_steps(request: Request, student: Student | None) -> int:
    """Checks the denoiser's options, and returns how many steps it takes."""
    options = H3Options.parse_known(request.options)
    if options.guidance_scale not in (None, 1):
        raise InputError("MiniMax-H3 has its guidance built in. Leave `guidance_scale` out.")
    if student:
        _check_student_options(options, student)
        return student.steps
    steps = options.num_inference_steps or DEFAULT_STEPS
    if steps < 2:
        raise InputError("MiniMax-H3 counts the clean end as a step. Ask for 2 or more.")
    return steps


def _check_student_options(options: H3Options, student: Student) -> None:
    for name, trained in student.shifts.items():
        if getattr(options, name) not in (None, trained):
            raise InputError(f"FastH3 was trained for a `{name}` of {trained:g}. Leave it out.")
    if options.sampler not in (None, "euler"):
        raise InputError("FastH3 was trained for Euler's method. Leave `sampler` out.")
    if options.lora is not None:
        raise InputError("FastH3 takes no LoRA with a request. Leave `lora` out.")
    if options.num_inference_steps not in (None, student.steps):
        raise InputError(f"FastH3 takes exactly {student.steps} steps. Leave their number out.")


def _frames_and_references(
    request: Request, options: H3Options, denoisers: Collection[str]
) -> tuple[dict[str, Any], list[Any]]:
    """Sorts a request's media into decoded frames, by the pipeline's names, and references."""
    inputs = _as_list(request.input)
    sources = _as_list(options.references)
    last_frames = _as_list(options.last_image)
    if sources or options.task == "ref2va" or DENOISERS["fl2va"] not in denoisers:
        sources = inputs + sources
        inputs = []
    if sources and last_frames:
        raise InputError("MiniMax-H3 takes references or a last frame, not both. Leave one out.")
    last_frames = inputs[1:] + last_frames
    if len(last_frames) > 1:
        raise InputError("MiniMax-H3 takes a first and a last frame. Give more as `references`.")
    frames = {}
    if inputs:
        frames["image"] = read_image(inputs[0])
    if last_frames:
        frames["last_image"] = read_image(last_frames[0])
    return frames, sources


def _as_list(value: object) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
