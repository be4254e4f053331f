"""Attention in which each query sees one interval of keys. Hidden blocks are never loaded."""

import math

import triton
import triton.language as tl
from torch import Tensor

from omni_core.api import Attention
from omni_triton.launch import blocks, launch, power_of_two


def attention(call: Attention, stages: int) -> Tensor:
    """Launches the attention kernel, with `stages` blocks of keys and values in flight."""
    query, key, value, intervals = call.query, call.key, call.value, call.intervals
    batch, queries, heads, dim = query.shape
    output = query.new_empty(query.shape)
    padded_dim = max(16, power_of_two(dim))
    rows, columns = (128, 64) if padded_dim <= 128 else (64, 32)
    rows = min(rows, max(16, power_of_two(queries)))
    launch(
        _attend,
        (blocks(queries, rows) * heads * batch,),
        output,
        query,
        key,
        value,
        intervals.start if intervals else None,
        intervals.stop if intervals else None,
        *query.stride()[:3],
        *key.stride()[:3],
        *value.stride()[:3],
        queries,
        key.shape[1],
        heads,
        heads // key.shape[2],
        call.scale * math.log2(math.e),
        DIM=dim,
        PADDED_DIM=padded_dim,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=8 if rows * padded_dim >= 128 * 128 else 4,
        num_stages=stages,
    )
    return output


@triton.jit
def _attend(
    output: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    query_sample: tl.tensor,
    query_token: tl.tensor,
    query_head: tl.tensor,
    key_sample: tl.tensor,
    key_token: tl.tensor,
    key_head: tl.tensor,
    value_sample: tl.tensor,
    value_token: tl.tensor,
    value_head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Arguments such as `query_token` are strides, in elements.
    # Late queries see the most keys, so they start first. Neighbouring programs share their keys.
    row_blocks = tl.cdiv(queries, ROWS)
    program = tl.program_id(0)
    row = (row_blocks - 1 - program % row_blocks) * ROWS + tl.arange(0, ROWS)
    head = (program // row_blocks % heads).to(tl.int64)
    sample = (program // row_blocks // heads).to(tl.int64)
    channel = tl.arange(0, PADDED_DIM)[None, :]
    in_bounds = row < queries
    token = sample * queries + row

    if stops is None:
        start = tl.zeros([ROWS], tl.int32)
        stop = start + keys
    else:
        start = tl.load(starts + token, in_bounds, 0)
        stop = tl.load(stops + token, in_bounds, 0)
    sees = in_bounds & (start < stop)
    # Some row sees each key in [low, high), and every row each in [inner_low, inner_high).
    low = tl.min(tl.where(sees, start, keys)) // COLUMNS * COLUMNS
    high = tl.max(tl.where(sees, stop, 0))
    inner_low = tl.maximum(tl.cdiv(tl.max(tl.where(in_bounds, start, 0)), COLUMNS) * COLUMNS, low)
    inner_high = tl.min(tl.where(in_bounds, stop, keys)) // COLUMNS * COLUMNS
    inner_high = tl.maximum(inner_high, inner_low)

    query += sample * query_sample + head * query_head + row[:, None].to(tl.int64) * query_token
    q = tl.load(query + channel, in_bounds[:, None] & (channel < DIM), 0.0)
    key += sample * key_sample + head // group * key_head
    value += sample * value_sample + head // group * value_head
    weighted = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    # The blocks before, inside and after the range that every row sees. The outer two need a mask.
    for part in tl.static_range(3):
        if part == 0:
            first, last = low, tl.minimum(inner_low, high)
        elif part == 1:
            first, last = inner_low, inner_high
        else:
            first, last = inner_high, high
        for block in range(first, last, COLUMNS):
            column = (block + tl.arange(0, COLUMNS)).to(tl.int64)
            present = channel < DIM
            if part != 1:
                present = present & (column[:, None] < high)
            k = tl.load(key + column[:, None] * key_token + channel, present, 0.0)
            scores = tl.dot(q, tl.trans(k)) * scale
            if part != 1:
                inside = (column[None, :] >= start[:, None]) & (column[None, :] < stop[:, None])
                scores = tl.where(inside, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            base = new_peak
            if part != 1:  # A row may have seen nothing yet.
                base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            weights = tl.exp2(scores - base[:, None])
            decay = tl.exp2(peak - base)
            total = total * decay + tl.sum(weights, 1)
            v = tl.load(value + column[:, None] * value_token + channel, present, 0.0)
            weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])
            peak = new_peak

    result = tl.where(sees[:, None], weighted / tl.where(sees, total, 1.0)[:, None], 0.0)
    output += (token[:, None] * heads + head) * DIM + channel
    tl.store(output, result.to(output.dtype.element_ty), in_bounds[:, None] & (channel < DIM))
