"""Block-sparse attention in one launch. A block of queries loads only the blocks that it sees."""

import math

import triton
import triton.language as tl
from torch import Tensor

from omni_core.api import BlockSparseAttention
from omni_triton.launch import blocks, launch, power_of_two


def block_sparse_attention(call: BlockSparseAttention, stages: int) -> Tensor:
    """Launches the kernel, with `stages` tiles of keys and values in flight."""
    query, key, value = call.input, call.key, call.value
    batch, _, heads, dim = query.shape
    block_count = len(call.block_lengths)
    output = query.new_empty(query.shape)
    padded_dim = max(16, power_of_two(dim))
    # A tile never spans two blocks of queries, since they see different keys. With blocks of 64,
    # one group of four warps makes a whole wgmma, and two programs fit in an H100's multiprocessor.
    padded_block = max(16, power_of_two(call.block_size))
    rows, columns = (128, 64) if padded_dim <= 128 else (64, 32)
    rows, columns = min(rows, padded_block), min(columns, padded_block)
    launch(
        _attend,
        (batch * heads * block_count * blocks(call.block_size, rows),),
        output,
        query,
        key,
        value,
        call.block_lengths,
        call.chosen,
        *query.stride()[:3],
        *key.stride()[:3],
        *value.stride()[:3],
        heads,
        block_count,
        call.global_blocks,
        call.chosen.shape[3],
        call.scale * math.log2(math.e),
        BLOCK=call.block_size,
        DIM=dim,
        PADDED_DIM=padded_dim,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=8 if rows * padded_dim >= 128 * 128 else 4,
        num_stages=stages,
    )
    return output


@triton.jit
def _seen_block(
    position: tl.tensor, leading: tl.tensor, count: tl.tensor, chosen: tl.tensor
) -> tl.tensor:
    """Returns one of the `count` blocks that a program sees. Past them, it returns block 0."""
    choice = tl.load(chosen + (position - leading), (position >= leading) & (position < count), 0)
    return tl.where(position < leading, position, choice)


# The counts differ from request to request, and must not cause a compilation.
@triton.jit(do_not_specialize=["block_count", "global_blocks", "choices"])
def _attend(
    output: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    lengths: tl.tensor,
    chosen: tl.tensor,
    query_sample: tl.tensor,
    query_token: tl.tensor,
    query_head: tl.tensor,
    key_sample: tl.tensor,
    key_token: tl.tensor,
    key_head: tl.tensor,
    value_sample: tl.tensor,
    value_token: tl.tensor,
    value_head: tl.tensor,
    heads: tl.tensor,
    block_count: tl.tensor,
    global_blocks: tl.tensor,
    choices: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Arguments such as `query_token` are strides, in elements.
    # Neighbouring programs share a head's keys. Its global blocks take longest, and go first.
    ROW_TILES: tl.constexpr = (BLOCK + ROWS - 1) // ROWS
    KEY_TILES: tl.constexpr = (BLOCK + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    row = program % ROW_TILES * ROWS + tl.arange(0, ROWS)
    block = program // ROW_TILES % block_count
    sample_head = (program // ROW_TILES // block_count).to(tl.int64)
    sample, head = sample_head // heads, sample_head % heads
    slot = (block.to(tl.int64) * BLOCK + row)[:, None]
    channel = tl.arange(0, PADDED_DIM)[None, :]
    is_token = (row < tl.load(lengths + block))[:, None]

    query += sample * query_sample + head * query_head + slot * query_token
    q = tl.load(query + channel, is_token & (channel < DIM), 0.0)
    column = tl.arange(0, COLUMNS)
    wide_column = column[:, None].to(tl.int64)
    key += sample * key_sample + head * key_head + wide_column * key_token + channel
    value += sample * value_sample + head * value_head + wide_column * value_token + channel

    # It sees the first `leading` blocks, and then its choices.
    is_global = block < global_blocks
    leading = tl.where(is_global, block_count, global_blocks)
    count = tl.where(is_global, block_count, global_blocks + choices)
    chosen += (sample_head * (block_count - global_blocks) + block - global_blocks) * choices

    weighted = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    # Each step looks up the next one's block. Triton would spend its stages on a chain of loads
    # within one step, and leave none to fetch keys and values ahead.
    seen = _seen_block(0, leading, count, chosen)
    length = tl.load(lengths + seen)
    for step in range(count * KEY_TILES):
        offset = step % KEY_TILES * COLUMNS
        first = seen.to(tl.int64) * BLOCK + offset
        is_key = column < length - offset
        present = is_key[:, None] & (channel < DIM)
        k = tl.load(key + first * key_token, present, 0.0)
        # The first tile has a token, so no peak stays infinite. The scale is positive.
        scores = tl.where(is_key[None, :], tl.dot(q, tl.trans(k)), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        v = tl.load(value + first * value_token, present, 0.0)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])
        peak = new_peak
        seen = _seen_block((step + 1) // KEY_TILES, leading, count, chosen)
        length = tl.load(lengths + seen)

    result = tl.where(is_token, weighted / total[:, None], 0.0)
    output += ((sample * block_count * BLOCK + slot) * heads + head) * DIM + channel
    tl.store(output, result.to(output.dtype.element_ty), (row < BLOCK)[:, None] & (channel < DIM))
