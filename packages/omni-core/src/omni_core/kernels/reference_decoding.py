"""The reference kernel for the attention of a text model's step. It takes any cache layout."""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from omni_core.api import PagedAttention

# These bound the gathered keys, and the scores. A larger step is taken in several parts.
_SCRATCH_ELEMENTS = 1 << 26
_JUDGES_SCRATCH_ELEMENTS = 1 << 20
_MIN_PADDED_KEYS = 128
_MIN_PADDED_QUERIES = 16


def paged_attention(call: PagedAttention, scratch: int = _SCRATCH_ELEMENTS) -> Tensor:
    """Writes the new tokens to the KV cache, and then attends."""
    write_cache(call, call.key, call.value)
    return attend_each(call) if call.input.is_cpu else attend_batched(call, scratch)


def judge_paged_attention(call: PagedAttention) -> Tensor:
    """Does as `paged_attention` does, in small parts, since no plan leaves room for a check."""
    return paged_attention(call, _JUDGES_SCRATCH_ELEMENTS)


def write_cache(call: PagedAttention, key: Tensor, value: Tensor) -> None:
    """Stores a key and a value in the slot of each of the step's tokens."""
    if call.read_only:
        return
    block_tokens = call.layout.block_tokens

    def locate() -> tuple[Tensor, Tensor]:
        slots = call.by_sequence().slots.long()
        return slots // block_tokens, slots % block_tokens

    slots = call.by_sequence().once(write_cache, locate)
    keys, values = call.layout.by_token(call.key_cache, call.value_cache)
    keys[slots] = key
    values[slots] = value


def erase_step(call: PagedAttention) -> None:
    """Zeroes the slots of the step's tokens."""
    zeros = torch.zeros_like(call.key)
    write_cache(call, zeros, zeros)


