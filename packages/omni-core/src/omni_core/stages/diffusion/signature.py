"""What a diffusers pipeline takes, and what it makes by default."""

import inspect
from typing import Any

from omni_core.planning.work import defaults_of
from omni_core.vae.geometry import geometry_of


def parameters_of(pipeline: Any) -> dict[str, inspect.Parameter]:
    found = inspect.signature(pipeline.__call__).parameters
    return {n: p for n, p in found.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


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
