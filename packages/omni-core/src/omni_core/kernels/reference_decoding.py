"""The reference kernel for the attention of a text model's step."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import PagedAttention

_BLOCK = PagedAttention.BLOCK


def paged_attention(call: PagedAttention) -> Tensor:
    """Writes the new tokens to the KV cache, and then attends one sequence at a time."""
    positions, sequences = call.positions.long(), call.sequences.long()
    blocks = call.blocks[sequences, positions // _BLOCK].long()
    slots = positions % _BLOCK
    call.key_cache[blocks, :, :, slots] = call.key
    call.value_cache[blocks, :, slots] = call.value

    host_positions = positions.tolist()
    sequence_ids, token_counts = sequences.unique_consecutive(return_counts=True)
    outputs = []
    first = 0
    for sequence, count in zip(sequence_ids.tolist(), token_counts.tolist(), strict=True):
        tokens = slice(first, first + count)
        start = max(host_positions[first] + 1 - call.window, 0) if call.window else 0
        stop = host_positions[first] + count
        key, value = _read_cache(call, sequence, start, stop)
        keep = None
        if count > 1:  # A single token sees every key that was read.
            distance = positions[tokens, None] - torch.arange(start, stop).to(positions)
            keep = (distance >= 0) & (distance < (call.window or stop))
        query = call.input[tokens].transpose(0, 1)
        outputs.append(_attend(call, query, key, value, keep).transpose(0, 1))
        first += count
    return torch.cat(outputs)


def _read_cache(
    call: PagedAttention, sequence: int, start: int, stop: int
) -> tuple[Tensor, Tensor]:
    """Returns a sequence's keys and values at positions [start, stop), as [heads, keys, dim]."""
    blocks = call.blocks[sequence, start // _BLOCK : math.ceil(stop / _BLOCK)].long()
    wanted = slice(start % _BLOCK, start % _BLOCK + stop - start)
    key = call.key_cache[blocks].permute(1, 0, 3, 2).flatten(1, 2)[:, wanted]
    value = call.value_cache[blocks].transpose(0, 1).flatten(1, 2)[:, wanted]
    return key, value


def _attend(
    call: PagedAttention, query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None
) -> Tensor:
    """Attends within one sequence. Tensors are [heads, sequence, dim]."""
    if call.softcap is None:
        return functional.scaled_dot_product_attention(
            query[None], key[None], value[None], keep, scale=call.scale, enable_gqa=True
        )[0]
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.unflatten(0, (len(key), -1)).to(wide) @ key[:, None].mT.to(wide)
    scores = (scores * (call.scale / call.softcap)).tanh() * call.softcap
    if keep is not None:
        scores = scores.masked_fill(~keep, -torch.inf)
    return torch.flatten(scores.softmax(-1).to(value.dtype) @ value[:, None], 0, 1)
