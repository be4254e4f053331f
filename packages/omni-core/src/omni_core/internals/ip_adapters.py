"""Reaches the part of diffusers' IP-Adapter loader that works on a denoiser alone.

The public loader needs a whole pipeline and reads its files itself, so it can neither check an
adapter against a model that has no weights yet, nor refuse a pickle.
"""

import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor

IpAdapterTensors = dict[str, dict[str, Tensor]]
"""An adapter's tensors under `image_proj` and `ip_adapter`, as diffusers takes them."""


def takes_one_ip_adapter(denoiser: Any) -> bool:
    """Returns whether a denoiser's loader is Stable Diffusion 3's, which has one adapter only."""
    from diffusers.loaders import SD3Transformer2DLoadersMixin

    return isinstance(denoiser, SD3Transformer2DLoadersMixin)


def takes_ip_adapters(denoiser: Any) -> bool:
    """Returns whether diffusers can load an IP-Adapter into this model."""
    return hasattr(denoiser, "_load_ip_adapter_weights")


def load_ip_adapters(denoiser: Any, adapters: Sequence[IpAdapterTensors], strict: bool) -> None:
    """Gives a denoiser the adapters' attention processors and projections.

    With `strict`, the tensors must fit exactly, and are copied. Otherwise they are taken as is.
    """
    loaded = adapters[0] if takes_one_ip_adapter(denoiser) else list(adapters)
    logger = logging.getLogger("diffusers.models.modeling_utils")
    logger.addFilter(_is_not_about_casting)
    try:
        denoiser._load_ip_adapter_weights(loaded, low_cpu_mem_usage=not strict)
    finally:
        logger.removeFilter(_is_not_about_casting)


def _is_not_about_casting(record: logging.LogRecord) -> bool:
    """The loader casts a UNet to the dtype that it has, and diffusers warns of every cast."""
    return "should be kept in float32: []" not in record.getMessage()
