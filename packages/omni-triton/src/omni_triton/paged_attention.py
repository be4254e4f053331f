"""Attention over a paged KV cache, for the steps of a text model.

A step first writes its keys and values. Sequences with one new token are then split along their
keys, so that even one of them keeps the whole GPU reading, and their splits are merged. Longer
chunks are cut into tiles of queries. In both, the heads that share a key are rows of one tile, so
they share its load.

Where a sequence is split depends on its own length alone, so its result is the same in any batch.
Grids depend only on shapes, and no kernel is specialized on a length.
"""

import math
from itertools import pairwise
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_core.api import PagedAttention
from omni_triton.launch import blocks, dense_rows, launch, power_of_two

# With heads of 128, the shortest split reads 128 KiB, beside which its result is small. A long
# sequence with 8 key heads has 256 programs, which is two for each of an H100's multiprocessors.
_MIN_SPLIT_KEYS = tl.constexpr(256)
_MAX_SPLITS = tl.constexpr(32)
_WRITTEN_ELEMENTS = tl.constexpr(1024)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_WINDOW = 1 << 30
# These change from step to step. The tables may be slices of one upload, at any alignment.
_VARYING = ("table", "offsets", "lengths", "table_width", "window")


def paged_attention(call: PagedAttention, stages: int) -> Tensor:
    """Launches a step's kernels, with about `stages` tiles of keys and values in flight."""
    batch = call.by_sequence()
    if not call.read_only:
        _write_cache(call)
    query = dense_rows(call.input)
    output = query.new_empty(query.shape)
    shared = _shared_arguments(call, query, stages)
    if batch.is_decode or batch.once(_has_single_token, lambda: _has_single_token(call)):
        _decode(call, output, shared)
    if not batch.is_decode:
        _prefill(call, output, shared)
    return output


def _has_single_token(call: PagedAttention) -> bool:
    return any(stop - start == 1 for start, stop in pairwise(call.by_sequence().host_offsets))


def _write_cache(call: PagedAttention) -> None:
    key, value = dense_rows(call.key), dense_rows(call.value)
    tokens, key_heads, dim = key.shape
    launch(
        _write,
        (tokens, blocks(key_heads * dim, _WRITTEN_ELEMENTS.value)),
        call.key_cache,
        call.value_cache,
        key,
        value,
        call.by_sequence().slots,
        *key.stride()[:2],
        *value.stride()[:2],
        KEY_HEADS=key_heads,
        DIM=dim,
    )


def _decode(call: PagedAttention, output: Tensor, shared: dict[str, Any]) -> None:
    """Fills the output's rows of the sequences that have one new token."""
    batch = call.by_sequence()
    sequences, table_width = batch.blocks.shape
    _, heads, dim = output.shape
    most_keys = min(table_width * call.layout.block_tokens, shared["window"])
    splits = min(blocks(most_keys, _MIN_SPLIT_KEYS.value), _MAX_SPLITS.value)
    partials = output.new_empty((splits, sequences, heads, dim), dtype=torch.float32)
    log_totals = output.new_empty((splits, sequences, heads), dtype=torch.float32)
    # Neighbouring programs read neighbouring heads, and those that may have no keys come last.
    launch(
        _attend_split,
        (shared["KEY_HEADS"], sequences, splits),
        partials,
        log_totals,
        **shared,
        ROWS=max(16, power_of_two(shared["GROUP"])),
        num_warps=4,
    )
    launch(
        _merge_splits,
        (heads, sequences),
        output,
        partials,
        log_totals,
        batch.offsets,
        batch.lengths,
        shared["window"],
        HEADS=heads,
        DIM=dim,
        PADDED_DIM=shared["PADDED_DIM"],
        COLUMNS=shared["COLUMNS"],
    )


def _prefill(call: PagedAttention, output: Tensor, shared: dict[str, Any]) -> None:
    """Fills the output's rows of the sequences that have several new tokens."""
    sequences = len(call.by_sequence().host_lengths)
    rows = 128 if shared["PADDED_DIM"] <= 128 else 64
    tiles = len(output) * shared["GROUP"] // rows + sequences
    launch(
        _attend_tile,
        (tiles * shared["KEY_HEADS"],),
        output,
        sequences,
        **shared,
        ROWS=rows,
        num_warps=8,
    )


