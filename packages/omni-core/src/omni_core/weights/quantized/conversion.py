"""Replaces a model's chosen layers by quantized ones, and frees each original as it goes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from omni_core.api import InputError, Platform, QuantizedWeight
from omni_core.config.quantization import Quantization
from omni_core.weights.memory.heap import trim
from omni_core.weights.memory.pages import release
from omni_core.weights.offload.host import file_buffers
from omni_core.weights.offload.weight import forget, materialize, ordinary_tensors, weight_of
from omni_core.weights.quantized.layers import QuantizedLinear
from omni_core.weights.quantized.methods import quantize
from omni_core.weights.quantized.selection import ChosenLayer, choose_layers


def check_model(skeleton: nn.Module, quantization: Quantization) -> None:
    """Refuses a setting that does not fit a model that stands alone, which needs no weights."""
    choose_layers(quantization, {type(skeleton).__name__: skeleton})


def quantize_model(
    model: nn.Module, quantization: Quantization, platform: Platform, dtype: torch.dtype
) -> None:
    """Quantizes a model that a stage has just loaded, and then makes its deferred casts.

    Its quantized layers will compute in `dtype`, whatever their weights were loaded in.
    """
    chosen = choose_layers(quantization, {type(model).__name__: model})
    quantize_layers(chosen, platform)
    for choice in chosen:
        placeholder = _layer_of(choice).weight
        placeholder.data = placeholder.data.to(dtype)
    for parameter in model.parameters():
        materialize(parameter)
        forget(parameter)


def quantize_layers(
    chosen: Sequence[ChosenLayer], platform: Platform, to_file: bool = False
) -> None:
    """Quantizes these layers, one at a time. A LoRA that was fused into one is left unmerged.

    Each stays on its device, though the arithmetic is done on the platform's.

    Args:
        to_file: Keep the results in a temporary file, for host weights that will be offloaded.
    """
    for choice in chosen:
        weight_of(_layer_of(choice).weight).check_unchanged()
    buffers = None
    if to_file:
        stand_ins = [_stand_in(choice).quantized for choice in chosen]
        buffers = file_buffers([t.nbytes for weight in stand_ins for t in weight.tensors.values()])
    with ordinary_tensors():
        for choice in chosen:
            _quantize_layer(choice, platform, buffers)
    trim()


@contextmanager
def as_if_quantized(chosen: Sequence[ChosenLayer]) -> Iterator[None]:
    """Puts meta layers of the quantized sizes in place for a while, so that a plan counts those."""
    originals = [_layer_of(choice) for choice in chosen]
    try:
        for choice in chosen:
            _put(choice, _stand_in(choice))
        yield
    finally:
        for choice, original in zip(chosen, originals, strict=True):
            _put(choice, original)


def _quantize_layer(
    choice: ChosenLayer, platform: Platform, buffers: Iterator[torch.Tensor] | None
) -> None:
    original = _layer_of(choice)
    weight = weight_of(original.weight)
    try:
        quantized = quantize(weight.base, choice.method, device=platform.device())
    except InputError as error:
        raise InputError(f"{choice.name} of {choice.component}: {error}") from None
    weight.release()
    quantized = quantized.to(original.weight.device)
    if buffers is not None:
        quantized = _copied_to(buffers, quantized)
    layer = QuantizedLinear(quantized, original.bias, original.weight.dtype)
    layer.lora = weight.edit
    _put(choice, layer.train(original.training))
    # A patched layer and a tracked parameter are in cycles, which would outlast the loop.
    forget(original.weight)
    del original.weight


def _copied_to(buffers: Iterator[torch.Tensor], weight: QuantizedWeight) -> QuantizedWeight:
    tensors = {}
    for name, tensor in weight.tensors.items():
        tensors[name] = next(buffers).view(tensor.dtype).view(tensor.shape).copy_(tensor)
        release(tensors[name])
    return QuantizedWeight(weight.format, weight.shape, tensors)


def _stand_in(choice: ChosenLayer) -> QuantizedLinear:
    original = _layer_of(choice)
    quantized = quantize(torch.empty(original.weight.shape, device="meta"), choice.method)
    return QuantizedLinear(quantized, original.bias, original.weight.dtype)


def _layer_of(choice: ChosenLayer) -> Any:
    return choice.model.get_submodule(choice.name)


def _put(choice: ChosenLayer, layer: nn.Module) -> None:
    parent, _, name = choice.name.rpartition(".")
    setattr(choice.model.get_submodule(parent), name, layer)
