"""Reads a pipeline's VAE geometry, and refuses sizes that it would silently round."""

import math
from typing import Any

from omni_core.api import InputError, VaeGeometry

# Pipelines name the same ratio in several ways.
_SPATIAL_NAMES = (
    "vae_scale_factor_spatial",
    "vae_spatial_compression_ratio",
    "vae_spatial_scale_factor",
    "vae_scale_factor",
)
_TEMPORAL_NAMES = (
    "vae_scale_factor_temporal",
    "vae_temporal_compression_ratio",
    "vae_temporal_scale_factor",
)


def geometry_of(pipeline: Any) -> VaeGeometry:
    """Returns the ratios that a pipeline states, with 1 for any that it does not."""

    def ratio(names: tuple[str, ...]) -> int:
        values = (getattr(pipeline, name, None) for name in names)
        return next((value for value in values if isinstance(value, int)), 1)

    return VaeGeometry(spatial=ratio(_SPATIAL_NAMES), temporal=ratio(_TEMPORAL_NAMES))


def check_size(geometry: VaeGeometry, patch: int, width: int | None, height: int | None) -> None:
    """Refuses a side that is not a whole number of tokens, each `patch` latents wide."""
    step = geometry.spatial * patch
    for name, side in (("width", width), ("height", height)):
        if side is not None and side % step:
            nearest = {max(step, side // step * step), math.ceil(side / step) * step}
            raise InputError(
                f"This model cannot make a {name} of {side}: sides are multiples of {step}. "
                f"Try {' or '.join(map(str, sorted(nearest)))}."
            )


def check_frames(geometry: VaeGeometry, frames: int) -> None:
    """Refuses a number of frames that no number of latent frames decodes to."""
    rounded_down = geometry.frames(geometry.latent_frames(frames))
    if rounded_down != frames:
        raise InputError(
            f"This model cannot make {frames} frames: it makes {geometry.temporal}n + 1. "
            f"Try {rounded_down} or {rounded_down + geometry.temporal}."
        )
