"""Keeps an infinite value from being clamped into a plausible black or white pixel.

VAEs, pipelines and some schedulers clamp before we see a result. A NaN passes through any clamp,
so infinities are turned into NaNs where they arise, and the check of the result then finds them.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.vae.adapters import adapter_of

_LAST_LAYERS = ("conv_out", "conv_post")


def expose_infinities(pipeline: Any) -> None:
    """Hooks the end of each of the pipeline's decoders."""
    for component in pipeline.components.values():
        decoder = getattr(component, "decoder", None)
        if not isinstance(decoder, nn.Module) or adapter_of(component).watches_infinities:
            continue
        # The tiler goes through a VAE layer by layer, which a hook on the whole decoder forbids.
        last_layers = (getattr(decoder, name) for name in _LAST_LAYERS if hasattr(decoder, name))
        next(last_layers, decoder).register_forward_hook(_after_decoder)


def clamps_its_prediction(scheduler: Any) -> bool:
    """Returns whether a scheduler clamps or thresholds the sample that it predicts."""
    config = getattr(scheduler, "config", {})
    return bool(config.get("clip_sample") or config.get("thresholding"))


def exposing_infinities(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a scheduler's `step` so that it does not hide an infinite output of the denoiser."""

    @wraps(step)  # Pipelines read its signature.
    def exposing_step(model_output: Tensor, *args: Any, **kwargs: Any) -> Any:
        return step(_infinities_to_nan(model_output), *args, **kwargs)

    return exposing_step


def _after_decoder(module: nn.Module, inputs: object, output: Any) -> Any:
    return _infinities_to_nan(output) if isinstance(output, Tensor) else output


def _infinities_to_nan(values: Tensor) -> Tensor:
    return torch.nan_to_num(values, nan=math.nan, posinf=math.nan, neginf=math.nan)
