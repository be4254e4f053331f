"""torch_npu's RMSNorm, rotary and SwiGLU operators."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Kernel, Limits, Problem, RmsNormalization, Rope, SwiGlu

_MAX_HEAD_DIM, _MAX_HEADS = 894, 999


def _normalize(npu: Any, x: Tensor, weight: Tensor | None, epsilon: float) -> Any:
    if weight is None:
        weight = x.new_ones(x.shape[-1])
    dtype = torch.promote_types(x.dtype, weight.dtype)  # It takes one dtype.
    return npu.npu_rms_norm(x.to(dtype), weight.to(dtype), epsilon=epsilon)[0]


def _rms_norm(npu: Any, call: RmsNormalization) -> Any:
    x = call.input.to(torch.promote_types(call.input.dtype, call.dtype))
    return _normalize(npu, x, call.weight, call.epsilon).to(call.dtype)


def _rope(npu: Any, call: Rope) -> Any:
    x, rotary_dim = call.input, call.cos.shape[2]
    if call.epsilon is not None:
        x = _normalize(npu, x, call.weight, call.epsilon).to(x.dtype)
    cos, sin = (table[:, :, None].to(x.dtype) for table in (call.cos, call.sin))
    mode = "interleave" if call.interleaved else "half"
    rotated = npu.npu_rotary_mul(x[..., :rotary_dim], cos, sin, rotary_mode=mode)
    return rotated if rotary_dim == x.shape[3] else torch.cat([rotated, x[..., rotary_dim:]], dim=3)


def _swiglu(npu: Any, call: SwiGlu) -> Any:
    # It takes one tensor, and gates with the first half.
    return npu.npu_swiglu(torch.cat([call.gate, call.input], dim=-1), dim=-1)


def _rope_declines(problem: Problem) -> str | None:
    batch, _, heads, dim = problem.shape
    interleaved = "interleaved" in problem.features
    if interleaved and "sample_tables" in problem.features:
        return "interleaved samples must share their tables"
    if dim > _MAX_HEAD_DIM:
        return f"the head size is {dim}; it supports up to {_MAX_HEAD_DIM}"
    if (batch * heads if interleaved else max(batch, heads)) > _MAX_HEADS:
        return f"it supports up to {_MAX_HEADS} samples and heads"
    return None


def _kernel(
    operator: str, function: Callable[[Any, Any], Tensor], *features: str, **more: Any
) -> Kernel:
    return Kernel(
        name=f"npu.{operator}",
        operator=operator,
        load=lambda: partial(function, import_module("torch_npu")),
        limits=Limits(dtypes={torch.float16, torch.bfloat16, torch.float32}, features=features),
        **more,
    )


_ROPE_FEATURES = ("mixed_dtypes", "norm", "interleaved", "partial", "sample_tables")
KERNELS = (
    _kernel("rms_norm", _rms_norm, "mixed_dtypes"),
    _kernel("rope", _rope, *_ROPE_FEATURES, declines=_rope_declines),
    _kernel("swiglu", _swiglu),
)
