"""Turns a request into one pipeline's keyword arguments. Each part is honoured or refused."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from omni_core.api import Audio, InputError, Notice, Request, Video
from omni_core.internals.pipeline_calls import whole_call
from omni_core.internals.pipeline_traits import declared_defaults, declared_traits
from omni_core.media.clips import is_animation
from omni_core.media.images import is_image, read_image, read_mask, read_with_transparency
from omni_core.options.diffusion import DiffusionOptions
from omni_core.options.media_arguments import RATE_ARGUMENTS
from omni_core.options.signature import options_from_signature
from omni_core.plugin.errors import unknown
from omni_core.stages.diffusion import traits
from omni_core.stages.diffusion.control import take_control_pictures
from omni_core.stages.diffusion.ip_adapter import ip_adapter_arguments
from omni_core.stages.diffusion.modalities import (
    output_kind,
    sound_input,
    video_arguments,
    video_input,
)
from omni_core.stages.diffusion.outputs import DEFAULT_FPS
from omni_core.stages.diffusion.signature import denoiser_config, native_size, parameters_of
from omni_core.stages.diffusion.sizes import Canvas, check_sides, fit_pictures
from omni_core.stages.diffusion.sound_inputs import fit_sounds
from omni_core.stages.diffusion.stock_media import media_traits_of
from omni_core.stages.diffusion.video_inputs import Timeline, fit_videos, take_common_names

COUNT_ARGUMENTS = (
    "num_images_per_prompt",
    "num_videos_per_prompt",
    "num_waveforms_per_prompt",
    "batch_size",
)
"""The names by which pipelines ask how many samples to make."""
_SET_BY_THE_STAGE = frozenset(
    {*COUNT_ARGUMENTS, "prompt", "image", "generator", "output_type", "return_dict"}
)
_STAGE_OPTIONS = ("scheduler", "flow_shift", "lora", "partial_images", "ip_adapter_scale")
"""The options that the stage applies itself, rather than passing them to the pipeline."""
_PICTURE_SOURCES = (str, bytes, os.PathLike, Image.Image)


@dataclass(frozen=True)
class PipelineCall:
    """A PipelineCall is a request in the terms of the pipeline that will run it."""

    pipeline: Any
    arguments: dict[str, Any]
    canvas: Canvas | None
    """How the result lines up with an input picture or video, or None if it does not."""
    scheduler: Any = None
    """The scheduler that the request asks for, or None for the pipeline's."""
    fps: float = DEFAULT_FPS
    frames: int | None = None
    """How many frames the pipeline works on, if the request decides that."""
    kept_frames: int | None = None
    """How many frames are the result, if the pipeline may make more."""
    notices: Sequence[Notice] = ()
    """What was done to the request's inputs."""

    def sized(self, request: Request) -> Request:
        """Returns the request with the size that the pipeline will work at, for the memory plan."""
        options = dict(request.options)
        if self.frames is not None:
            options["num_frames"] = self.frames
        if self.canvas is None:
            return replace(request, options=options)
        enlargement = media_traits_of(self.pipeline).enlargement
        scale = 1 if enlargement is None else enlargement(self.arguments)
        options["width"], options["height"] = (round(side * scale) for side in self.canvas.size)
        return replace(request, options=options, input=None)


def options_model_of(pipeline: Any) -> type[DiffusionOptions]:
    """Returns the declaration of a pipeline's options, which is built from its signature."""
    pipeline_class: Any = type(pipeline)
    return options_from_signature(whole_call(pipeline_class), _SET_BY_THE_STAGE)


