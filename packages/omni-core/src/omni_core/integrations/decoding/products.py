"""Runs a language model's linear layers, fused with their norm where a kernel takes that."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import InputNorm, Linear, Projection, QuantizedWeight, SwiGlu
from omni_core.integrations.decoding.adapters import AdaptedRows
from omni_core.integrations.decoding.decoder import Decoder
from omni_core.weights.quantized.layers import QuantizedLinear


class Product:
    """A Product is some linear layers that read one input, with the norm before them."""

    def __init__(
        self,
        layers: Sequence[Any],
        norm: Any = None,
        activation: Literal["gelu", "swiglu"] | None = None,
    ) -> None:
        """With "swiglu", the layers are a gate and a value. `norm` is a LayerNorm or an RMSNorm."""
        self._layers = layers
        self._joined = _join(layers)
        self._projections = [_projection(layer) for layer in layers]
        self._widths = [layer.out_features for layer in layers]
        self._norm = norm
        self._input_norm = None if norm is None else _input_norm(norm)
        self._activation = activation
        # Layers with equal variants share a choice of kernel. One file may mix several formats.
        self._variants = [_variant(projection) for projection in self._projections]
        self._fused_variant = (*self._variants, norm is not None, activation)
        self._fuses_by_rows: dict[int, bool] = {}

    def __call__(self, decoder: Decoder, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns the output of a SwiGLU, or that of a single layer, plus any residual."""
        if decoder.adapters and decoder.adapters.touch(self._layers):
            return self._activated(decoder, self._adapted(decoder, decoder.adapters, x), residual)
        call = self._fused_call(x, residual)
        if self._is_taken_whole(decoder, call):
            return decoder.apply(call, self._fused_variant)
        x = self._normalized(decoder, x)
        if self._activation is None:
            return self._unfused(decoder, x, residual)[0]
        return self._activated(decoder, self._unfused(decoder, x, None), residual)

    def each(self, decoder: Decoder, x: Tensor) -> Sequence[Tensor]:
        """Returns the output of each layer."""
        if decoder.adapters and decoder.adapters.touch(self._layers):
            return self._adapted(decoder, decoder.adapters, x)
        call = self._fused_call(x, None)
        if self._is_taken_whole(decoder, call):
            return decoder.apply(call, self._fused_variant).split_with_sizes(self._widths, dim=1)
        return self._unfused(decoder, self._normalized(decoder, x), None)

    def _adapted(self, decoder: Decoder, adapters: AdaptedRows, x: Tensor) -> list[Tensor]:
        x = self._normalized(decoder, x)
        outputs = zip(self._layers, self._unfused(decoder, x, None), strict=True)
        return [adapters.adapted(layer, x, output) for layer, output in outputs]

    def _activated(
        self, decoder: Decoder, outputs: Sequence[Tensor], residual: Tensor | None
    ) -> Tensor:
        output = outputs[0]
        if self._activation == "swiglu":
            output = decoder.apply(SwiGlu(gate=outputs[0], input=outputs[1]))
        elif self._activation == "gelu":
            output = functional.gelu(output)
        return output if residual is None else output + residual

    def _fused_call(self, x: Tensor, residual: Tensor | None) -> Linear:
        (weight, bias), *stacked = self._projections
        return Linear(
            input=x,
            weight=weight,
            bias=bias,
            residual=residual,
            norm=self._input_norm,
            stacked=stacked,
            activation=self._activation,
        )

    def _is_taken_whole(self, decoder: Decoder, call: Linear) -> bool:
        """Returns whether a kernel takes the call. Otherwise other kernels may take its parts."""
        rows = call.input.shape[0]
        if rows not in self._fuses_by_rows:
            choice = decoder.selector.choose(decoder.problem_of(call), None)
            self._fuses_by_rows[rows] = not choice.is_reference
        return self._fuses_by_rows[rows]

    def _normalized(self, decoder: Decoder, x: Tensor) -> Tensor:
        if isinstance(self._norm, torch.nn.LayerNorm):
            normalized: Tensor = self._norm(x)
            return normalized
        return x if self._norm is None else decoder.normalize(self._norm, x)

    def _unfused(self, decoder: Decoder, x: Tensor, residual: Tensor | None) -> list[Tensor]:
        """Returns each layer's product with an input that has passed the norm."""
        if self._joined is not None:
            weight, bias = self._joined
            output = decoder.apply(
                Linear(input=x, weight=weight, bias=bias), _variant(self._joined)
            )
            return list(output.split_with_sizes(self._widths, dim=1))
        return [
            decoder.apply(Linear(input=x, weight=weight, bias=bias, residual=residual), variant)
            for (weight, bias), variant in zip(self._projections, self._variants, strict=True)
        ]


def _input_norm(norm: Any) -> InputNorm:
    if isinstance(norm, torch.nn.LayerNorm):
        return InputNorm(
            epsilon=norm.eps, centered=True, scale=norm.weight[None], shift=norm.bias[None]
        )
    return InputNorm(epsilon=norm.variance_epsilon, scale=norm.weight[None])


def _join(layers: Sequence[Any]) -> Projection | None:
    """Makes the layers' weights views of one matrix, if that lets one product do for them all.

    On an accelerator, the key and value products alone are too small to keep the memory busy. A
    CPU's kernels take stacked layers as they are, and its weights stay mapped from their file.
    """
    is_plain = all(type(layer) is torch.nn.Linear for layer in layers)
    if len(layers) == 1 or not is_plain or layers[0].weight.is_cpu:
        return None
    if len({(layer.weight.dtype, layer.bias is None) for layer in layers}) > 1:
        return None
    weight = _join_parameters([layer.weight for layer in layers])
    if layers[0].bias is None:
        return Projection(weight, None)
    return Projection(weight, _join_parameters([layer.bias for layer in layers]))


def _join_parameters(parameters: list[Tensor]) -> Tensor:
    joined = torch.cat([parameter.detach() for parameter in parameters])
    parts = joined.split([len(parameter) for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.data = part
    return joined


def _projection(layer: Any) -> Projection:
    weight = layer.quantized if isinstance(layer, QuantizedLinear) else layer.weight
    return Projection(weight, layer.bias)


def _variant(projection: Projection) -> str:
    """Describes all about a layer on which the choice of its kernel depends."""
    weight = projection.weight
    storage = weight.format if isinstance(weight, QuantizedWeight) else weight.dtype
    return f"{weight.shape[0]} outputs in {storage}"
