"""A mixture of experts in four launches, which read only the chosen experts and never wait.

A *pair* is a token and one of its choices. The pairs are sorted by expert, and each expert's run of
them is cut into tiles, so that a tile's rows share one matrix.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_core.api import Experts
from omni_triton.launch import blocks, dense_rows, launch, power_of_two

# With few pairs for each expert, narrow tiles spread the reading of its matrix over the device.
_FEW_PAIRS = {"ROWS": 16, "COLUMNS": 32, "DEPTH": 128}
_MANY_PAIRS = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 64}
_SORTED_AT_ONCE = 1024
_MIXED_COLUMNS = 1024


def experts(call: Experts, stages: int) -> Tensor:
    """Runs each token's experts, and adds up their weighted outputs."""
    x = call.input.contiguous()
    tokens, choices = call.chosen.shape
    expert_count, width, inner_width = call.down.shape
    pairs = tokens * choices

    order = x.new_empty(pairs, dtype=torch.int32)
    counts = x.new_empty(expert_count, dtype=torch.int32)
    launch(_sort, (expert_count,), order, counts, call.chosen.contiguous(), pairs, _SORTED_AT_ONCE)

    tile = _FEW_PAIRS if pairs <= _FEW_PAIRS["ROWS"] * expert_count else _MANY_PAIRS
    # Only the device knows how many tiles there are. Each expert may end with a partial one.
    most_tiles = min(pairs, pairs // tile["ROWS"] + expert_count)

    def multiply(rows: Tensor, matrices: Tensor, outputs: int, is_swiglu: bool) -> Tensor:
        product = x.new_empty((pairs, outputs))
        launch(
            _multiply,
            (blocks(outputs, tile["COLUMNS"]), most_tiles),
            product,
            rows,
            matrices,
            order,
            counts,
            EXPERTS=expert_count,
            PADDED_EXPERTS=power_of_two(expert_count),
            INPUTS=rows.shape[1],
            OUTPUTS=outputs,
            PAIRS_PER_ROW=pairs // len(rows),
            IS_SWIGLU=is_swiglu,
            **tile,
            num_warps=4,
            num_stages=stages,
        )
        return product

    inner = multiply(x, call.gate_and_up, inner_width, is_swiglu=True)
    by_pair = multiply(inner, call.down, width, is_swiglu=False)

    output = x.new_empty((tokens, width))
    residual = None if call.residual is None else dense_rows(call.residual)
    launch(
        _mix,
        (tokens, blocks(width, _MIXED_COLUMNS)),
        output,
        by_pair,
        call.weights.contiguous(),
        residual,
        0 if residual is None else residual.stride(0),
        WIDTH=width,
        CHOICES=choices,
        COLUMNS=_MIXED_COLUMNS,
    )
    return output


@triton.jit(do_not_specialize=["pairs"])
def _sort(
    order: tl.tensor, counts: tl.tensor, chosen: tl.tensor, pairs: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # Each program finds one expert's pairs, and lists them after those of all lower experts.
    expert = tl.program_id(0)
    first = 0
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        first += tl.sum((tl.load(chosen + pair, pair < pairs, expert) < expert).to(tl.int32))
    count = 0
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        matches = (tl.load(chosen + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(order + first + count + tl.cumsum(matches, 0) - 1, pair, matches == 1)
        count += tl.sum(matches)
    tl.store(counts + expert, count)


@triton.jit
def _multiply(
    output: tl.tensor,
    source: tl.tensor,
    matrices: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    IS_SWIGLU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile = tl.program_id(1)
    every_expert = tl.arange(0, PADDED_EXPERTS)
    pair_counts = tl.load(counts + every_expert, every_expert < EXPERTS, 0)
    tile_counts = (pair_counts + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= EXPERTS:
        return

    first_pair = tl.sum(tl.where(is_earlier, pair_counts, 0))
    first_tile = tl.sum(tl.where(is_earlier, tile_counts, 0))
    place = (tile - first_tile) * ROWS + tl.arange(0, ROWS)
    is_pair = place < tl.load(counts + expert)
    pair = tl.load(order + first_pair + place, is_pair, 0).to(tl.int64)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, DEPTH)[None, :]
    source += pair // PAIRS_PER_ROW * INPUTS
    matrices += expert.to(tl.int64) * (OUTPUTS * INPUTS * (2 if IS_SWIGLU else 1))
    matrix_rows = matrices + tl.minimum(column, OUTPUTS - 1)[:, None] * INPUTS

    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    up = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        present = start + depth < INPUTS
        x = tl.load(source + start + depth, is_pair[:, None] & present, 0.0)
        result = tl.dot(x, tl.trans(tl.load(matrix_rows + start + depth, present, 0.0)), result)
        if IS_SWIGLU:
            up_rows = tl.load(matrix_rows + OUTPUTS * INPUTS + start + depth, present, 0.0)
            up = tl.dot(x, tl.trans(up_rows), up)
    if IS_SWIGLU:
        result = result * tl.sigmoid(result) * up

    in_bounds = is_pair[:, None] & (column < OUTPUTS)[None, :]
    output += pair * OUTPUTS + column[None, :]
    tl.store(output, result.to(output.dtype.element_ty), in_bounds)


@triton.jit
def _mix(
    output: tl.tensor,
    by_pair: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Atomic additions in `_multiply` would save this launch, but their order changes the rounding.
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    in_bounds = column < WIDTH
    result = tl.zeros([COLUMNS], tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        row = tl.load(by_pair + pair * WIDTH + column, in_bounds, 0.0)
        result += row.to(tl.float32) * tl.load(weights + pair).to(tl.float32)
    if residual is not None:
        result += tl.load(residual + token * residual_stride + column, in_bounds, 0.0).to(
            tl.float32
        )
    tl.store(output + token * WIDTH + column, result.to(output.dtype.element_ty), in_bounds)
