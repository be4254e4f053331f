"""Gives a request's pictures to a pipeline that has a ControlNet.

The input is the control picture, unless the option `control_image` gives that. The input is then
the picture to start from, and `mask_image` says where to repaint it.
"""

import inspect
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from PIL import Image

from omni_core.api import InputError, Request
from omni_core.checkpoints.controlnets import control_form
from omni_core.media.images import read_image, read_mask
from omni_core.stages.diffusion.signature import parameters_of

_CONTROL, _MASK, _CONTROL_MASK = "control_image", "mask_image", "control_mask"
_MODE = "control_mode"
_NUMBERS_FOR_EACH = (
    "controlnet_conditioning_scale",
    "control_guidance_start",
    "control_guidance_end",
)
_PICTURE_SOURCES = (str, bytes, os.PathLike, Image.Image)
_TASK_WORDS = {"Img2Img": "start from a picture", "Inpaint": "repaint a part of a picture"}


def takes_control_picture(pipeline: Any) -> bool:
    """Returns whether a pipeline has a ControlNet that reads a picture, and not a video."""
    parameters = parameters_of(pipeline)
    has_controlnet = getattr(pipeline, "controlnet", None) is not None
    return has_controlnet and (_CONTROL in parameters or "image" in parameters)


def control_class(pipeline: Any, request: Request) -> Any:
    """Returns the class that serves a request, which is the pipeline's own or a sibling's."""
    parameters = parameters_of(pipeline)
    if _CONTROL_MASK in parameters or _MASK in parameters:
        return type(pipeline)
    if _MASK in request.options:
        task = "Inpaint"
    elif _CONTROL in request.options and request.input is not None and not _edits(parameters):
        task = "Img2Img"
    else:
        return type(pipeline)
    form = control_form(type(pipeline), task, is_union="Union" in type(pipeline).__name__)
    if form is None or _CONTROL_MASK in parameters_of(form):  # That needs its own ControlNet.
        raise InputError(
            f"{type(pipeline).__name__} cannot {_TASK_WORDS[task]} with this ControlNet. Give only "
            "the control picture, as the input."
        )
    return form


def build_control_sibling(pipeline: Any, form: Any) -> Any:
    """Returns another of a pipeline's ControlNet classes, on the same models."""
    accepted = inspect.signature(form).parameters
    arguments = {**pipeline.config, **pipeline.components}
    try:
        return form(**{name: value for name, value in arguments.items() if name in accepted})
    except ValueError as error:
        raise InputError(f"{str(error).rstrip('.')}. Or give only the control picture.") from error


def take_control_pictures(pipeline: Any, request: Request) -> tuple[Request, dict[str, Any]]:
    """Returns the request without what concerns the ControlNet, and that as pipeline arguments."""
    if not takes_control_picture(pipeline):
        return request, {}
    parameters = parameters_of(pipeline)
    options: dict[str, Any] = dict(request.options)
    inputs = _listed(request.input)
    controls = _listed(options.pop(_CONTROL, None))
    arguments: dict[str, Any] = {}
    if _edits(parameters):
        if len(inputs) != 1 or not controls:
            raise InputError(
                "To edit a picture with a ControlNet, give that one picture as the input, and the "
                f"control picture as the option `{_CONTROL}`."
            )
        arguments["image"] = _read(inputs[0])
    elif inputs and controls:
        raise InputError(f"Give the picture as the input or as `{_CONTROL}`, and not as both.")
    pictures = [_read(source) for source in controls or inputs]
    nets = _nets_for(pipeline, len(pictures))
    if _MASK in parameters and _MASK not in options:
        raise InputError(f"{type(pipeline).__name__} repaints a picture. Give `{_MASK}` too.")
    if _CONTROL_MASK in parameters:
        arguments[_CONTROL_MASK] = _take_mask(options, pictures[0])

    takes_lists = hasattr(pipeline.controlnet, "nets") or len(pictures) > 1
    name = _CONTROL if _CONTROL in parameters else "image"
    arguments[name] = pictures if takes_lists else pictures[0]
    for name in [name for name in _NUMBERS_FOR_EACH if name in parameters]:
        numbers = _for_each(name, options.pop(name, parameters[name].default), len(nets))
        if not all(isinstance(number, int | float) for number in numbers):
            raise InputError(f"`{name}` must be a number, or a list with one for each picture.")
        # The pipelines refuse a whole number, such as the 1 of `--option NAME=1`.
        arguments[name] = [float(each) for each in numbers] if takes_lists else float(numbers[0])
    if _MODE in parameters:
        modes = _checked_modes(nets, options.pop(_MODE, None))
        arguments[_MODE] = modes if takes_lists else modes[0]
    return replace(request, input=None, options=options), arguments


def _edits(parameters: Mapping[str, Any]) -> bool:
    """Returns whether a pipeline takes a picture to start from, besides the control picture."""
    return "image" in parameters and _CONTROL in parameters


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _read(source: Any) -> Any:
    return read_image(source) if isinstance(source, _PICTURE_SOURCES) else source


def _nets_for(pipeline: Any, count: int) -> list[Any]:
    """Returns the ControlNet that reads each of `count` control pictures, or refuses that many."""
    if count == 0:
        raise InputError("This model has a ControlNet. Give its control picture as the input.")
    controlnet = pipeline.controlnet
    nets = list(getattr(controlnet, "nets", [controlnet]))
    # A union model reads several itself, or does so as the only one in a container.
    is_union = "num_control_type" in nets[0].config
    if len(nets) == 1 and is_union != hasattr(controlnet, "nets"):
        nets *= count
    if len(nets) != count:
        raise InputError(
            f"There are {count} control pictures, and the model has {len(nets)} ControlNets. Give "
            "one picture for each, in their order."
        )
    return nets


def _take_mask(options: dict[str, Any], picture: Any) -> Any:
    """Returns the mask of a ControlNet that was made for inpainting, under either of its names."""
    masks = [options.pop(name) for name in (_MASK, _CONTROL_MASK) if name in options]
    if len(masks) != 1:
        raise InputError(f"This ControlNet repaints a picture. Give one mask, as `{_MASK}`.")
    if not isinstance(masks[0], _PICTURE_SOURCES):
        return masks[0]
    mask = read_mask(masks[0])
    # A mask covers its whole picture, so cropping it alone would move what is repainted.
    return mask.resize(picture.size) if isinstance(picture, Image.Image) else mask


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InputError(
            f"`{name}` has {len(value)} values for {count} control pictures. Give one for each, or "
            "a single number."
        )
    return list(value)


def _checked_modes(nets: list[Any], value: Any) -> list[int | None]:
    """Refuses a mode past the end of its table, which on an accelerator breaks the process."""
    modes = _for_each(_MODE, value, len(nets))
    counts = [net.config.get("num_control_type") or net.config.get("num_mode") for net in nets]
    if value is not None and not any(counts):
        raise InputError(f"This ControlNet has no modes, so `{_MODE}` has no effect. Leave it out.")
    for mode, count in zip(modes, counts, strict=True):
        if count and not (type(mode) is int and 0 <= mode < count):
            raise InputError(
                f"A union ControlNet must be told what its picture shows. Give `{_MODE}`, from 0 "
                f"to {count - 1}, as its model card lists them."
            )
    return [mode if count else None for mode, count in zip(modes, counts, strict=True)]
