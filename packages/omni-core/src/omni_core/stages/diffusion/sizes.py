"""Chooses the size of a result that starts from a picture, and fits the pictures to it.

Pipelines stretch whatever they are given to their width and height. So the size follows the
picture's shape unless one is asked for, and a picture of another shape is cropped beforehand.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from omni_core.api import InputError
from omni_core.internals import pipeline_sizes, pipeline_source
from omni_core.internals.pipeline_traits import declared_traits
from omni_core.media.images import fit_image
from omni_core.options.diffusion import MAX_SIDE
from omni_core.options.media_arguments import makes_video
from omni_core.stages.diffusion import traits
from omni_core.stages.diffusion.signature import default_options, denoiser_config, parameters_of
from omni_core.vae.geometry import check_size, geometry_of

Size = tuple[int, int]

_LEADING_ARGUMENTS = ("image", "control_image", "video", "control_video")
"""The arguments whose picture may give the result its shape, best first."""
_ALIGNED_ARGUMENTS = (*_LEADING_ARGUMENTS, "mask_image", "mask", "control_mask", "last_image")
"""The arguments whose pictures line up with the result. An IP-Adapter's, say, only informs it."""
_SMALL_AREA = 512 * 512  # No model is slow at this size.
_LARGE_AREA = 2048 * 2048  # Less than a phone's photo, and more than any model was trained for.
_DEFAULT_AREA = 1024 * 1024  # For a pipeline that states no size.
_SAFE_STEP = 64  # For a pipeline that does not state its VAE's scale.


@dataclass(frozen=True)
class Canvas:
    """A Canvas is the size that a pipeline works at, and the part of it that is the result."""

    size: Size
    kept: Size
    """The result's size. It is smaller if the picture was padded at the right and bottom."""

    def trim(self, image: Image.Image) -> Image.Image:
        """Takes the padding off a result, which an upscaler will have enlarged."""
        if self.kept == self.size:
            return image
        scale = image.width / self.size[0]
        return image.crop((0, 0, round(self.kept[0] * scale), round(self.kept[1] * scale)))


