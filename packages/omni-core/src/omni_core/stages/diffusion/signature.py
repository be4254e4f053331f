"""Reads what a diffusers pipeline takes, and what it makes by default."""

import inspect
from typing import Any

from omni_core.api import Request
from omni_core.internals.pipeline_calls import whole_call
from omni_core.internals.pipeline_traits import declared_defaults
from omni_core.planning.work import defaults_of
from omni_core.vae.geometry import geometry_of


def parameters_of(pipeline: Any) -> dict[str, inspect.Parameter]:
    """Returns the named parameters of the `__call__` of a pipeline, or of its class."""
    is_class = isinstance(pipeline, type)
    pipeline_class: Any = pipeline if is_class else type(pipeline)
    signature = inspect.signature(whole_call(pipeline_class))
    return {
        name: parameter
        for name, parameter in list(signature.parameters.items())[0 if is_class else 1 :]
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def working_options(pipeline: Any, request: Request) -> dict[str, Any]:
    """Returns a request's options, with the pipeline's own size where the request has none."""
    return default_options(pipeline) | dict(request.options)


def default_options(pipeline: Any) -> dict[str, Any]:
    """Returns the size, frames and frame rate that a pipeline makes by default, where it says."""
    options: dict[str, Any] = {}
    size = native_size(pipeline)
    latent_side = getattr(pipeline, "default_sample_size", None)
    if size:
        options["width"], options["height"] = size
    elif isinstance(latent_side, int):
        options["width"] = options["height"] = latent_side * geometry_of(pipeline).spatial
    defaults = defaults_of(type(pipeline))
    defaults |= declared_defaults(type(pipeline), denoiser_config(pipeline), {})
    defaults["fps"] = defaults.get("fps", defaults.get("frame_rate"))
    for name in ("width", "height", "num_frames", "fps"):
        if isinstance(defaults.get(name), int | float):
            options[name] = defaults[name]
    return options


def denoiser_config(pipeline: Any) -> Any:
    """Returns the config of a pipeline's UNet or transformer, which is empty if it has neither."""
    denoiser = getattr(pipeline, "unet", None)
    if denoiser is None:  # A compiled model has no truth value.
        denoiser = getattr(pipeline, "transformer", None)
    return getattr(denoiser, "config", {})


def native_size(pipeline: Any) -> tuple[int, int] | None:
    """Returns the width and height that the denoiser was trained for, if it says."""
    size = denoiser_config(pipeline).get("sample_size")
    if not size:
        return None
    vae_config = getattr(getattr(pipeline, "vae", None), "config", {})
    halvings = len(vae_config.get("block_out_channels", [1])) - 1
    scale = max(geometry_of(pipeline).spatial, 2**halvings)
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    return width * scale, height * scale
