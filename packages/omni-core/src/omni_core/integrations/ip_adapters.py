"""Finds the IP-Adapters that diffusers has loaded into a denoiser, and sets their scales."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from omni_core.api import InputError
from omni_core.config.adapters import IpAdapterScale
from omni_core.internals.ip_adapters import takes_one_ip_adapter
from omni_core.internals.torch_modules import unwrapped

_DENOISERS = ("unet", "transformer")
_UNET_ATTENTION = re.compile(r"(down|mid|up)_block(?:s\.(\d+))?\.attentions\.(\d+)\.")

ProcessorScales = list[Any]
"""The `scale` of each of a denoiser's IP-Adapter processors, in the form that it has there."""


def denoiser_name(models: Mapping[str, object]) -> str | None:
    """Returns which of a pipeline's models would take an IP-Adapter."""
    return next((name for name in _DENOISERS if models.get(name) is not None), None)


def denoiser_of(pipeline: Any) -> Any:
    """Returns the model that would take a pipeline's IP-Adapter, or None."""
    models = {name: getattr(pipeline, name, None) for name in _DENOISERS}
    return models.get(denoiser_name(models) or "")


def projections_of(denoiser: Any) -> list[nn.Module]:
    """Returns the layer that reads the picture's embedding, for each of a denoiser's adapters."""
    if not isinstance(denoiser, nn.Module):
        return []
    model = unwrapped(denoiser)
    if takes_one_ip_adapter(model):
        projection = getattr(model, "image_proj", None)
        return [] if projection is None else [projection]
    return list(getattr(getattr(model, "encoder_hid_proj", None), "image_projection_layers", ()))


def input_width(projection: nn.Module) -> int:
    """Returns the width of the embeddings that an adapter's projection reads."""
    return next(layer for layer in projection.modules() if isinstance(layer, nn.Linear)).in_features


class IpAdapterScales:
    """IpAdapterScales reads and sets how strongly each attention layer follows each adapter."""

    def __init__(self, denoiser: Any) -> None:
        self.adapter_count = len(projections_of(denoiser))
        model: Any = unwrapped(denoiser) if self.adapter_count else None
        self._is_single = takes_one_ip_adapter(model)
        processors = getattr(model, "attn_processors", {})
        self._processors = {name: x for name, x in processors.items() if hasattr(x, "to_k_ip")}

    def current(self) -> ProcessorScales:
        """Returns the scales that are set."""
        return [processor.scale for processor in self._processors.values()]

    def set(self, scales: ProcessorScales) -> None:
        """Sets the scales that `current` or `expanded` returned."""
        for processor, scale in zip(self._processors.values(), scales, strict=True):
            processor.scale = scale

    def expanded(self, scales: Sequence[IpAdapterScale]) -> ProcessorScales:
        """Returns each processor's scale, given each adapter's. It changes nothing.

        diffusers' own `set_ip_adapter_scale` needs a state_dict, which a quantized UNet lacks.
        """
        by_adapter = [self._by_processor(scale) for scale in scales]
        if not self._is_single:
            return [list(by_layer) for by_layer in zip(*by_adapter, strict=True)]
        if min(by_adapter[0]) < 0:  # The pipeline would take the adapter to be off.
            raise InputError("This model's IP-Adapter takes no negative scale. Give 0 or more.")
        return by_adapter[0]

    def _by_processor(self, scale: IpAdapterScale) -> list[float]:
        if not isinstance(scale, dict):
            return [scale] * len(self._processors)
        places = [_place_of(name) for name in self._processors]
        by_processor = [0.0] * len(places)
        for path, value in _leaves(scale):
            covered = [index for index, place in enumerate(places) if place[: len(path)] == path]
            if not covered:
                known = ", ".join(dict.fromkeys(".".join(place) for place in places if place))
                raise InputError(
                    f"The IP-Adapter's scale names {'.'.join(path):.100}, where this model has no "
                    f"attention. {f'It has: {known}.' if known else 'Give one number.'}"
                )
            for index in covered:
                by_processor[index] = value
        return by_processor


def _place_of(processor_name: str) -> tuple[str, ...]:
    """Returns the keys under which a scale by block names a UNet's attention layer."""
    match = _UNET_ATTENTION.match(processor_name)
    if match is None:
        return ()
    part, block, attention = match.groups()
    return (part, attention) if block is None else (part, f"block_{block}", attention)


def _leaves(scale: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], float]]:
    """Yields each number of a scale by block, with its keys. A list of one stands for them all."""
    if isinstance(scale, list) and len(scale) == 1:
        yield from _leaves(scale[0], path)
    elif isinstance(scale, dict | list):
        for key, value in scale.items() if isinstance(scale, dict) else enumerate(scale):
            yield from _leaves(value, (*path, str(key)))
    else:
        yield path, float(scale)
