"""The kernels of a decode step: linear layers that read each weight once, and paged attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Kernel, Limits, Linear, PagedAttention, Problem, QuantizedWeight
from omni_cpu import _native, gguf_weights
from omni_cpu.instruction_sets import integer_instruction_set
from omni_cpu.recording import dense_rows, launch

_FEW_ROWS = 32
_ACTIVATIONS = {
    None: _native.Nonlinearity.none,
    "gelu": _native.Nonlinearity.gelu,
    "gelu_tanh": _native.Nonlinearity.gelu_tanh,
    "silu": _native.Nonlinearity.silu,
    "swiglu": _native.Nonlinearity.swiglu,
}
_FUSED_FEATURES = {"rms_norm", "layer_norm", "stacked", "gate", *filter(None, _ACTIVATIONS)}
_NARROW_FEATURES = {"bfloat16_weight", "float16_weight"}
_FLOAT_TYPES = {
    torch.float32: _native.WeightType.float32,
    torch.bfloat16: _native.WeightType.bfloat16,
    torch.float16: _native.WeightType.float16,
}


def kernels(isa: str, proven: bool) -> list[Kernel]:
    """Returns the records of the three kernels for one instruction set."""
    return [
        Kernel(
            name="cpu.linear",
            operator="linear",
            load=lambda: partial(linear, isa),
            limits=Limits(
                dtypes={torch.float32},
                features={*_NARROW_FEATURES, *_FUSED_FEATURES},
                batch_invariant=True,
            ),
            declines=_unsupported_shape,
            slower=_many_float32_rows,
            proven=proven,
        ),
        Kernel(
            name="cpu.gguf_linear",
            operator="linear",
            load=lambda: partial(linear, integer_instruction_set(isa)),
            limits=Limits(
                dtypes={torch.float32, torch.bfloat16, torch.float16},
                features={"mixed_formats", *gguf_weights.FEATURES, *_FUSED_FEATURES},
                batch_invariant=True,
            ),
            declines=lambda problem: _not_gguf(problem) or _unsupported_shape(problem),
            proven=proven,
        ),
        Kernel(
            name="cpu.paged_attention",
            operator="paged_attention",
            load=lambda: partial(attend_paged, isa),
            limits=Limits(
                dtypes={torch.float32}, features={"window", "read_only", "float16_cache"}
            ),
            declines=_unsupported_head_size,
            proven=proven,
        ),
    ]


def _unsupported_shape(problem: Problem) -> str | None:
    if 0 in problem.shape:
        return "the input or the output is empty"
    in_features, limit = problem.shape[1], _native.MAX_LINEAR_INPUTS
    return f"it takes up to {limit} input features" if in_features > limit else None


def _not_gguf(problem: Problem) -> str | None:
    is_gguf = problem.features & gguf_weights.FEATURES
    return None if is_gguf else "it takes only weights in GGUF's block formats"


def _many_float32_rows(problem: Problem) -> str | None:
    if problem.shape[0] > _FEW_ROWS and not problem.features & _NARROW_FEATURES:
        return f"it is made for up to {_FEW_ROWS} rows"
    return None


def _unsupported_head_size(problem: Problem) -> str | None:
    head_dim = problem.shape[2]
    return f"the head size is {head_dim}; it needs a multiple of 16" if head_dim % 16 else None


def linear(isa: str, call: Linear) -> Tensor:
    """Multiplies rows by float or GGUF weights, and does all the work around the product."""
    norm = call.norm
    output = launch(
        _native.linear,
        isa,
        (call.input.shape[0], call.output_features),
        _float32(call.input),
        tuple((_matrix(weight), _float32(bias)) for weight, bias in call.projections),
        norm and (norm.epsilon, norm.centered, _float32(norm.scale), _float32(norm.shift)),
        _ACTIVATIONS[call.activation],
        _float32(call.gate),
        _float32(call.residual),
    )
    return output if call.input.dtype is torch.float32 else output.to(call.input.dtype)


def _float32(x: Tensor | None) -> Any:
    return dense_rows(x if x is None or x.dtype is torch.float32 else x.float())


def _matrix(weight: Tensor | QuantizedWeight) -> "_native.Matrix":
    if isinstance(weight, QuantizedWeight):
        return gguf_weights.native_matrix(weight)
    outputs, inputs = weight.shape
    dense = weight if weight.is_contiguous() else weight.contiguous()
    if weight.dtype is torch.float16:
        dense = dense.view(torch.int16)  # The library takes its bits.
    return dense, _FLOAT_TYPES[weight.dtype], False, outputs, inputs


def attend_paged(isa: str, call: PagedAttention) -> Tensor:
    """Writes each token's key and value to the KV cache, and attends to its sequence."""
    function, caches = _native.attend_paged, [call.key_cache, call.value_cache]
    if call.key_cache.dtype is torch.float16:
        function, caches = _native.attend_paged_float16, [x.view(torch.int16) for x in caches]
    return launch(
        function,
        isa,
        call.input.shape,
        dense_rows(call.input),
        None if call.read_only else dense_rows(call.key),
        None if call.read_only else dense_rows(call.value),
        *caches,
        call.blocks,
        call.sequences,
        call.positions,
        call.scale,
        call.window or 0,
    )
