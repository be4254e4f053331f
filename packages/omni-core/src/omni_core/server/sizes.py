"""Works out how large a picture or a video will be, so that it can be held to the limits."""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from omni_core.api import Tensors
from omni_core.options.checks import clean_options
from omni_core.server.abilities import Route, is_diffusion
from omni_core.server.errors import ApiError
from omni_core.server.service import Service
from omni_core.stages.diffusion.outputs import DEFAULT_FPS


def default_dimensions(route: Route) -> dict[str, Any]:
    """Returns the size, frames and frame rate of a request that gives none, where known."""
    diffusion_pools = [pool for pool in route if is_diffusion(pool)]
    last = diffusion_pools[-1] if diffusion_pools else route[-1]
    # Where a model is split into stages, an earlier one may be the one that decides the size.
    earlier = [pool for pool in diffusion_pools if pool.info.makes is Tensors]
    defaults: dict[str, Any] = {"fps": DEFAULT_FPS}
    for pool in (*earlier, last):
        defaults |= pool.info.effective.get("default_sampling_params", {})
        defaults |= clean_options(pool.config.values.get("default_sampling_params") or {})
    return defaults


def with_missing_side(options: Mapping[str, Any], picture: Image.Image | None) -> dict[str, Any]:
    """Returns the options with a missing side set from a picture's shape, as the stage sets it."""
    sides = dict(options)
    if picture is not None and "width" in options:
        sides.setdefault("height", options["width"] * picture.height // picture.width)
    elif picture is not None and "height" in options:
        sides["width"] = options["height"] * picture.width // picture.height
    return sides


def check_pixels(service: Service, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Holds the size that a request asks for to --max-pixels.

    A side that is left out comes from `defaults`, or else counts as equal to the other.
    """
    requested = [name for name in ("width", "height") if name in options]
    if not requested:
        return
    side = options[requested[0]]
    sides = {"width": side, "height": side, **defaults, **options}
    param = "size" if len(requested) == 2 else requested[0]
    service.check_limit("max_pixels", sides["width"] * sides["height"], param)


def check_video_pixels(service: Service, route: Route, options: Mapping[str, Any]) -> None:
    """Holds a video to --max-video-pixels: a size and a length that each fit may not together."""
    if not options.keys() & {"width", "height", "num_frames"}:
        return
    dimensions = default_dimensions(route) | dict(options)
    width = dimensions.get("width") or dimensions.get("height") or 1
    height = dimensions.get("height") or width
    pixels = width * height * (dimensions.get("num_frames") or 1)
    limit = service.settings.max_video_pixels
    if pixels > limit:
        raise ApiError(
            f"This video comes to {pixels} pixels, over this server's --max-video-pixels of "
            f"{limit}. Ask for a smaller size or fewer frames.",
            code="limit_exceeded",
            param="size",
        )