def pipeline_call(pipeline: Any, request: Request) -> PipelineCall:
    """Returns the keyword arguments with which a pipeline serves a request.

    Raises:
        InputError: The pipeline would fail on a part of the request, or would ignore it.
    """
    request, control_arguments = take_control_pictures(pipeline, request)
    parameters = parameters_of(pipeline)
    title = type(pipeline).__name__
    arguments = _option_arguments(pipeline, parameters, request)
    if "prompt" not in parameters:
        if request.prompt and request.upstream is None:  # Otherwise an earlier stage has read it.
            raise InputError(f"{title} takes no prompt. Leave it out, or empty.")
    elif request.prompt is not None:
        arguments["prompt"] = request.prompt
    elif "prompt_embeds" not in arguments:
        raise InputError(f"{title} needs a prompt. Give one.")
    for name in arguments.keys() & parameters.keys() - video_arguments(pipeline).keys():
        arguments[name] = _convert(parameters[name], arguments[name])
    for name, value in _input_arguments(pipeline, request.input).items():
        if name in arguments:
            raise InputError(f"The input is {title}'s `{name}`, which is given too. Give only one.")
        arguments[name] = value
    arguments |= control_arguments
    kind = output_kind(pipeline)
    input_name = None if request.input is None else media_input(pipeline, request.input)
    timeline = fit_videos(pipeline, arguments, input_name) if kind is Video else Timeline()
    canvas = timeline.canvas
    if canvas is None and not media_traits_of(pipeline).crops_own_picture:
        canvas = fit_pictures(pipeline, arguments)
    if kind is Audio:
        fit_sounds(pipeline, arguments, input_name)
    defaults = declared_defaults(type(pipeline), denoiser_config(pipeline), request.options)
    arguments = {**defaults, **arguments}
    _check_class_label(pipeline, arguments.get("class_labels"))
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"{title} needs {how_to_give(name)}.")
    if prepare := media_traits_of(pipeline).prepare:
        prepare(pipeline, arguments)
    values = {name: parameter.default for name, parameter in parameters.items()} | arguments
    _refuse_ineffective(values, request, traits.guidance_off_scale(pipeline))
    traits.check_ignored(pipeline, arguments)
    arguments |= ip_adapter_arguments(pipeline, arguments)
    rates = [timeline.fps, *map(values.get, RATE_ARGUMENTS)]
    return PipelineCall(
        pipeline,
        arguments,
        canvas,
        fps=next((rate for rate in rates if isinstance(rate, int | float)), DEFAULT_FPS),
        frames=timeline.frames,
        kept_frames=timeline.kept_frames,
        notices=timeline.notices,
    )


def picture_inputs(pipeline: Any) -> list[str]:
    """Returns the names of the arguments that could take a request's input, best first."""
    names = ("image", "control_image", "cond_image", "images")
    return [name for name in names if name in parameters_of(pipeline)]


def media_input(pipeline: Any, request_input: object, takes_pictures: bool = False) -> str | None:
    """Returns the argument that takes a request's input as a video or a sound, if any does.

    A picture is left to the pipeline's argument for one, or to a sibling that `takes_pictures`.
    """
    if output_kind(pipeline) is Audio:
        return sound_input(pipeline)
    name = video_input(pipeline)
    if name is None:
        return None
    first = first_input(request_input)
    are_frames = isinstance(request_input, list | tuple) and len(request_input) > 1
    if are_frames or not is_image(first):
        return name
    if takes_pictures or picture_inputs(pipeline):
        return None
    may_be_still = video_arguments(pipeline)[name].role != "aligned"
    return name if may_be_still or is_animation(first) else None


def first_input(request_input: object) -> object:
    """Returns a request's input, or the first of several."""
    if isinstance(request_input, list | tuple) and request_input:
        return request_input[0]
    return request_input


def how_to_give(name: str) -> str:
    """Returns the words with which an error asks the user for one of a pipeline's arguments."""
    inputs = {"image": "an input picture", "video": "an input video", "audio": "an input sound"}
    return inputs.get(name, f"the option `{name}`")


def _option_arguments(
    pipeline: Any, parameters: dict[str, inspect.Parameter], request: Request
) -> dict[str, Any]:
    """Checks a request's options, and returns those that go to the pipeline."""
    arguments = {
        name: value for name, value in request.options.items() if name not in _STAGE_OPTIONS
    }
    # Image-to-image keeps its input's size, so the input is brought to the one that is asked for.
    resizes = request.input is not None and "strength" in parameters and "width" not in parameters
    _check_dimensions(pipeline, parameters, arguments, resizes)
    supported = (parameters.keys() - _SET_BY_THE_STAGE) | {*_STAGE_OPTIONS, "size"}
    if resizes:
        supported |= {"width", "height"}
    if output_kind(pipeline) is Video:
        supported |= {"num_frames", "fps"}
        take_common_names(parameters, arguments)
    for name in arguments:
        if name not in supported:
            raise unknown(f"option for {type(pipeline).__name__}:", name, supported)
    options_model_of(pipeline).parse_known({**request.options, **arguments})
    return arguments


