"""Turns a request into one pipeline's keyword arguments. Each part is honoured or refused."""

import inspect
import math
import os
import re
from typing import Any

from PIL import Image

from omni_core.api import InputError, Request
from omni_core.media.images import read_image
from omni_core.planning.work import defaults_of
from omni_core.plugin.errors import unknown
from omni_core.stages import quirks
from omni_core.vae.geometry import check_frames, check_size, geometry_of

COUNT_ARGUMENTS = (
    "num_images_per_prompt",
    "num_videos_per_prompt",
    "num_waveforms_per_prompt",
    "batch_size",
)
_SET_BY_THE_STAGE = {*COUNT_ARGUMENTS, "prompt", "image", "generator", "output_type", "return_dict"}
_OURS = ("scheduler", "flow_shift", "lora")


def parameters_of(pipeline: Any) -> dict[str, inspect.Parameter]:
    found = inspect.signature(pipeline.__call__).parameters
    return {n: p for n, p in found.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def pipeline_arguments(pipeline: Any, request: Request) -> dict[str, Any]:
    parameters, title = parameters_of(pipeline), type(pipeline).__name__
    arguments: dict[str, Any] = {n: v for n, v in request.options.items() if n not in _OURS}
    if "num_frames" in parameters and "fps" not in parameters:
        fps = arguments.pop("fps", None)  # The file's frame rate, whatever the pipeline knows.
        if fps and "frame_rate" in parameters:
            arguments["frame_rate"] = fps
    # Image-to-image keeps its input's size, so the input is brought to the one that is asked for.
    resizes = request.input is not None and "strength" in parameters and "width" not in parameters
    _check_dimensions(pipeline, parameters, arguments, resizes)
    size: list[Any] = [arguments.pop(name, None) for name in ("width", "height") if resizes]
    if quirks.leaves_its_input_unresized(pipeline):
        size = [arguments.get("width"), arguments.get("height")]
    options = (parameters.keys() - _SET_BY_THE_STAGE) | {*_OURS, "size"}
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
        arguments[name] = _converted(parameters[name], value)
    if isinstance(request.input, list | tuple) and len(request.input) > 1:
        if not quirks.combines_pictures(pipeline):
            raise InputError(f"{title} cannot combine {len(request.input)} pictures. Send one.")
        arguments["image"] = list(map(read_image, request.input))
    elif request.input is not None:
        picture = first_picture(request.input)
        if any(size):
            sides = size[0] or picture.width, size[1] or picture.height
            picture = picture.resize(sides, Image.Resampling.LANCZOS)
        arguments[next(iter(picture_inputs(pipeline)))] = picture
    _check_label(pipeline, arguments.get("class_labels"))
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"{title} needs {how_to_give(name)}.")
    values = {name: p.default for name, p in parameters.items()} | arguments
    _check_effect(values, request, quirks.guides_above(pipeline))
    quirks.check_ignored(pipeline, arguments)
    return arguments


def picture_inputs(pipeline: Any) -> list[str]:
    """The arguments that could take the request's input, best first."""
    return [name for name in ("image", "control_image") if name in parameters_of(pipeline)]


def how_to_give(name: str) -> str:
    return "an input picture" if name == "image" else f"the option `{name}`"


def _converted(parameter: inspect.Parameter, value: Any) -> Any:
    name = parameter.name
    if name.endswith("_image") and isinstance(value, str | os.PathLike | Image.Image):
        return read_image(value)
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


def default_options(pipeline: Any) -> dict[str, Any]:
    """The size, frames and frame rate that it makes unless asked, as far as it says."""
    stated = defaults_of(type(pipeline))
    stated["fps"] = stated.get("fps", stated.get("frame_rate"))
    side = getattr(pipeline, "default_sample_size", None)
    usual = [side * geometry_of(pipeline).spatial] * 2 if isinstance(side, int) else ()
    found = dict(zip(("width", "height"), native_size(pipeline) or usual, strict=False))
    names = ("width", "height", "num_frames", "fps")
    return found | {n: stated[n] for n in names if isinstance(stated.get(n), int | float)}


def denoiser_config(pipeline: Any) -> Any:
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    return getattr(denoiser, "config", {})


def native_size(pipeline: Any) -> tuple[int, int] | None:
    """The width and height that the denoiser was trained for, if it says."""
    size = denoiser_config(pipeline).get("sample_size")
    if not size:
        return None
    vae = getattr(getattr(pipeline, "vae", None), "config", {})
    scale = max(geometry_of(pipeline).spatial, 2 ** (len(vae.get("block_out_channels", [1])) - 1))
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    return width * scale, height * scale


def _check_dimensions(
    pipeline: Any, parameters: dict[str, Any], arguments: dict[str, Any], resizes: bool
) -> None:
    geometry, title = geometry_of(pipeline), type(pipeline).__name__
    width, height = arguments.get("width"), arguments.get("height")
    if "width" in parameters or resizes:
        patch = denoiser_config(pipeline).get("patch_size") or 1
        processor = getattr(getattr(pipeline, "image_processor", None), "config", {})
        packed = (processor.get("vae_scale_factor") or 1) // geometry.spatial or 1
        patch = math.lcm(patch if isinstance(patch, int) else patch[-1], packed)
        check_size(geometry, patch, width, height)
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
