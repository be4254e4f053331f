"""Turns a request into one pipeline's keyword arguments. Each part is honoured or refused."""

import inspect
import os
import re
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from omni_core.api import InputError, Request
from omni_core.media.images import read_image, read_mask
from omni_core.plugin.errors import unknown
from omni_core.stages.diffusion import traits
from omni_core.stages.diffusion.signature import denoiser_config, native_size, parameters_of
from omni_core.stages.diffusion.sizes import Canvas, check_sides, fit_pictures
from omni_core.vae.geometry import check_frames, geometry_of

COUNT_ARGUMENTS = (
    "num_images_per_prompt",
    "num_videos_per_prompt",
    "num_waveforms_per_prompt",
    "batch_size",
)
_SET_BY_THE_STAGE = {*COUNT_ARGUMENTS, "prompt", "image", "generator", "output_type", "return_dict"}
_OURS = ("scheduler", "flow_shift", "lora")
_PICTURE_SOURCES = (str, bytes, os.PathLike, Image.Image)


@dataclass(frozen=True)
class PipelineCall:
    """A request in the terms of the pipeline that will run it."""

    pipeline: Any
    arguments: dict[str, Any]
    canvas: Canvas | None
    """None unless the result lines up with an input picture."""
    scheduler: Any = None
    """None unless the request needs one of its own."""

    def sized(self, request: Request) -> Request:
        """The request with the size that the pipeline will work at, for the memory plan."""
        if self.canvas is None:
            return request
        width, height = self.canvas.size
        options = {**request.options, "width": width, "height": height}
        return replace(request, options=options, input=None)


def pipeline_call(pipeline: Any, request: Request) -> PipelineCall:
    parameters, title = parameters_of(pipeline), type(pipeline).__name__
    arguments: dict[str, Any] = {n: v for n, v in request.options.items() if n not in _OURS}
    if "num_frames" in parameters and "fps" not in parameters:
        fps = arguments.pop("fps", None)  # The file's frame rate, whatever the pipeline knows.
        if fps and "frame_rate" in parameters:
            arguments["frame_rate"] = fps
    # Image-to-image keeps its input's size, so the input is brought to the one that is asked for.
    resizes = request.input is not None and "strength" in parameters and "width" not in parameters
    _check_dimensions(pipeline, parameters, arguments, resizes)
    options = (parameters.keys() - _SET_BY_THE_STAGE) | {*_OURS, "size"}
    if resizes:
        options |= {"width", "height"}
    for name in arguments.keys() - options:
        raise unknown(f"option for {title}:", name, options)

    if "prompt" not in parameters:
        if request.prompt:
            raise InputError(f"{title} takes no prompt. Leave it out, or empty.")
    elif request.prompt is not None:
        arguments["prompt"] = request.prompt
    elif "prompt_embeds" not in arguments:
        raise InputError(f"{title} needs a prompt. Give one.")
    for name, value in arguments.items():
        if name in parameters:
            arguments[name] = _converted(parameters[name], value)
    if isinstance(request.input, list | tuple) and len(request.input) > 1:
        if not traits.combines_pictures(pipeline):
            raise InputError(f"{title} cannot combine {len(request.input)} pictures. Send one.")
        arguments["image"] = list(map(read_image, request.input))
    elif request.input is not None:
        arguments[next(iter(picture_inputs(pipeline)))] = first_picture(request.input)
    canvas = fit_pictures(pipeline, arguments)
    _check_label(pipeline, arguments.get("class_labels"))
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"{title} needs {how_to_give(name)}.")
    values = {name: p.default for name, p in parameters.items()} | arguments
    _check_effect(values, request, traits.guides_above(pipeline))
    traits.check_ignored(pipeline, arguments)
    return PipelineCall(pipeline, arguments, canvas)


def picture_inputs(pipeline: Any) -> list[str]:
    """The arguments that could take the request's input, best first."""
    return [name for name in ("image", "control_image") if name in parameters_of(pipeline)]


def how_to_give(name: str) -> str:
    return "an input picture" if name == "image" else f"the option `{name}`"


def _converted(parameter: inspect.Parameter, value: Any) -> Any:
    name = parameter.name
    if name.endswith("_image"):
        read = read_mask if name == "mask_image" else read_image
        if isinstance(value, _PICTURE_SOURCES):
            return read(value)
        if isinstance(value, list):
            return [read(item) if isinstance(item, _PICTURE_SOURCES) else item for item in value]
    if name == "class_labels":  # Its length would set the batch, and so break the seeds.
        labels = value if isinstance(value, list) else [value]
        if len(labels) != 1:
            raise InputError("Give one class label, and use `n` for more samples of it.")
        return labels if "list" in str(parameter.annotation).lower() else value
    typed = parameter.annotation is not parameter.empty and "Any" not in str(parameter.annotation)
    if isinstance(value, str) and typed and not re.search("str|Literal", str(parameter.annotation)):
        wanted = inspect.formatannotation(parameter.annotation)
        raise InputError(f"`{name}` takes {wanted}, not the text {value!r}.")
    return value


def _check_label(pipeline: Any, labels: Any) -> None:
    """On an accelerator, an index past the end of a table would break the whole process."""
    count = denoiser_config(pipeline).get("num_embeds_ada_norm")
    label = labels[0] if isinstance(labels, list) else labels
    if count and isinstance(label, int | float) and not 0 <= label <= count:
        raise InputError(f"`class_labels` must be from 0 to {count - 1}, not {label}.")


def _check_effect(values: dict[str, Any], request: Request, floor: int) -> None:
    """Refuses what the pipeline would accept and then ignore."""
    scale = "true_cfg_scale" if "true_cfg_scale" in values else "guidance_scale"
    unguided = isinstance(values.get(scale), int | float) and values[scale] <= floor
    if str(request.options.get("negative_prompt", "")).strip() and unguided:
        raise InputError(
            f"A negative prompt has no effect unless `{scale}` is over {floor}. Raise it."
        )
    steps, strength = values.get("num_inference_steps"), values.get("strength")
    if isinstance(steps, int) and isinstance(strength, int | float) and 0 <= steps * strength < 1:
        raise InputError(f"{steps} steps at a strength of {strength} leave none. Raise either.")


def _check_dimensions(
    pipeline: Any, parameters: dict[str, Any], arguments: dict[str, Any], resizes: bool
) -> None:
    geometry, title = geometry_of(pipeline), type(pipeline).__name__
    width, height = arguments.get("width"), arguments.get("height")
    if "width" in parameters or resizes:
        check_sides(pipeline, width, height)
    elif width or height:
        if "image" in parameters:
            raise InputError(f"{title} takes its size from its input. Leave the size out.")
        native = native_size(pipeline)
        if not native or (width or native[0], height or native[1]) != native:
            only = "makes only {}x{}".format(*native) if native else "has no choice of size"
            raise InputError(f"This model {only}. Leave the size out.")
        arguments.pop("width", None)
        arguments.pop("height", None)
    if "num_frames" in arguments and "num_frames" in parameters:
        check_frames(geometry, arguments["num_frames"])


def first_picture(given: object) -> Image.Image:
    return read_image(given[0] if isinstance(given, list | tuple) and given else given)