def _input_arguments(pipeline: Any, request_input: object) -> dict[str, Any]:
    if request_input is None:
        return {}
    if name := media_input(pipeline, request_input):
        return {name: request_input}
    keeps_alpha = declared_traits(type(pipeline)).reads_transparency
    read = read_with_transparency if keeps_alpha else read_image
    if picture_inputs(pipeline)[0] == "images":
        sources = request_input if isinstance(request_input, list | tuple) else [request_input]
        return {"images": [read(source) for source in sources]}
    if not isinstance(request_input, list | tuple) or len(request_input) <= 1:
        return {picture_inputs(pipeline)[0]: read(first_input(request_input))}
    if not traits.combines_pictures(pipeline):
        title = type(pipeline).__name__
        raise InputError(f"{title} cannot combine {len(request_input)} pictures. Send one.")
    return {"image": [read(source) for source in request_input]}


def _convert(parameter: inspect.Parameter, value: Any) -> Any:
    """Returns an option's value in the form that the pipeline takes."""
    if parameter.name.endswith("_images") and isinstance(value, _PICTURE_SOURCES):
        return [read_image(value)]
    if parameter.name.endswith(("_image", "_images")):
        read = read_mask if parameter.name == "mask_image" else read_image
        if isinstance(value, _PICTURE_SOURCES):
            return read(value)
        if isinstance(value, list | tuple):
            return [read(item) if isinstance(item, _PICTURE_SOURCES) else item for item in value]
    if parameter.name == "class_labels":  # Its length would set the batch, and so break the seeds.
        labels = value if isinstance(value, list) else [value]
        if len(labels) != 1:
            raise InputError("Give one class label, and use `n` for more samples of it.")
        return labels if "list" in str(parameter.annotation).lower() else value
    return value


def _check_class_label(pipeline: Any, labels: Any) -> None:
    """Refuses a label past the end of its table, which on an accelerator breaks the process."""
    count = denoiser_config(pipeline).get("num_embeds_ada_norm")
    label = labels[0] if isinstance(labels, list) else labels
    if count and isinstance(label, int | float) and not 0 <= label <= count:
        raise InputError(f"`class_labels` must be from 0 to {count - 1}, not {label}.")


def _refuse_ineffective(values: dict[str, Any], request: Request, guides_above: int) -> None:
    """Refuses what the pipeline would accept and then ignore."""
    scale = "true_cfg_scale" if "true_cfg_scale" in values else "guidance_scale"
    is_unguided = isinstance(values.get(scale), int | float) and values[scale] <= guides_above
    if is_unguided and str(request.options.get("negative_prompt", "")).strip():
        raise InputError(
            f"A negative prompt has no effect unless `{scale}` is over {guides_above}. Raise it."
        )
    steps = values.get("num_inference_steps")
    # A modular pipeline has a `strength` even where it starts from text, and so ignores it.
    has_source = request.input is not None or "strength" in request.options
    strength = values.get("strength") if has_source else None
    if isinstance(steps, int) and isinstance(strength, int | float) and 0 <= steps * strength < 1:
        raise InputError(f"{steps} steps at a strength of {strength} leave none. Raise either.")


def _check_dimensions(
    pipeline: Any, parameters: dict[str, Any], arguments: dict[str, Any], resizes: bool
) -> None:
    """Checks the size, and removes it if the pipeline has only that one."""
    width, height = arguments.get("width"), arguments.get("height")
    if "width" in parameters or resizes:
        check_sides(pipeline, width, height)
    elif width or height:
        if "image" in parameters or "video" in parameters:
            title = type(pipeline).__name__
            raise InputError(f"{title} takes its size from its input. Leave the size out.")
        native = native_size(pipeline)
        if not native:
            raise InputError("This model has no choice of size. Leave the size out.")
        if (width or native[0], height or native[1]) != native:
            raise InputError(f"This model makes only {native[0]}x{native[1]}. Leave the size out.")
        arguments.pop("width", None)
        arguments.pop("height", None)
