"""The reference kernel for block-sparse attention, and the judge of other kernels.

Both gather the keys that some blocks of queries see, and attend to them in one batch. Only shapes
decide the steps, so neither waits for the device.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import BlockSparseAttention

# A step gathers this many elements of keys. A processor is fastest if they stay in its cache. An
# accelerator wants few launches, so there a step may also take half as many as the call has.
_CPU_STEP_ELEMENTS = 1 << 21
_DEVICE_STEP_ELEMENTS = 1 << 24

_Attend = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]
"""Takes queries, keys, values, a boolean mask and a scale, in the layout of torch's attention."""


class QueryBlocks(NamedTuple):
    """QueryBlocks ask for a call's output in only some of its blocks."""

    call: BlockSparseAttention
    blocks: range


def block_sparse_attention(call: BlockSparseAttention) -> Tensor:
    """Attends to the gathered keys with torch's own kernel."""
    return _in_groups_of_heads(call, range(len(call.block_lengths)), _torch_attention)


def judge_block_sparse_attention(call: BlockSparseAttention | QueryBlocks) -> Tensor:
    """Attends with plain products, since torch's fused kernels are wrong on some devices."""
    if isinstance(call, QueryBlocks):
        return _in_groups_of_heads(call.call, call.blocks, _plain_attention)
    return _in_groups_of_heads(call, range(len(call.block_lengths)), _plain_attention)


def select_heads(call: BlockSparseAttention, samples: slice, heads: slice) -> BlockSparseAttention:
    """Returns the call on views of only these samples and heads."""
    query, key, value = (x[samples, :, heads] for x in (call.input, call.key, call.value))
    return replace(call, input=query, key=key, value=value, chosen=call.chosen[samples, heads])


def _torch_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) * scale @ key.to(wide).mT
    return scores.masked_fill_(~mask, -torch.inf).softmax(-1) @ value.to(wide)


def _in_groups_of_heads(call: BlockSparseAttention, blocks: range, attend: _Attend) -> Tensor:
    batch, slots, heads, dim = call.input.shape
    device_type = call.input.device.type
    budget = _CPU_STEP_ELEMENTS
    if device_type != "cpu":
        budget = max(_DEVICE_STEP_ELEMENTS, call.input.numel() // 2)
    keys_seen = (call.global_blocks + call.chosen.shape[3]) * call.block_size
    head_elements = batch * max(len(blocks) * keys_seen, slots) * dim

    output = call.input.new_empty(batch, len(blocks) * call.block_size, heads, dim)
    is_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    with torch.autocast(device_type, enabled=False) if is_autocast else nullcontext():
        for group in _steps(0, heads, budget // head_elements):
            part = select_heads(call, slice(None), group)
            output[:, :, group] = _attend_heads(part, blocks, attend, budget)
    return output


def _attend_heads(
    call: BlockSparseAttention, blocks: range, attend: _Attend, budget: int
) -> Tensor:
    """Returns the output of these blocks. Below, a row is one head of one sample."""
    batch, slots, heads, dim = call.input.shape
    rows, size, device = batch * heads, call.block_size, call.input.device
    is_token = torch.arange(size, device=device) < call.block_lengths[:, None]
    is_padding = ~is_token[..., None]

    def in_blocks(x: Tensor) -> Tensor:
        """Returns [rows, blocks, block size, head size], with zeros for padding."""
        by_head: Tensor = x.transpose(1, 2).unflatten(2, (-1, size))
        return by_head.masked_fill(is_padding, 0).flatten(0, 1)

    query, key, value = in_blocks(call.input), in_blocks(call.key), in_blocks(call.value)
    output = torch.empty_like(query)
    first_sparse = min(max(call.global_blocks, blocks.start), blocks.stop)

    # Global blocks share their keys. Their steps bound the scores, in case torch keeps them all.
    for step in _steps(blocks.start, first_sparse, budget // (rows * size * slots)):
        flat = (x.flatten(1, 2)[:, None] for x in (query[:, step], key, value))
        step_query, every_key, every_value = flat
        mask = is_token.view(1, 1, 1, slots)
        attended = attend(step_query, every_key, every_value, mask, call.scale)
        output[:, step] = attended.reshape(rows, -1, size, dim)

    if first_sparse < blocks.stop:
        seen = _seen_blocks(call)
        row_starts = torch.arange(rows, device=device)[:, None, None] * len(is_token)
        block_elements = rows * seen.shape[2] * size * max(dim, size)  # Its keys, or its scores.
        for step in _steps(first_sparse, blocks.stop, budget // block_elements):
            step_seen = seen[:, step.start - call.global_blocks : step.stop - call.global_blocks]
            index, shape = (step_seen + row_starts).flatten(), (*step_seen.shape[:2], -1, dim)
            output[:, step] = attend(
                query[:, step],
                key.flatten(0, 1).index_select(0, index).view(shape),
                value.flatten(0, 1).index_select(0, index).view(shape),
                is_token[step_seen].flatten(2)[:, :, None],
                call.scale,
            )

    wanted = slice(blocks.start, blocks.stop)
    output = output[:, wanted].masked_fill_(is_padding[wanted], 0)
    return output.reshape(batch, heads, -1, dim).transpose(1, 2)


def _seen_blocks(call: BlockSparseAttention) -> Tensor:
    """Returns [rows, blocks that are not global, the blocks that each of them sees]."""
    chosen = call.chosen.flatten(0, 1)
    global_blocks = torch.arange(call.global_blocks, dtype=chosen.dtype, device=chosen.device)
    return torch.cat([global_blocks.expand(*chosen.shape[:2], -1), chosen], dim=2)


def _steps(start: int, stop: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))
