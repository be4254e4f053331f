"""RMSNorm and RoPE in one pass. A program takes one token, so its heads share the tables."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_core.api import Rope
from omni_triton.launch import (
    REMEMBERED_SHAPES,
    TILE,
    PreparedLaunch,
    blocks,
    dense_rows,
    power_of_two,
)


def rope(call: Rope) -> Tensor:
    """Rotates each head by its token's angles, after an RMSNorm if the call has one."""
    x, cos, sin = call.input, call.cos, call.sin
    strides = x.stride(), cos.stride(), sin.stride()
    if strides[0][3] != 1 or strides[1][2] != 1 or strides[2][2] != 1:
        x, cos, sin = dense_rows(x), dense_rows(cos), dense_rows(sin)
        strides = x.stride(), cos.stride(), sin.stride()
    run = _prepare(x.shape, cos.shape, sin.shape, *strides, call.epsilon, call.interleaved)
    output = torch.empty_like(x, memory_format=torch.contiguous_format)
    run(output, x, cos, sin, None if call.weight is None else call.weight.contiguous())
    return output


@lru_cache(REMEMBERED_SHAPES)
def _prepare(
    shape: torch.Size,
    cos_shape: torch.Size,
    sin_shape: torch.Size,
    strides: tuple[int, ...],
    cos_strides: tuple[int, ...],
    sin_strides: tuple[int, ...],
    epsilon: float | None,
    interleaved: bool,
) -> PreparedLaunch:
    batch, length, heads, dim = shape
    rotated = cos_shape[2]
    head_block = min(power_of_two(heads), max(1, TILE // power_of_two(dim)))
    return PreparedLaunch(
        _rope,
        (batch * length, blocks(heads, head_block)),
        epsilon,
        *strides[:3],
        0 if cos_shape[0] == 1 else cos_strides[0],  # All samples may share a table.
        cos_strides[1],
        0 if sin_shape[0] == 1 else sin_strides[0],
        sin_strides[1],
        length,
        heads,
        DIM=dim,
        ROTATED=rotated,
        PAIRS=power_of_two(rotated // 2),
        REST=power_of_two(max(dim - rotated, 1)),
        HEADS=head_block,
        INTERLEAVED=interleaved,
        num_warps=4,
    )


@triton.jit
def _load_pairs(
    rows: tl.tensor,
    in_bounds: tl.tensor,
    ROTATED: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if INTERLEAVED:  # One dense load, since a strided one could not use vectors.
        column = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.load(rows + column, in_bounds & (column < ROTATED), 0.0).to(tl.float32)
        first, second = tl.split(tl.reshape(both, (rows.shape[0], PAIRS, 2)))
    else:
        column = tl.arange(0, PAIRS)[None, :]
        in_bounds = in_bounds & (column < ROTATED // 2)
        first = tl.load(rows + column, in_bounds, 0.0).to(tl.float32)
        second = tl.load(rows + ROTATED // 2 + column, in_bounds, 0.0).to(tl.float32)
    return first, second


@triton.jit
def _rope(
    output: tl.tensor,
    source: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    source_sample: tl.tensor,
    source_token: tl.tensor,
    source_head: tl.tensor,
    cos_sample: tl.tensor,
    cos_token: tl.tensor,
    sin_sample: tl.tensor,
    sin_token: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    # Arguments such as `source_token` are strides, in elements.
    program = tl.program_id(0).to(tl.int64)
    sample, token = program // length, program % length
    head = tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    in_bounds = head < heads
    one_row = tl.zeros([1, 1], tl.int32)
    always = one_row == 0
    source += sample * source_sample + token * source_token + head * source_head
    output += (program * heads + head) * DIM

    first, second = _load_pairs(source, in_bounds, ROTATED, PAIRS, INTERLEAVED)
    squares = tl.sum(first * first + second * second, 1)
    tail = ROTATED + tl.arange(0, REST)[None, :]
    if ROTATED < DIM:
        rest = tl.load(source + tail, in_bounds & (tail < DIM), 0.0).to(tl.float32)
        squares += tl.sum(rest * rest, 1)
    if epsilon is not None:
        factor = tl.rsqrt(squares / DIM + epsilon)[:, None]
        first, second = first * factor, second * factor
        if ROTATED < DIM:
            rest *= factor
        if weight is not None:
            gain, second_gain = _load_pairs(weight + one_row, always, ROTATED, PAIRS, INTERLEAVED)
            first, second = first * gain, second * second_gain
            if ROTATED < DIM:
                rest *= tl.load(weight + tail, tail < DIM, 0.0).to(tl.float32)

    cos += sample * cos_sample + token * cos_token + one_row
    sin += sample * sin_sample + token * sin_token + one_row
    first_cos, second_cos = _load_pairs(cos, always, ROTATED, PAIRS, INTERLEAVED)
    first_sin, second_sin = _load_pairs(sin, always, ROTATED, PAIRS, INTERLEAVED)
    narrow = output.dtype.element_ty
    new_first = (first * first_cos - second * first_sin).to(narrow)
    new_second = (second * second_cos + first * second_sin).to(narrow)
    if INTERLEAVED:
        column = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.reshape(tl.join(new_first, new_second), (HEADS, 2 * PAIRS))
        tl.store(output + column, both, in_bounds & (column < ROTATED))
    else:
        column = tl.arange(0, PAIRS)[None, :]
        tl.store(output + column, new_first, in_bounds & (column < ROTATED // 2))
        tl.store(output + ROTATED // 2 + column, new_second, in_bounds & (column < ROTATED // 2))
    if ROTATED < DIM:
        tl.store(output + tail, rest.to(narrow), in_bounds & (tail < DIM))
