"""Describes a call to a fused operator for kernel selection."""

from itertools import compress

import torch

from omni_core.api import (
    BlockSparseAttention,
    Experts,
    GroupNormSilu,
    Linear,
    PagedAttention,
    Problem,
    RmsNormalization,
    Rope,
    ScaledResidual,
    SwiGlu,
)
from omni_core.kernels.limits import general_problem
from omni_core.kernels.linear import linear_problem

Fused = (
    RmsNormalization
    | Rope
    | SwiGlu
    | ScaledResidual
    | GroupNormSilu
    | Linear
    | PagedAttention
    | Experts
    | BlockSparseAttention
)


def fused_problem(call: Fused) -> Problem:
    """Returns what selection needs to know about a call."""
    if isinstance(call, Linear):
        return linear_problem(call)
    x = call.input
    features: set[str] = set()
    shape = tuple(x.shape)
    match call:
        case RmsNormalization():
            others = [call.weight]
        case Rope():
            others = [call.cos, call.sin, call.weight]
            table_batch, _, rotated = call.cos.shape
            is_used = (
                call.epsilon is not None,
                call.interleaved,
                rotated < shape[3],
                table_batch > 1,
            )
            features.update(compress(("norm", "interleaved", "partial", "sample_tables"), is_used))
        case SwiGlu():
            others = [call.gate]
        case ScaledResidual():
            others = [call.scale, call.residual]
        case GroupNormSilu():
            others = [call.norm.weight, call.norm.bias]
        case PagedAttention():
            others = [call.key, call.value]
            features = {name for name in ("window", "softcap", "read_only") if getattr(call, name)}
            dtypes = x.dtype, call.key_cache.dtype, call.value_cache.dtype
            if call.read_only and dtypes == (torch.float32, torch.float16, torch.float16):
                features.add("float16_cache")
            else:
                others += [call.key_cache, call.value_cache]
        case Experts():
            others = [call.gate_and_up, call.down, call.weights, call.residual]
            shape += (call.down.shape[2], len(call.down), call.chosen.shape[1])
        case BlockSparseAttention():
            others = [call.key, call.value]
            shape = call.shape
    if getattr(call, "dtype", x.dtype) != x.dtype:
        features.add("mixed_dtypes")
    general = general_problem(call.operator, x, *others)
    features |= general.features - {"autocast"}
    problem = Problem(call.operator, general.device_type, x.dtype, frozenset(features), shape)
    if isinstance(call, PagedAttention):
        context = call.blocks.shape[1] * call.layout.block_tokens
        is_decode = call.batch is not None and call.batch.is_decode
        return problem._replace(cache_layout=call.layout, context=context, is_decode=is_decode)
    return problem
