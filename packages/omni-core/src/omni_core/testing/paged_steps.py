"""Makes random steps of a text model for paged attention, and works out their right results."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from omni_core.api import CacheLayout, PagedAttention, PagedBatch


class PagedChunk(NamedTuple):
    """A PagedChunk is one sequence's share of a step."""

    cached: int
    """The tokens that are in the cache already."""
    new: int
    shared_blocks: int = 0
    """How many of its first blocks are those of the step's first sequence."""


def paged_call(
    chunks: Sequence[PagedChunk],
    layout: CacheLayout,
    heads: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
    width: int | None = None,
    **options: Any,
) -> PagedAttention:
    """Returns a random step in a shuffled KV cache, whose unwritten slots hold NaN.

    `heads` is the number of query heads, the number of key heads and their size. `width` is that of
    the block table, whose entries past a sequence's end name a block of NaN.
    """
    query_heads, key_heads, dim = heads
    block_tokens = layout.block_tokens
    lengths = [chunk.cached + chunk.new for chunk in chunks]
    block_counts = [math.ceil(length / block_tokens) for length in lengths]
    spare, *free = torch.randperm(sum(block_counts) + 1).tolist()
    table = torch.full((len(chunks), width or max(block_counts)), spare)
    for row, chunk, count in zip(table, chunks, block_counts, strict=True):
        row[:count] = torch.tensor([free.pop() for _ in range(count)])
        row[: chunk.shared_blocks] = table[0, : chunk.shared_blocks]

    shapes = layout.shapes(sum(block_counts) + 1, key_heads, dim)
    key_cache, value_cache = (torch.full(shape, torch.nan, dtype=dtype) for shape in shapes)
    for row, chunk in zip(table, chunks, strict=True):
        past = torch.arange(chunk.cached)[chunk.shared_blocks * block_tokens :]
        slots = row[past // block_tokens], past % block_tokens
        for cache in layout.by_token(key_cache, value_cache):
            cache[slots] = torch.randn(len(past), key_heads, dim).to(dtype)

    counts = [chunk.new for chunk in chunks]
    sequences = torch.arange(len(chunks)).repeat_interleave(torch.tensor(counts))
    positions = torch.cat([torch.arange(chunk.new) + chunk.cached for chunk in chunks])
    offsets = [0, *accumulate(counts)]
    slot_numbers = table[sequences, positions // block_tokens] * block_tokens
    slot_numbers += positions % block_tokens

    def indices(values: Any) -> torch.Tensor:
        return torch.as_tensor(values).to(device, torch.int32)

    def tokens(head_count: int) -> torch.Tensor:
        return torch.randn(len(positions), head_count, dim).to(device, dtype)

    batch = PagedBatch(
        blocks=indices(table),
        offsets=indices(offsets),
        lengths=indices(lengths),
        slots=indices(slot_numbers),
        host_offsets=offsets,
        host_lengths=lengths,
    )
    return PagedAttention(
        input=tokens(query_heads),
        key=tokens(key_heads),
        value=tokens(key_heads),
        key_cache=key_cache.to(device),
        value_cache=value_cache.to(device),
        blocks=batch.blocks,
        sequences=indices(sequences),
        positions=indices(positions),
        scale=dim**-0.5,
        layout=layout,
        batch=batch,
        **options,
    )


def exact_attention(call: PagedAttention) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns a call's output and both caches after it, from the definition and in float64.

    It works token by token, shares no code with any kernel, and leaves the call alone.
    """
    query, new_keys, new_values, key_cache, value_cache = (
        tensor.to("cpu", copy=True).double()
        for tensor in (call.input, call.key, call.value, call.key_cache, call.value_cache)
    )
    keys, values = call.layout.by_token(key_cache, value_cache)
    block_tokens = call.layout.block_tokens
    tables, positions = call.blocks.cpu().long()[call.sequences.cpu()], call.positions.tolist()
    for token, position in enumerate(positions[: len(new_keys)]):
        slot = tables[token, position // block_tokens], position % block_tokens
        keys[slot], values[slot] = new_keys[token], new_values[token]

    output = torch.empty_like(query, memory_format=torch.contiguous_format)
    for token, position in enumerate(positions):
        seen = torch.arange(position + 1)[-(call.window or 0) :]
        slots = tables[token, seen // block_tokens], seen % block_tokens
        grouped = query[token].unflatten(0, (keys.shape[2], -1))
        scores = grouped @ keys[slots].permute(1, 2, 0) * call.scale
        if call.softcap:
            scores = torch.tanh(scores / call.softcap) * call.softcap
        output[token] = (scores.softmax(-1) @ values[slots].transpose(0, 1)).flatten(0, 1)
    return output, key_cache, value_cache
