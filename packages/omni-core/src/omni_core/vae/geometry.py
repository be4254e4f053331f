"""Reads a pipeline's VAE geometry, and refuses sizes that it would silently round."""

import math
from typing import Any

from omni_core.api import InputError, VaeGeometry


def geometry_of(pipeline: Any) -> VaeGeometry:
    def factor(*names: str) -> int:
        values = (getattr(pipeline, name, None) for name in names)
        return next((value for value in values if isinstance(value, int)), 1)

    return VaeGeometry(
        spatial=factor(
            "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor"
        ),
        temporal=factor("vae_scale_factor_temporal", "vae_temporal_compression_ratio"),
    )


def check_size(geometry: VaeGeometry, patch: int, width: int | None, height: int | None) -> None:
    """`patch` is how many latents a side of the denoiser's token covers."""
    step = geometry.spatial * patch
    for name, side in (("width", width), ("height", height)):
        if side is not None and side % step:
            near = {max(step, side // step * step), math.ceil(side / step) * step}
            raise InputError(
                f"This model cannot make a {name} of {side}: sides are multiples of {step}. "
                f"Try {' or '.join(map(str, sorted(near)))}."
            )


def check_frames(geometry: VaeGeometry, frames: int) -> None:
    fewer = geometry.frames(geometry.latent_frames(frames))
    if fewer != frames:
        raise InputError(
            f"This model cannot make {frames} frames: it makes {geometry.temporal}n + 1. "
            f"Try {fewer} or {fewer + geometry.temporal}."
        )
