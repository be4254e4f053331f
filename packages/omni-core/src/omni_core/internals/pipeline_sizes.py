"""Foresees the size that a stock pipeline will put in place of the one that it is given.

diffusers logs a warning at most, so without this the change would show only after the whole run.
"""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from omni_core.internals import pipeline_source
from omni_core.internals.pipeline_traits import declared_traits

Size = tuple[int, int]
_Values = Mapping[str, Any]

_CASCADE_STEP = 128  # Its prior's latents are 42.67 pixels wide, so three make a whole number.


def made_size(pipeline: Any, values: _Values) -> Size:
    """Returns the size of the result. `values` has every argument, with a `width` and `height`."""
    rule = declared_traits(pipeline.__class__).made_size
    name = pipeline.__class__.__name__
    rule = rule or next((_RULES[key] for key in _RULES if re.fullmatch(key, name)), None)
    return (values["width"], values["height"]) if rule is None else rule(pipeline, values)


def side_multiple(pipeline: Any) -> int:
    """Returns the multiple that it rounds sides to, if its decoder is no VAE, and otherwise 1."""
    if hasattr(pipeline, "vqgan"):
        return _CASCADE_STEP
    if not hasattr(pipeline, "movq"):
        return 1
    scale = _scale_of(pipeline.movq)
    return scale if "Img2Img" in pipeline.__class__.__name__ else scale**2


def swaps_sides(pipeline: Any) -> bool:
    """Returns whether it, or the decoder of a combined one, takes its width for its height."""
    return pipeline_source.swaps_sides(getattr(pipeline, "decoder_pipe", pipeline).__class__)


def _scale_of(autoencoder: Any) -> int:
    return int(2 ** (len(autoencoder.config.block_out_channels) - 1))


def _nearest_in_shape(sizes: list[Size], width: int, height: int) -> Size:
    return min(sizes, key=lambda size: abs(size[0] / size[1] - width / height))


def _of_max_area(pipeline: Any, values: _Values) -> Size:
    ratio = values["width"] / values["height"]
    step = 2 * pipeline.vae_scale_factor
    width = round((values["max_area"] * ratio) ** 0.5)
    height = round((values["max_area"] / ratio) ** 0.5)
    return width // step * step, height // step * step


def _of_resized_input(pipeline: Any, values: _Values) -> Size:
    size: Size = getattr(values["image"], "size", None)  # type: ignore[assignment]
    if not isinstance(size, tuple):
        return values["width"], values["height"]
    if not values["_auto_resize"]:
        return size
    return _nearest_in_shape(list(pipeline_source.trained_sizes(pipeline.__class__)), *size)


def _of_resolutions(pipeline: Any, values: _Values) -> Size:
    asked = values["width"], values["height"]
    sizes = pipeline.resolutions
    return asked if asked in sizes else _nearest_in_shape(sizes, *asked)


def _of_standard_shapes(pipeline: Any, values: _Values) -> Size:
    module = sys.modules[pipeline.__call__.__module__]
    width, height = values["width"], values["height"]
    if values["use_resolution_binning"] and (height, width) not in module.SUPPORTED_SHAPE:
        width, height = module.map_to_standard_shapes(width, height)
    return int(width), int(height)


def _of_buckets(pipeline: Any, values: _Values) -> Size:
    processor = pipeline.vae_image_processor
    height, width = processor.get_default_height_width(None, values["height"], values["width"])
    return width, height


def _square(pipeline: Any, values: _Values) -> Size:
    """Is for a pipeline that swaps its sides in one place and not in another."""
    side = min(values["width"], values["height"])
    return side, side


def _of_assumed_vae(pipeline: Any, values: _Values) -> Size:
    """Is for a pipeline that never asks its VAE for its scale."""
    assumed, scale = pipeline.vae_scale_factor, _scale_of(pipeline.vae)
    return values["width"] // assumed * scale, values["height"] // assumed * scale


_RULES: Mapping[str, Callable[[Any, _Values], Size]] = {
    "FluxKontext(Modular)?Pipeline": _of_max_area,
    "FluxKontextInpaintPipeline": _of_resized_input,
    "HunyuanDiT.*Pipeline": _of_standard_shapes,
    "JoyImageEditPipeline": _of_buckets,
    "KandinskyImg2Img(Combined)?Pipeline": _square,
    "Kandinsky5[TI]2IPipeline": _of_resolutions,
    "Lumina2?Pipeline": _of_assumed_vae,
}
