"""Gives a pipeline's IP-Adapters their pictures and scales for one request."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from omni_core.api import InputError
from omni_core.config.adapters import IpAdapter, with_ip_adapter_scales
from omni_core.integrations.ip_adapters import (
    IpAdapterScales,
    ProcessorScales,
    denoiser_of,
    input_width,
    projections_of,
)
from omni_core.internals.ip_adapters import takes_one_ip_adapter
from omni_core.internals.torch_modules import unwrapped
from omni_core.stages.diffusion.signature import parameters_of

SCALE = "ip_adapter_scale"
_PICTURE = "ip_adapter_image"
_NEGATIVE_PICTURE = "negative_ip_adapter_image"
_INPUTS = (_PICTURE, f"{_PICTURE}_embeds", _NEGATIVE_PICTURE, f"{_NEGATIVE_PICTURE}_embeds")


def ip_adapter_arguments(pipeline: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments that a pipeline's IP-Adapters need, given a request's options.

    Pictures must have been decoded. They come back grouped by adapter, as diffusers takes them.
    """
    denoiser = denoiser_of(pipeline)
    projections = projections_of(denoiser)
    given = [name for name in _INPUTS if options.get(name) is not None]
    if not projections:
        if given:
            raise _no_adapter(given[0])
        return {}
    is_single = takes_one_ip_adapter(unwrapped(denoiser))
    if given:
        pictures = [name for name in given if not name.endswith("_embeds")]
        if pictures and getattr(pipeline, "image_encoder", None) is None:
            raise InputError(
                f"`{pictures[0]}` needs an image encoder, which this pipeline lacks. Load its "
                "IP-Adapter with one."
            )
        return {x: _by_adapter(x, options[x], len(projections), is_single) for x in pictures}
    if is_single:  # Its denoiser runs without a picture.
        return {}
    return _blank_embeddings(pipeline, projections, denoiser.dtype)


class RequestScales:
    """RequestScales works out and sets the scales of a pipeline's IP-Adapters for each request."""

    def __init__(self, pipeline: Any, adapters: Sequence[IpAdapter]) -> None:
        """Without `adapters`, any that the pipeline came with keep their scales by default."""
        self._scales = IpAdapterScales(denoiser_of(pipeline))
        self._default = self._scales.current()
        if adapters:
            self._default = self._scales.expanded([adapter.scale for adapter in adapters])
        self.restore()

    def of(self, options: Mapping[str, Any]) -> ProcessorScales:
        """Returns the scales for a request. They are all zero if it has no picture."""
        count, requested = self._scales.adapter_count, options.get(SCALE)
        if count == 0:
            if requested is not None:
                raise _no_adapter(SCALE)
            return []
        if all(options.get(name) is None for name in _INPUTS):
            if requested is not None:
                raise InputError(f"`{SCALE}` has no effect without `{_PICTURE}`. Give a picture.")
            return self._scales.expanded([0.0] * count)
        if requested is None:
            return self._default
        adapters = with_ip_adapter_scales([IpAdapter("")] * count, requested)
        return self._scales.expanded([adapter.scale for adapter in adapters])

    def apply(self, options: Mapping[str, Any]) -> None:
        """Sets a request's scales, which stay until the next request's."""
        self._scales.set(self.of(options))

    def restore(self) -> None:
        """Sets the default scales."""
        self._scales.set(self._default)


def _no_adapter(option: str) -> InputError:
    return InputError(
        f"`{option}` needs an IP-Adapter, and none is loaded. Load the model with --ip-adapter "
        "FILE (ip_adapter=), or leave the option out."
    )


def _by_adapter(name: str, value: Any, count: int, is_single: bool) -> Any:
    """Gives one picture to every adapter, several to a lone adapter, or one to each."""
    pictures = list(value) if isinstance(value, list | tuple) else [value]
    if len(pictures) == 1:
        return pictures[0] if is_single else pictures * count
    if pictures and count == 1 and not is_single:
        return [pictures]
    if len(pictures) != count:
        remedy = "Give one" if count == 1 else "Give one for all, or one for each"
        raise InputError(
            f"`{name}` has {len(pictures)} pictures for {count} IP-Adapters. {remedy}."
        )
    return pictures


def _blank_embeddings(
    pipeline: Any, projections: Sequence[torch.nn.Module], dtype: torch.dtype
) -> dict[str, Any]:
    """Returns embeddings for adapters that are at scale 0, since the denoiser cannot go without."""
    parameters = parameters_of(pipeline)
    names = [name for name in _INPUTS if name.endswith("_embeds") and name in parameters]
    if not names:
        raise InputError(
            f"This request needs {type(pipeline).__name__}, which cannot run with an IP-Adapter "
            "loaded. Load the model without `ip_adapter`."
        )
    # A UNet's pipeline takes both guidance branches as two rows of one tensor.
    rows = 2 if hasattr(pipeline, "unet") else 1
    blanks = [torch.zeros(rows, 1, 1, input_width(layer), dtype=dtype) for layer in projections]
    return dict.fromkeys(names, blanks)
