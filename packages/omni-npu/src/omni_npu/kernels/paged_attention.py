"""Paged attention, from torch_npu's attention for inference and its writer of KV caches."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from omni_core.api import CacheLayout, Kernel, Limits, OmniError, PagedAttention, Problem
from omni_npu.architectures import is_first_generation
from omni_npu.kernels.attention import compressed_causal

_BLOCK_TOKENS = 128  # The least that a prefill takes.
_BOTTOM_RIGHT = 3  # A value of `sparse_mode`.
_HEAD_DIMS = (64, 128)
_MAX_HEADS, _MAX_TOKENS = 256, 65536


def kernel(architecture: Callable[[], str]) -> Kernel:
    """Returns the kernel's record. `architecture` is called only when the kernel loads."""
    return Kernel(
        name="npu.paged_attention",
        operator="paged_attention",
        load=partial(_load, architecture),
        # It has a mode for windows, but its manual says that a single query ignores their size.
        limits=Limits(
            dtypes={torch.float16, torch.bfloat16},
            features={"read_only"},
            cache_layout=CacheLayout(block_tokens=_BLOCK_TOKENS, tokens_first=True),
            capturable=False,  # It takes the lengths as lists on the host.
        ),
        declines=_declines,
    )


def _load(architecture: Callable[[], str]) -> Callable[[PagedAttention], Tensor]:
    if is_first_generation(architecture()):
        raise OmniError(f"the {architecture()} does not have it")
    npu = import_module("torch_npu")
    return partial(_attend, npu.npu_scatter_pa_kv_cache, npu.npu_fused_infer_attention_score)


def _attend(write_cache: Any, attention: Any, call: PagedAttention) -> Any:
    batch = call.by_sequence()
    if not call.read_only:
        # Its manual does not say whether it multiplies whole blocks.
        call.value_cache.flatten(0, 1).index_fill_(0, batch.tail_slots(_BLOCK_TOKENS), 0)
        write_cache(
            call.key.contiguous(),
            call.value.contiguous(),
            call.key_cache,
            call.value_cache,
            batch.slots,
            cache_mode="Norm",  # The default is a layout of Ascend's own.
        )
    return attention(
        call.input.contiguous(),
        call.key_cache.flatten(2),
        call.value_cache.flatten(2),
        input_layout="TND",
        num_heads=call.input.shape[1],
        num_key_value_heads=call.key.shape[1],
        scale=call.scale,
        # A decode step needs no mask, but wrong results have been reported without one.
        atten_mask=compressed_causal(call.input.device),
        sparse_mode=_BOTTOM_RIGHT,
        block_table=batch.blocks,
        block_size=_BLOCK_TOKENS,
        # The queries' are running totals. With a block table, the keys' are not.
        actual_seq_lengths=list(batch.host_offsets[1:]),
        actual_seq_lengths_kv=list(batch.host_lengths),
    )[0]


def _declines(problem: Problem) -> str | None:
    tokens, heads, size = problem.shape
    if heads > _MAX_HEADS:
        return f"there are {heads} heads; it supports {_MAX_HEADS}"
    if tokens > _MAX_TOKENS:
        return f"there are {tokens} tokens; it supports {_MAX_TOKENS}"
    return None if size in _HEAD_DIMS else f"the head size is {size}; it supports {_HEAD_DIMS}"