def side_step(pipeline: Any) -> int:
    """Returns the number that the sides of its results are multiples of."""
    spatial = geometry_of(pipeline).spatial
    patch = denoiser_config(pipeline).get("patch_size") or 1
    processor = getattr(getattr(pipeline, "image_processor", None), "config", {})
    patch_step = spatial * (patch if isinstance(patch, int) else patch[-1])
    processor_step = spatial * max((processor.get("vae_scale_factor") or 1) // spatial, 1)
    adapter_step = getattr(getattr(pipeline, "adapter", None), "downscale_factor", 1)
    declared_step = declared_traits(pipeline.__class__).side_multiple or 1
    decoder_step = pipeline_sizes.side_multiple(pipeline)
    return math.lcm(patch_step, processor_step, adapter_step, declared_step, decoder_step)


def check_sides(pipeline: Any, width: int | None, height: int | None) -> None:
    """Refuses a width or a height that the pipeline would round."""
    geometry = geometry_of(pipeline)
    check_size(geometry, side_step(pipeline) // geometry.spatial, width, height)


def fit_pictures(pipeline: Any, arguments: dict[str, Any]) -> Canvas | None:
    """Sets the size in `arguments`, and replaces their pictures with ones that need no stretching.

    Returns the canvas, or None if no picture lines up with the result.
    """
    asked = {name: value for name, value in arguments.items() if name in ("width", "height")}
    picture = _leading_picture(arguments)
    canvas = None
    if picture is not None and _aligns_input(pipeline):
        canvas = _align_pictures(pipeline, arguments, picture)
    check_made_size(pipeline, arguments, asked)
    if canvas is not None and pipeline_sizes.swaps_sides(pipeline):
        arguments["height"], arguments["width"] = canvas.size
    return canvas


def check_made_size(pipeline: Any, arguments: dict[str, Any], asked: Mapping[str, int]) -> None:
    """Refuses a size that the pipeline would replace. `asked` has the sides that were asked for.

    For one that scales its size to `max_area`, it first puts that size's area in `arguments`.
    """
    parameters = parameters_of(pipeline)
    if not asked or "width" not in parameters:
        return
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    values = {**defaults, **default_options(pipeline), **arguments}
    if not (values["width"] and values["height"]):
        return
    if "max_area" in parameters:
        values["max_area"] = arguments.setdefault("max_area", values["width"] * values["height"])
    width, height = pipeline_sizes.made_size(pipeline, values)
    if (asked.get("width", width), asked.get("height", height)) == (width, height):
        return
    remedy = "Leave the size out"
    if pipeline_sizes.made_size(pipeline, {**values, "width": width, "height": height}) == (
        width,
        height,
    ):
        remedy = "Ask for that size"
    if values.get("use_resolution_binning"):
        remedy += ", or set `use_resolution_binning` to false"
    raise InputError(
        f"This model would make {width}x{height} in place of {values['width']}x{values['height']}. "
        f"{remedy}."
    )


def _align_pictures(pipeline: Any, arguments: dict[str, Any], picture: Image.Image) -> Canvas:
    """Chooses the canvas for the leading `picture`, and fits the arguments to it."""
    parameters = parameters_of(pipeline)
    width = arguments.pop("width", None)
    height = arguments.pop("height", None)
    asked_size = _asked_size(pipeline, picture, width, height)
    trained_sizes = traits.trained_sizes(pipeline)
    if trained_sizes:
        # The pipeline brings its input to the nearest of these, whatever size it is to make.
        nearest = min(trained_sizes, key=lambda size: abs(size[0] / size[1] - _ratio(picture)))
        input_canvas = Canvas(nearest, nearest)
        canvas = Canvas(asked_size, asked_size) if asked_size else input_canvas
        if "max_area" in parameters:
            arguments.setdefault("max_area", math.prod(canvas.size))
    elif asked_size:
        canvas = input_canvas = Canvas(asked_size, asked_size)
    else:
        canvas = input_canvas = _default_canvas(pipeline, picture, not _makes_video(pipeline))
    mask = arguments.get("mask_image")
    if isinstance(mask, Image.Image) and _ratio(mask) != _ratio(picture):
        # A mask covers its whole picture, so cropping it alone would move what is repainted.
        arguments["mask_image"] = mask.resize(picture.size)
    resizes = "width" in parameters and not declared_traits(pipeline.__class__).needs_resized_input
    for name in arguments.keys() & _ALIGNED_ARGUMENTS:
        arguments[name] = fit_to_canvas(arguments[name], input_canvas, resizes)
    if "width" in parameters:
        arguments["width"], arguments["height"] = canvas.size
    return canvas


def video_canvas(
    pipeline: Any, frame: Image.Image, width: int | None, height: int | None, keeps_size: bool
) -> Canvas:
    """Returns the canvas for an input video. One that `keeps_size` is sized as an edit is."""
    size = _asked_size(pipeline, frame, width, height)
    if size is None and (trained_sizes := traits.trained_sizes(pipeline)):
        size = min(trained_sizes, key=lambda size: abs(size[0] / size[1] - _ratio(frame)))
    return Canvas(size, size) if size else _default_canvas(pipeline, frame, keeps_size)


def own_canvas(pipeline: Any, picture: Image.Image) -> Canvas:
    """Returns the canvas that keeps a picture's size, padded to what the pipeline can make."""
    step = _rounding_step(pipeline)
    width, height = (math.ceil(side / step) * step for side in picture.size)
    return Canvas((width, height), picture.size)


def _aligns_input(pipeline: Any) -> bool:
    """Returns whether it brings its input to the result's shape.

    Editors that only look at a reference picture keep its shape themselves.
    """
    parameters = parameters_of(pipeline)
    if _makes_video(pipeline):
        return "width" in parameters
    if "original_image" in parameters:  # Its input is a small copy, and its mask is for this one.
        return False
    return bool(
        parameters.keys() & {"strength", "mask_image", "control_image"}
        or pipeline.components.keys() & {"controlnet", "adapter"}
        or pipeline_source.stretches_input(pipeline.__class__)
        or traits.trained_sizes(pipeline)
    )


def _makes_video(pipeline: Any) -> bool:
    return makes_video(parameters_of(pipeline))


def _asked_size(
    pipeline: Any, picture: Image.Image, width: int | None, height: int | None
) -> Size | None:
    """Returns the size that was asked for, if any. A missing side follows the picture's shape."""
    step = _rounding_step(pipeline)
    if width and not height:
        height = max(round(width / _ratio(picture) / step), 1) * step
    elif height and not width:
        width = max(round(height * _ratio(picture) / step), 1) * step
    if not (width and height):
        return None
    if max(width, height) > MAX_SIDE:
        raise InputError(
            f"In the picture's shape, that size comes to {width}x{height}, and a side may have "
            f"{MAX_SIDE} pixels. Give both `width` and `height`."
        )
    return width, height


def _default_canvas(pipeline: Any, picture: Image.Image, keeps_size: bool) -> Canvas:
    """Returns the canvas for a request that names no size.

    An edit keeps its picture's size. A video has the model's area, in the picture's shape.
    """
    step = _rounding_step(pipeline)
    defaults = default_options(pipeline)
    area = defaults.get("width", 0) * defaults.get("height", 0) or _trained_area(pipeline)
    is_too_large = picture.width * picture.height > _max_unscaled_area(pipeline, area)
    if is_too_large or not keeps_size:
        size = _size_of_area(area, _ratio(picture), step)
        return Canvas(size, size)
    return own_canvas(pipeline, picture)


def _max_unscaled_area(pipeline: Any, trained_area: int) -> float:
    """Returns the area past which a picture is scaled down.

    Far beyond the size that it was trained for, a model is slow and its results are poor.
    """
    if pipeline_source.has_default_size(pipeline.__class__):
        return max(2 * trained_area, _SMALL_AREA)
    if parameters_of(pipeline).keys() & {"width", "strength"}:
        return max(2 * trained_area, _LARGE_AREA)  # These are used to refine enlarged pictures.
    return math.inf  # It takes no size, so its user could not ask for the full one.


def _trained_area(pipeline: Any) -> int:
    config = denoiser_config(pipeline)
    latents = (config.get("sample_width") or 0) * (config.get("sample_height") or 0)
    return latents * geometry_of(pipeline).spatial ** 2 or _DEFAULT_AREA


def _size_of_area(area: int, ratio: float, step: int) -> Size:
    """Returns the size whose shape is nearest to `ratio`, with about `area` pixels and no more."""
    most_steps = max(min(area // step, MAX_SIDE) // step, 1)

    def multiples_around(side: float) -> list[int]:
        counts = math.floor(side / step), math.ceil(side / step)
        return [min(max(count, 1), most_steps) * step for count in counts]

    widths = multiples_around(math.sqrt(area * ratio))
    heights = multiples_around(math.sqrt(area / ratio))
    sizes = list(product(widths, heights))
    within = [size for size in sizes if size[0] * size[1] <= area] or sizes[:1]
    return min(within, key=lambda size: (abs(math.log(size[0] / size[1] / ratio)), -size[0]))


def _rounding_step(pipeline: Any) -> int:
    """Returns the multiple that omni rounds a side to, when it chooses that side itself."""
    step = side_step(pipeline)
    return _SAFE_STEP if step == 1 and "width" in parameters_of(pipeline) else step


def fit_to_canvas(value: Any, canvas: Canvas, pipeline_resizes: bool) -> Any:
    """Crops, scales and pads the pictures in an argument's value, as far as they need it."""
    if isinstance(value, list):
        return [fit_to_canvas(item, canvas, pipeline_resizes) for item in value]
    if not isinstance(value, Image.Image):
        return value
    width, height = canvas.size
    kept_width, kept_height = canvas.kept
    has_shape = value.width * height == value.height * width
    if has_shape and pipeline_resizes and canvas.kept == canvas.size:
        return value  # An image encoder may want the original's detail.
    fitted = fit_image(value, kept_width, kept_height)
    if canvas.kept == canvas.size:
        return fitted
    pixels = np.asarray(fitted)
    padding = [(0, height - kept_height), (0, width - kept_width), (0, 0)]
    return Image.fromarray(np.pad(pixels, padding[: pixels.ndim], mode="edge"))


def _leading_picture(arguments: dict[str, Any]) -> Image.Image | None:
    """Returns the picture that gives the result its shape, if the arguments have one."""
    for name in _LEADING_ARGUMENTS:
        value = arguments.get(name)
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, Image.Image):
                return item
    return None


def _ratio(picture: Image.Image) -> float:
    return picture.width / picture.height
