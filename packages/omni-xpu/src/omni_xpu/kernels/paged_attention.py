"""Paged attention from vllm-xpu-kernels."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_core.api import CacheLayout, Kernel, Limits, PagedAttention, PagedBatch, Problem
from omni_xpu.kernels.flash import import_flash_attention

# The wheel is built for few combinations, and most of them have blocks of 64. With these head sizes
# it has both prefill and decode, however many heads share a key.
_BLOCK_TOKENS = 64
_HEAD_DIMS = (64, 128, 256)
_WINDOWED_HEAD_DIM = 128


def kernel(architecture: Callable[[], str]) -> Kernel:
    """Returns the kernel's record. `architecture` is called only when the kernel loads."""
    return Kernel(
        name="xpu.paged_attention",
        operator="paged_attention",
        load=lambda: partial(_attend, import_flash_attention(architecture)),
        limits=Limits(
            dtypes={torch.float16, torch.bfloat16},
            # The wheel takes a `softcap`, but its kernels ignore it.
            features={"window", "read_only"},
            cache_layout=CacheLayout(block_tokens=_BLOCK_TOKENS, tokens_first=True),
            capturable=False,  # Before oneAPI 2026.0, a graph cannot hold its scratch memory.
        ),
        declines=_declines,
    )


class _Step(NamedTuple):
    """A _Step holds what all layers derive from a batch."""

    slots: Tensor
    most_queries: int
    most_keys: int


def _describe(batch: PagedBatch) -> _Step:
    most_queries = max(stop - start for start, stop in pairwise(batch.host_offsets))
    return _Step(batch.slots.long(), most_queries, max(batch.host_lengths))


def _attend(flash_attention: Any, call: PagedAttention) -> Any:
    batch = call.by_sequence()
    step = batch.once(_describe, lambda: _describe(batch))
    if not call.read_only:
        keys, values = call.key_cache.flatten(0, 1), call.value_cache.flatten(0, 1)
        values.index_fill_(0, batch.tail_slots(_BLOCK_TOKENS), 0)  # It multiplies whole tiles.
        keys.index_copy_(0, step.slots, call.key)
        values.index_copy_(0, step.slots, call.value)
    return flash_attention(
        q=call.input.clone(memory_format=torch.contiguous_format),  # Its rows must be aligned.
        k=call.key_cache,
        v=call.value_cache,
        max_seqlen_q=step.most_queries,
        cu_seqlens_q=batch.offsets,
        max_seqlen_k=step.most_keys,
        seqused_k=batch.lengths,
        block_table=batch.blocks,
        softmax_scale=call.scale,
        causal=True,
        window_size=(call.window - 1, 0) if call.window else None,  # The keys on each side.
    )


def _declines(problem: Problem) -> str | None:
    size = problem.shape[2]
    if "window" in problem.features and size != _WINDOWED_HEAD_DIM:
        return f"the head size is {size}; with a window, it is built for {_WINDOWED_HEAD_DIM}"
    return None if size in _HEAD_DIMS else f"the head size is {size}; it is built for {_HEAD_DIMS}"
