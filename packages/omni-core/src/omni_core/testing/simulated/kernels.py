"""The simulated backend's kernels. Each is one launch, and computes with the reference."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from omni_core.api import (
    Attention,
    BlockSparseAttention,
    CacheLayout,
    Experts,
    Kernel,
    Limits,
    PagedAttention,
    Problem,
)
from omni_core.kernels import reference
from omni_core.testing.simulated.arithmetic import arithmetic, hollow_like
from omni_core.testing.simulated.launches import as_kernel

# A GPU's attention kernels take only half precision. These also take float32, so that a test can
# compare their results closely with the CPU's.
_DTYPES = {torch.float16, torch.bfloat16, torch.float32}
_WEIGHT_FORMATS = {f"{name}_weight" for name in ("int8", "fp8", "q8_0", "q4_0", "q4_k", "q6_k")}
_FUSED_FEATURES = {
    "rms_norm": (),
    "rope": ("norm", "interleaved", "partial", "sample_tables"),
    "swiglu": (),
    "scaled_residual": (),
    "group_norm_silu": (),
}


def simulated_kernels() -> list[Kernel]:
    """Returns kernels for the operators that a GPU's backend has. torch runs float products."""
    attention_limits = Limits(
        dtypes=_DTYPES, features={"intervals", "grouped_heads"}, max_head_dim=256, views=True
    )
    paged_limits = Limits(
        dtypes=_DTYPES,
        features={"window", "softcap", "read_only"},
        max_head_dim=256,
        cache_layout=CacheLayout(tokens_first=True),
    )
    kernels = [
        _kernel("attention", as_kernel(_attend, "simulated.attention"), attention_limits),
        _kernel("block_sparse_attention", _launch_block_sparse_attention, Limits(dtypes=_DTYPES)),
        _kernel("paged_attention", _paged_attention, paged_limits),
        _kernel("experts", _launch_experts, Limits(dtypes=_DTYPES)),
        replace(
            _reference_in_one_launch("linear", Limits(dtypes=_DTYPES, features=_WEIGHT_FORMATS)),
            declines=_float_weight,
        ),
    ]
    for operator, features in _FUSED_FEATURES.items():
        limits = Limits(dtypes=_DTYPES, features={"mixed_dtypes", *features})
        kernels.append(_reference_in_one_launch(operator, limits))
    return kernels


def _reference_in_one_launch(operator: str, limits: Limits) -> Kernel:
    compute = reference.JUDGES[operator]
    return _kernel(operator, as_kernel(compute, f"simulated.{operator}", sample=compute), limits)


def _float_weight(problem: Problem) -> str | None:
    return "the weight is not quantized" if problem.features.isdisjoint(_WEIGHT_FORMATS) else None


def _kernel(operator: str, function: Callable[[Any], Tensor], limits: Limits) -> Kernel:
    name = f"simulated.{operator}"
    return Kernel(name=name, operator=operator, load=lambda: function, limits=limits)


def _attend(call: Attention) -> Tensor:
    if arithmetic.is_hollow:
        return hollow_like(call.query).contiguous()
    query, key, value = (x.float() for x in (call.query, call.key, call.value))
    output = reference.attention(replace(call, query=query, key=key, value=value))
    return output.to(call.query.dtype).contiguous()


def _attend_to_blocks(call: BlockSparseAttention) -> Tensor:
    if arithmetic.is_hollow:
        return hollow_like(call.input).contiguous()
    return reference.JUDGES["block_sparse_attention"](call)


def _paged_attention(call: PagedAttention) -> Tensor:
    # As for any kernel, `by_sequence` waits if the caller has not described the batch.
    batch = replace(call.by_sequence(), shared={})
    output: Tensor = _launch_paged_attention(replace(call, batch=batch))
    return output


def _attend_to_pages(call: PagedAttention) -> Tensor:
    if arithmetic.is_hollow:
        return hollow_like(call.input).contiguous()
    # Only the tensors have the lengths of a graph's replay.
    batch = call.by_sequence()
    offsets, lengths = batch.offsets.tolist(), batch.lengths.tolist()
    batch = replace(batch, host_offsets=offsets, host_lengths=lengths, shared={})
    return reference.JUDGES["paged_attention"](replace(call, batch=batch)).contiguous()


def _experts(call: Experts) -> Tensor:
    if arithmetic.is_hollow:
        return hollow_like(call.input).contiguous()
    return reference.JUDGES["experts"](call)


def _like_the_input(call: BlockSparseAttention | PagedAttention | Experts) -> Tensor:
    return call.input.new_zeros(call.input.shape)


_launch_block_sparse_attention = as_kernel(
    _attend_to_blocks, "simulated.block_sparse_attention", sample=_like_the_input
)
_launch_paged_attention = as_kernel(
    _attend_to_pages, "simulated.paged_attention", sample=_like_the_input
)
_launch_experts = as_kernel(_experts, "simulated.experts", sample=_like_the_input)
