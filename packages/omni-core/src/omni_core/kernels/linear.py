"""Runs a `Linear`, and does with torch whatever fused work the chosen kernel does not take."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import InputNorm, Linear, Problem, Projection, QuantizedWeight
from omni_core.kernels.limits import general_problem

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
_NORMS = frozenset({"rms_norm", "layer_norm"})
_STACKING = frozenset({"stacked", "mixed_formats"})
_EPILOGUES = frozenset({*_ACTIVATIONS, "swiglu", "gate"})

FUSED_FEATURES = _NORMS | _STACKING | _EPILOGUES
"""The features of the work around a product, which can be done apart from it."""
NARROW_WEIGHT_FEATURES = {torch.bfloat16: "bfloat16_weight", torch.float16: "float16_weight"}
"""By a weight's dtype, the feature of its product with a float32 input."""


def linear_problem(call: Linear) -> Problem:
    """Returns what selection needs to know about a call."""
    x = call.input
    features = _fused_features(call)
    same_dtype = [call.residual]
    any_dtype = [call.gate, call.norm.scale, call.norm.shift] if call.norm else [call.gate]
    outputs = 0
    for weight, bias in call.projections:
        outputs += weight.shape[0]
        same_dtype.append(bias)
        if isinstance(weight, QuantizedWeight):
            features.add(weight.format.feature)
        elif x.dtype is torch.float32 and weight.dtype in NARROW_WEIGHT_FEATURES:
            features.add(NARROW_WEIGHT_FEATURES[weight.dtype])
        else:
            same_dtype.append(weight)
    if "mixed_formats" in features and any(map(_is_plain, call.projections)):
        features.add("mixed_with_plain")
    general = general_problem("linear", x, *same_dtype)
    features |= general.features - {"autocast"}
    for tensor in any_dtype:
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            features.add("gradients")
        if tensor is not None and tensor.dtype not in (torch.float32, x.dtype):
            features.add("mixed_dtypes")
    return general._replace(features=frozenset(features), shape=(*x.shape, outputs))


def _fused_features(call: Linear) -> set[str]:
    features: set[str] = set()
    if call.norm is not None:
        features.add("layer_norm" if call.norm.centered else "rms_norm")
    if call.stacked:
        features.add("stacked")
        if any(_storage(layer.weight) != _storage(call.weight) for layer in call.stacked):
            features.add("mixed_formats")
    if call.activation is not None:
        features.add(call.activation)
    if call.gate is not None:
        features.add("gate")
    return features


def _is_plain(layer: Projection) -> bool:
    return not isinstance(layer.weight, QuantizedWeight)


def _storage(weight: Tensor | QuantizedWeight) -> object:
    return weight.format if isinstance(weight, QuantizedWeight) else weight.dtype


def bare_product(call: Linear) -> Linear:
    """Returns the call's first product, with none of the fused work."""
    return Linear(input=call.input, weight=call.weight, bias=call.bias)


def in_parts(call: Linear, fusable: Collection[str], run: Callable[[Linear], Tensor]) -> Tensor:
    """Does a call by giving `run` calls whose only fused work is among the `fusable` features."""
    apart = _fused_features(call).difference(fusable)
    if call.norm is not None and apart & (_NORMS | _STACKING):
        call = replace(call, input=_normalize(call.input, call.norm), norm=None)
    if apart & _STACKING:
        layers = call.projections
        outputs = [run(Linear(input=call.input, weight=w, bias=bias)) for w, bias in layers]
        if call.activation == "swiglu":
            return _gate_and_add(functional.silu(outputs[0]) * outputs[1], call)
        return _gate_and_add(_activate(torch.cat(outputs, dim=1), call), call)
    if apart & _EPILOGUES:
        output = run(replace(call, activation=None, gate=None, residual=None))
        return _gate_and_add(_activate(output, call), call)
    return run(call)


def linear(call: Linear) -> Tensor:
    """The reference kernel, which does the whole call with torch's operations."""
    return in_parts(call, (), _reference_product)


def _reference_product(call: Linear) -> Tensor:
    if isinstance(call.weight, QuantizedWeight):
        output = call.weight.multiply(call.input, call.bias)
    else:
        output = functional.linear(call.input, call.weight.to(call.input.dtype), call.bias)
    return output if call.residual is None else output + call.residual


def _normalize(x: Tensor, norm: InputNorm) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normalize = functional.layer_norm if norm.centered else functional.rms_norm
    normed = normalize(wide, x.shape[1:], eps=norm.epsilon)
    if norm.scale is not None:
        normed = _by_sample(torch.mul, normed, norm.scale)
    if norm.shift is not None:
        normed = _by_sample(torch.add, normed, norm.shift)
    return normed.to(x.dtype)


def _activate(output: Tensor, call: Linear) -> Tensor:
    if call.activation == "swiglu":
        gate, value = output.chunk(2, dim=1)
        return functional.silu(gate) * value
    return output if call.activation is None else _ACTIVATIONS[call.activation](output)


def _gate_and_add(output: Tensor, call: Linear) -> Tensor:
    if call.gate is not None:
        output = _by_sample(torch.mul, output, call.gate)
    if call.residual is not None:
        output = output + call.residual
    return output.to(call.input.dtype)


def _by_sample(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, rows: Tensor) -> Tensor:
    """Combines each sample's rows of `x` with that sample's one row of `rows`."""
    return combine(x.unflatten(0, (len(rows), -1)), rows[:, None]).flatten(0, 1)