def _shared_arguments(call: PagedAttention, query: Tensor, stages: int) -> dict[str, Any]:
    """Returns the arguments that both attention kernels take."""
    batch = call.by_sequence()
    _, key_heads, dim = call.key.shape
    return {
        "query": query,
        "key_cache": call.key_cache,
        "value_cache": call.value_cache,
        "table": batch.blocks,
        "offsets": batch.offsets,
        "lengths": batch.lengths,
        "query_token": query.stride(0),
        "query_head": query.stride(1),
        "table_width": batch.blocks.shape[1],
        "window": min(call.window or _NO_WINDOW, _NO_WINDOW),
        "scale": float(call.scale),
        "softcap": float(call.softcap) if call.softcap else None,
        "KEY_HEADS": key_heads,
        "GROUP": query.shape[1] // key_heads,
        "DIM": dim,
        "PADDED_DIM": max(16, power_of_two(dim)),
        "BLOCK_TOKENS": call.layout.block_tokens,
        # On the GPUs that have few stages, the wider tile of keys spills registers.
        "COLUMNS": 64 if dim <= 128 and stages >= 3 else 32,
        # Triton gives every other stage to the block table, which the loads of keys wait for.
        "num_stages": 2 * stages - 1,
    }


@triton.jit(do_not_specialize=["slots"])
def _write(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    slots: tl.tensor,
    key_token: tl.tensor,
    key_head: tl.tensor,
    value_token: tl.tensor,
    value_head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    # Here and below, arguments such as `key_token` are strides, in elements.
    token = tl.program_id(0).to(tl.int64)
    element = tl.program_id(1) * _WRITTEN_ELEMENTS + tl.arange(0, _WRITTEN_ELEMENTS)
    head, channel = (element // DIM).to(tl.int64), element % DIM
    in_bounds = element < KEY_HEADS * DIM
    k = tl.load(key + token * key_token + head * key_head + channel, in_bounds)
    v = tl.load(value + token * value_token + head * value_head + channel, in_bounds)
    target = tl.load(slots + token).to(tl.int64) * (KEY_HEADS * DIM) + element
    tl.store(key_cache + target, k, in_bounds)
    tl.store(value_cache + target, v, in_bounds)


@triton.jit
def _split_size(keys: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Returns how many keys are in each split of a sequence that sees `keys` of them."""
    return tl.maximum(tl.cdiv(keys, _MAX_SPLITS * COLUMNS) * COLUMNS, _MIN_SPLIT_KEYS)


@triton.jit(do_not_specialize=_VARYING)
def _attend_split(
    partials: tl.tensor,
    log_totals: tl.tensor,
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    query_token: tl.tensor,
    query_head: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    key_head, sequence, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token, length = tl.load(offsets + sequence), tl.load(lengths + sequence)
    keys = tl.minimum(length, window)
    size = _split_size(keys, COLUMNS)
    low = length - keys + split * size
    if (tl.load(offsets + sequence + 1) != token + 1) | (low >= length):
        return

    member, channel = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    head = (key_head * GROUP + member).to(tl.int64)
    in_bounds = (member[:, None] < GROUP) & (channel < DIM)
    query += token.to(tl.int64) * query_token + head[:, None] * query_head
    result, log_total = _attend_keys(
        tl.load(query + channel, in_bounds, 0.0),
        tl.zeros([ROWS], tl.int32) + length - 1,
        key_cache + key_head * DIM,
        value_cache + key_head * DIM,
        table + sequence.to(tl.int64) * table_width,
        low,
        low,
        tl.minimum(low + size, length),
        window,
        scale,
        softcap,
        KEY_HEADS,
        DIM,
        BLOCK_TOKENS,
        COLUMNS,
    )
    row = (split * tl.num_programs(1) + sequence).to(tl.int64) * (KEY_HEADS * GROUP) + head
    tl.store(partials + row[:, None] * DIM + channel, result, in_bounds)
    tl.store(log_totals + row, log_total, member < GROUP)


@triton.jit(do_not_specialize=["offsets", "lengths", "window"])
def _merge_splits(
    output: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(0), tl.program_id(1)
    token, keys = tl.load(offsets + sequence), tl.minimum(tl.load(lengths + sequence), window)
    if tl.load(offsets + sequence + 1) != token + 1:
        return

    # It always sums `_MAX_SPLITS` terms, so that the table's width cannot change their order.
    split, channel = tl.arange(0, _MAX_SPLITS), tl.arange(0, PADDED_DIM)
    is_used = split * _split_size(keys, COLUMNS) < keys
    row = (split * tl.num_programs(1) + sequence).to(tl.int64) * HEADS + head
    log_total = tl.load(log_totals + row, is_used, float("-inf"))
    present = is_used[:, None] & (channel[None, :] < DIM)
    partial = tl.load(partials + row[:, None] * DIM + channel[None, :], present, 0.0)
    weights = tl.exp2(log_total - tl.max(log_total))
    result = tl.sum(partial * weights[:, None], 0) / tl.sum(weights)
    output += (token.to(tl.int64) * HEADS + head) * DIM
    tl.store(output + channel, result.to(output.dtype.element_ty), channel < DIM)


@triton.jit(do_not_specialize=["sequences", *_VARYING])
def _attend_tile(
    output: tl.tensor,
    sequences: tl.tensor,
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    query_token: tl.tensor,
    query_head: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # Late queries see the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, key_head = program // KEY_HEADS, program % KEY_HEADS
    # Each token has GROUP rows. Sequence s starts at tile `offsets[s] * GROUP // ROWS + s`, which
    # leaves room for its last, partial tile.
    sequence = tl.full([], -1, tl.int32)
    for first in range(0, sequences, ROWS):
        candidate = first + tl.arange(0, ROWS)
        exists = candidate < sequences
        first_tile = tl.load(offsets + candidate, exists, 0) * GROUP // ROWS + candidate
        sequence += tl.sum((exists & (first_tile <= tile)).to(tl.int32))
    first_token, length = tl.load(offsets + sequence), tl.load(lengths + sequence)
    tokens = tl.load(offsets + sequence + 1) - first_token
    first_row = (tile - first_token * GROUP // ROWS - sequence) * ROWS
    if (tokens == 1) | (first_row >= tokens * GROUP):
        return

    row, channel = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    in_bounds = (row[:, None] < tokens * GROUP) & (channel < DIM)
    place = tl.minimum(row // GROUP, tokens - 1)  # Spare rows see what the last token sees.
    token = (first_token + place).to(tl.int64)[:, None]
    head = (key_head * GROUP + row % GROUP).to(tl.int64)[:, None]
    cached = length - tokens
    low = tl.maximum(cached + first_row // GROUP + 1 - window, 0)
    # The keys' tiles start at fixed positions, so the size of a chunk does not change a row's sums.
    result, _ = _attend_keys(
        tl.load(query + token * query_token + head * query_head + channel, in_bounds, 0.0),
        cached + place,
        key_cache + key_head * DIM,
        value_cache + key_head * DIM,
        table + sequence.to(tl.int64) * table_width,
        low // COLUMNS * COLUMNS,
        low,
        tl.minimum(cached + (first_row + ROWS - 1) // GROUP + 1, length),
        window,
        scale,
        softcap,
        KEY_HEADS,
        DIM,
        BLOCK_TOKENS,
        COLUMNS,
    )
    output += (token * (KEY_HEADS * GROUP) + head) * DIM + channel
    tl.store(output, result.to(output.dtype.element_ty), in_bounds)


@triton.jit
def _attend_keys(
    q: tl.tensor,
    position: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attends from rows at `position` to the keys in [low, high), in tiles that begin at `start`.

    The tiles must hold no other key that a row sees. Returns each row's result, and the base-2
    logarithm of its softmax's denominator.
    """
    channel = tl.arange(0, q.shape[1])[None, :]
    weighted = tl.zeros(q.shape, tl.float32)
    total = tl.zeros(position.shape, tl.float32)
    peak = tl.full(position.shape, float("-inf"), tl.float32)
    for first in range(start, high, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        # Other slots may hold NaN, which a weight of zero would not cancel.
        is_read = (column >= low) & (column < high)
        block = tl.load(table + column // BLOCK_TOKENS, is_read, 0).to(tl.int64)
        slot = block * BLOCK_TOKENS + column % BLOCK_TOKENS
        source = slot[:, None] * (KEY_HEADS * DIM) + channel
        present = is_read[:, None] & (channel < DIM)
        scores = tl.dot(q, tl.trans(tl.load(key_cache + source, present, 0.0)))
        if softcap is None:
            scores *= scale * _LOG2_E
        else:
            scores = _tanh(scores * (scale / softcap)) * (softcap * _LOG2_E)
        # Without its sign, the distance to a later key is larger than any window.
        distance = (position[:, None] - column[None, :]).to(tl.uint32)
        scores = tl.where(distance < window.to(tl.uint32), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # It may have seen nothing yet.
        weights = tl.exp2(scores - base[:, None])
        decay = tl.exp2(peak - base)
        total = total * decay + tl.sum(weights, 1)
        v = tl.load(value_cache + source, present, 0.0)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])
        peak = new_peak
    return weighted / total[:, None], peak + tl.log2(total)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Triton's own is in each vendor's library, which its interpreter lacks.
    return 1 - 2 / (tl.exp2(tl.minimum(x, 20.0) * (2 * _LOG2_E)) + 1)
