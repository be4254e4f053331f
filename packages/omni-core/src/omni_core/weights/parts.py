"""Cuts a model's parameters down to one rank's parts, for tensor parallelism.

The parts are ordinary parameters, so quantization, offload and kernels treat them as any others.
The model remembers its parts, since a LoRA is made for the whole and must be cut in the same way.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.api import QuantizedWeight
from omni_core.weights.memory.heap import trim
from omni_core.weights.memory.pages import release
from omni_core.weights.offload.host import file_buffers
from omni_core.weights.offload.weight import forget, ordinary_tensors, weight_of
from omni_core.weights.quantized.layers import QuantizedLinear
from omni_core.weights.quantized.slicing import slice_inputs, slice_outputs

_ATTRIBUTE = "_omni_parts"


@dataclass(frozen=True)
class Part:
    """A Part is some ranges of one dimension of a parameter, laid end to end."""

    whole_shape: tuple[int, ...]
    dim: int
    ranges: tuple[range, ...]
    is_zero: bool = False
    """Set for a bias that another rank adds to a sum, which must have it only once."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the part itself."""
        shape = list(self.whole_shape)
        shape[self.dim] = sum(map(len, self.ranges))
        return tuple(shape)

    def take(self, whole: Tensor) -> Tensor:
        """Returns a copy of this part of the parameter."""
        pieces = [whole.narrow(self.dim, kept.start, len(kept)) for kept in self.ranges]
        part = torch.cat(pieces, self.dim)
        return part.zero_() if self.is_zero else part


def parts_of(model: nn.Module) -> Mapping[str, Part]:
    """Returns the part that the model has of each parameter that was cut, by its name."""
    parts: Mapping[str, Part] = vars(model).get(_ATTRIBUTE, {})
    return parts


def keep_parts(model: nn.Module, parts: Mapping[str, Part], to_file: bool = False) -> None:
    """Replaces each named parameter by its part, and frees the whole, one at a time.

    It comes before LoRAs and offload. A cast that the loader has deferred stays deferred.

    Args:
        to_file: Keep the parts in a temporary file, for weights that will be offloaded.
    """
    layers = _by_layer(model, parts)
    buffers = None
    if to_file:
        buffers = file_buffers(
            [
                math.prod(part.shape) * weight_of(getattr(layer, name)).base.itemsize
                for layer, parts_by_name in layers.items()
                for name, part in parts_by_name.items()
                if not _is_quantized(layer, name)
            ]
        )
    with ordinary_tensors():
        for layer, parts_by_name in layers.items():
            wholes = set(layer.parameters())
            _cut_layer(layer, parts_by_name, buffers)
            for whole in wholes.difference(layer.parameters()):
                weight_of(whole).release()
                forget(whole)
    vars(model)[_ATTRIBUTE] = dict(parts)
    trim()


@contextmanager
def as_if_cut(model: nn.Module, parts: Mapping[str, Part]) -> Iterator[None]:
    """Puts meta layers of the parts' sizes in place for a while, so that a plan counts those."""
    layers = _by_layer(model, parts)
    paths = {layer: path for path, layer in model.named_modules() if layer in layers}
    try:
        for layer, parts_by_name in layers.items():
            stand_in = _meta_copy(layer)
            _cut_layer(stand_in, parts_by_name, None)
            model.set_submodule(paths[layer], stand_in)
        yield
    finally:
        for layer, path in paths.items():
            model.set_submodule(path, layer)


def _by_layer(model: nn.Module, parts: Mapping[str, Part]) -> dict[nn.Module, dict[str, Part]]:
    layers: dict[nn.Module, dict[str, Part]] = {}
    for path, part in parts.items():
        layer_path, _, name = path.rpartition(".")
        layers.setdefault(model.get_submodule(layer_path), {})[name] = part
    return layers


def _is_quantized(layer: nn.Module, name: str) -> bool:
    return isinstance(layer, QuantizedLinear) and name == "weight"


def _cut_layer(layer: Any, parts: Mapping[str, Part], buffers: Iterator[Tensor] | None) -> None:
    for name, part in parts.items():
        whole = getattr(layer, name)
        parameter = nn.Parameter(whole.new_empty(part.shape[0], 0), requires_grad=False)
        if _is_quantized(layer, name):
            layer.set_quantized(_quantized_part(layer.quantized, part))
        elif whole.is_meta:
            parameter.data = whole.new_empty(part.shape)
        else:
            values = part.take(weight_of(whole).base)
            if buffers is not None:
                values = next(buffers).view(values.dtype).view(values.shape).copy_(values)
                release(values)
            weight_of(parameter).rest(values)
        setattr(layer, name, parameter)
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = parts["weight"].shape


def _quantized_part(weight: QuantizedWeight, part: Part) -> QuantizedWeight:
    take = slice_inputs if part.dim else slice_outputs
    pieces = [take(weight, kept).tensors for kept in part.ranges]
    tensors = {}
    for name, first in pieces[0].items():
        if first.ndim <= part.dim:  # A scale for each row is the same for any of the inputs.
            tensors[name] = first
        else:  # As bytes, since FP8 cannot be joined.
            as_bytes = [piece[name].view(torch.uint8) for piece in pieces]
            tensors[name] = torch.cat(as_bytes, part.dim).view(first.dtype)
    outputs, inputs = part.shape
    return QuantizedWeight(weight.format, (outputs, inputs), tensors)


def _meta_copy(layer: nn.Module) -> nn.Module:
    on_meta: dict[int, Any] = {
        id(parameter): nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)
        for parameter in layer.parameters()
    }
    return deepcopy(layer, on_meta)
