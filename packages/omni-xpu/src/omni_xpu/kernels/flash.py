"""Flash attention from vllm-xpu-kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Attention, Kernel, Limits, OmniError, Problem
from omni_xpu.kernels.packing import queries_and_keys

# What the wheel is compiled for. For any other size it falls back to keeping every score in memory.
_FULL_HEAD_DIMS = {64, 96, 128, 256}
_CAUSAL_HEAD_DIMS = {64, 128, 192, 256}
_DATA_CENTER_MAX = ("Max 1100", "Max 1550")


def kernel(architecture: Callable[[], str]) -> Kernel:
    """Returns the kernel's record. `architecture` is called only when the kernel loads."""
    return Kernel(
        name="xpu.flash",
        operator="attention",
        load=partial(_load, architecture),
        limits=Limits(
            dtypes={torch.float16, torch.bfloat16},
            features={"intervals", "grouped_heads"},
            max_head_dim=256,
            head_dim_multiple=32,
            alignment=64,
            segments=True,
            packed=True,
        ),
        declines=_declines,
    )


def _load(architecture: Callable[[], str]) -> Callable[[Attention], Tensor]:
    return partial(_attend, import_flash_attention(architecture))


def import_flash_attention(architecture: Callable[[], str]) -> Any:
    """Returns the wheel's `flash_attn_varlen_func`, or raises if it cannot be used here."""
    if any(name in architecture() for name in _DATA_CENTER_MAX):
        raise OmniError(f"it is not reliable on the {architecture()}")
    try:
        from vllm_xpu_kernels import flash_attn_interface
    except ModuleNotFoundError as error:
        raise OmniError(f"{error}: install `omni-xpu[flash]`") from error
    if not flash_attn_interface.FA2_AVAILABLE:  # The import succeeds without the kernel.
        raise OmniError(f"its library did not load: {flash_attn_interface.FA2_UNAVAILABLE_REASON}")
    return flash_attn_interface.flash_attn_varlen_func


def _attend(flash_attention: Any, call: Attention) -> Any:
    queries, keys = queries_and_keys(call)
    return flash_attention(  # By keyword: its order is not that of other vendors.
        q=queries.tokens,
        k=keys.tokens,
        v=call.value.flatten(0, 1),
        max_seqlen_q=queries.longest,
        cu_seqlens_q=queries.offsets,
        max_seqlen_k=keys.longest,
        cu_seqlens_k=keys.offsets,
        softmax_scale=call.scale,
        causal=call.causal,
    ).unflatten(0, call.query.shape[:2])


def _declines(problem: Problem) -> str | None:
    if "intervals" in problem.features:  # These become both full and causal segments.
        kind, sizes = "spans and padding", _FULL_HEAD_DIMS & _CAUSAL_HEAD_DIMS
    elif "causal" in problem.features and problem.shape.keys > 1:
        kind, sizes = "causal attention", _CAUSAL_HEAD_DIMS
    else:
        kind, sizes = "full attention", _FULL_HEAD_DIMS
    size = problem.shape.head_dim
    if size in sizes:
        return None
    return f"the head size is {size}; for {kind} it is built for {sorted(sizes)}"