def attend_each(call: PagedAttention) -> Tensor:
    """Attends one sequence at a time, over exactly its own keys.

    This suits a CPU, where reading a length costs nothing and padding is costly. A sequence's
    result does not depend on the others in its batch.
    """
    batch = call.by_sequence()
    outputs = []
    for sequence, length in enumerate(batch.lengths.tolist()):
        query = call.input[batch.host_offsets[sequence] : batch.host_offsets[sequence + 1]]
        first_position = length - len(query)
        start = max(first_position + 1 - call.window, 0) if call.window else 0
        key, value = _read_cache(call, batch.blocks[sequence], start, length)
        mask = None
        if len(query) > 1:  # A single token sees every key that was read.
            positions = torch.arange(start, length, device=query.device)
            mask = _visible(call, positions[first_position - start :], positions)
        output = _attend(call, query.transpose(0, 1)[None], key[None], value[None], mask)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _read_cache(
    call: PagedAttention, table: Tensor, start: int, stop: int
) -> tuple[Tensor, Tensor]:
    """Returns a sequence's keys and values at positions [start, stop), as [heads, keys, dim]."""
    block_tokens = call.layout.block_tokens
    blocks = table[start // block_tokens : math.ceil(stop / block_tokens)].long()
    wanted = slice(start % block_tokens, start % block_tokens + stop - start)
    caches = call.layout.by_token(call.key_cache[blocks], call.value_cache[blocks])
    key, value = (cache.permute(2, 0, 1, 3).flatten(1, 2)[:, wanted] for cache in caches)
    return key, value


class _Part(NamedTuple):
    """A _Part is some adjacent sequences with equally many new tokens, which attend together.

    Its tensors are padded. Padding repeats a real entry, so it never reads an unwritten slot.
    """

    sequence_count: int
    token_count: int
    """The new tokens of each sequence. Neither count includes padding."""
    tokens: Tensor
    """[sequences, queries]. The rows of `input`."""
    query_positions: Tensor
    """[sequences, queries]."""
    key_positions: Tensor
    """[sequences, keys]. Those of padding lie after every query."""
    slots: tuple[Tensor, Tensor]
    """The block of each key, and its place in that block."""
    decode_mask: Tensor | None
    """[sequences, 1, 1, keys], if each has one query. A prefill's masks are too large to keep."""


def attend_batched(call: PagedAttention, scratch: int = _SCRATCH_ELEMENTS) -> Tensor:
    """Attends without waiting for the device, and with no launch for each decoding sequence."""
    _, heads, dim = call.input.shape
    key = (attend_batched, scratch, call.window, call.key.shape, call.input.dtype)
    parts = call.by_sequence().once(key, lambda: list(_divide(call, scratch)))
    outputs = [_attend_part(call, part, scratch).reshape(-1, heads, dim) for part in parts]
    return _concatenate(outputs, dim=0)


def scratch_elements(
    tokens: int, sequences: int, context: int, heads: int, key_width: int
) -> tuple[int, int]:
    """Returns the most keys' elements, and the most scores, that `attend_batched` holds at once.

    The step has so many tokens and sequences, none longer than `context`. `key_width` is the size
    of one token's keys in all heads.
    """
    key_count = _padded(context, _MIN_PADDED_KEYS)
    one_sequence = key_count * key_width  # It is gathered whole, however long it is.
    most = _floor_power_of_two(_SCRATCH_ELEMENTS // one_sequence)
    batch_size = _padded(sequences, 1)
    queries = min(_padded(tokens, 1), batch_size * key_count)
    return min(batch_size, most) * one_sequence, min(queries * heads * key_count, _SCRATCH_ELEMENTS)


def _divide(call: PagedAttention, scratch: int) -> Iterator[_Part]:
    """Divides a step into parts whose gathered keys fit in the scratch memory."""
    batch = call.by_sequence()
    capacity = batch.blocks.shape[1] * call.layout.block_tokens
    token_counts = [stop - start for start, stop in pairwise(batch.host_offsets)]
    stop = 0
    for token_count, equals in groupby(token_counts):
        start, stop = stop, stop + len(list(equals))
        # A decode step may be replayed with other lengths than those that the host has now.
        longest = capacity if batch.is_decode else max(batch.host_lengths[start:stop])
        if call.window:
            longest = min(longest, call.window + token_count - 1)
        key_count = _padded(longest, _MIN_PADDED_KEYS)
        most = _floor_power_of_two(scratch // (key_count * call.key.shape[1:].numel()))
        for first in range(start, stop, most):
            yield _make_part(call, first, min(most, stop - first), token_count, key_count)


def _make_part(
    call: PagedAttention, first: int, sequence_count: int, token_count: int, key_count: int
) -> _Part:
    """Works out, on the device, where the queries and keys of some sequences lie."""
    batch, block_tokens, device = call.by_sequence(), call.layout.block_tokens, call.input.device

    def padded_range(count: int, size: int) -> Tensor:
        return torch.arange(size, device=device).clamp(max=count - 1)

    # cuDNN builds a plan for each new shape, which takes as long as several steps. So sizes are
    # padded to powers of two. The engine has already padded the batch of a decode step.
    batch_size = sequence_count if batch.is_decode else _padded(sequence_count, 1)
    query_count = 1 if token_count == 1 else _padded(token_count, _MIN_PADDED_QUERIES)
    sequences = first + padded_range(sequence_count, batch_size)[:, None]
    queries = padded_range(token_count, query_count)

    lengths = batch.lengths[sequences].long()
    query_positions = lengths - token_count + queries
    key_positions = torch.arange(key_count, device=device).expand(batch_size, -1)
    if call.window:
        key_positions = key_positions + (query_positions[:, :1] + 1 - call.window).clamp(min=0)
    written = torch.minimum(key_positions, lengths - 1)
    slots = batch.blocks[sequences, written // block_tokens].long(), written % block_tokens
    mask = None
    if token_count == 1:
        mask = _additive(_visible(call, query_positions, key_positions), call.input.dtype)[:, None]
    tokens = batch.offsets[sequences] + queries
    return _Part(sequence_count, token_count, tokens, query_positions, key_positions, slots, mask)


def _attend_part(call: PagedAttention, part: _Part, scratch: int) -> Tensor:
    """Returns the output of one part, as [sequences, tokens, key heads, group, dim]."""
    caches = call.layout.by_token(call.key_cache, call.value_cache)
    key, value = (cache[part.slots].transpose(1, 2) for cache in caches)
    batch_size, key_heads, key_count, _ = key.shape
    heads = call.input.shape[1]
    group = heads // key_heads
    # The heads that share a key become rows of one head, since few of torch's kernels take both
    # grouped heads and a mask. This is [sequences, key heads, queries, group, dim].
    query = call.input[part.tokens].unflatten(2, (key_heads, group)).transpose(1, 2)
    step = _floor_power_of_two(scratch // (batch_size * heads * key_count))
    outputs = []
    for first in range(0, part.token_count, step):
        rows = slice(first, first + step)
        mask = part.decode_mask
        if mask is None:
            positions = part.query_positions[:, rows, None].expand(-1, -1, group).flatten(1)
            mask = _visible(call, positions, part.key_positions)[:, None]
        output = _attend(call, query[:, :, rows].flatten(2, 3), key, value, mask)
        outputs.append(output.unflatten(2, (-1, group)).transpose(1, 2))
    return _concatenate(outputs, dim=1)[: part.sequence_count, : part.token_count]


def _visible(call: PagedAttention, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """Returns which keys each query sees, as [..., queries, keys]."""
    queries, keys = query_positions[..., None], key_positions[..., None, :]
    is_past = keys <= queries
    return is_past & (keys > queries - call.window) if call.window else is_past


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(mask, -torch.inf, dtype=dtype).masked_fill_(mask, 0.0)


def _attend(
    call: PagedAttention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Attends with a boolean or additive mask. Tensors are [batch, heads, sequence, dim]."""
    key, value = key.to(query.dtype), value.to(query.dtype)
    key_heads = key.shape[1]
    if call.softcap is None:
        return functional.scaled_dot_product_attention(
            query, key, value, mask, scale=call.scale, enable_gqa=query.shape[1] != key_heads
        )
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.unflatten(1, (key_heads, -1)).to(wide) @ key[:, :, None].mT.to(wide)
    scores = scores.flatten(1, 2).mul_(call.scale / call.softcap).tanh_() * call.softcap
    if mask is not None:
        scores += _additive(mask, wide) if mask.dtype == torch.bool else mask
    weights = scores.softmax(-1).to(value.dtype).unflatten(1, (key_heads, -1))
    return torch.flatten(weights @ value[:, :, None], 1, 2)


def _concatenate(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _padded(count: int, minimum: int) -> int:
    """Returns the smallest power of two that is at least `count` and `minimum`."""
    return max(1 << (count - 1).bit_length(), minimum)


def _floor_power_of_two(count: int) -> int:
    """Returns the largest power of two that is at most `count`, or else 1."""
    return 1 << max(count.bit_length() - 1, 0)
