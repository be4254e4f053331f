"""SwiGLU and the scaled residual. Their inputs are often halves or slices of wider rows."""

import triton
import triton.language as tl
from torch import Tensor

from omni_core.api import ScaledResidual, SwiGlu
from omni_triton.launch import TILE, blocks, dense_rows, launch, power_of_two


def swiglu(call: SwiGlu) -> Tensor:
    """Multiplies the input by the SiLU of its gate."""
    width = call.input.shape[-1]
    x, gate = (dense_rows(part.reshape(-1, width)) for part in (call.input, call.gate))
    output = x.new_empty(call.input.shape)
    grid, tile = _tiling(len(x), width)
    launch(_swiglu, grid, output, x, gate, x.stride(0), gate.stride(0), len(x), **tile)
    return output


def scaled_residual(call: ScaledResidual) -> Tensor:
    """Adds the scaled input to the residual."""
    batch, length, width = call.input.shape
    tensors = [dense_rows(x) for x in (call.input, call.scale, call.residual)]
    strides = [stride for x in tensors for stride in x.stride()[:2]]
    output = call.input.new_empty(call.input.shape, dtype=call.dtype)
    grid, tile = _tiling(batch * length, width)
    launch(_scaled_residual, grid, output, *tensors, *strides, length, batch * length, **tile)
    return output


def _tiling(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    columns = min(power_of_two(width), 512)
    tile = {"WIDTH": width, "ROWS": TILE // columns, "COLUMNS": columns, "num_warps": 8}
    return (blocks(rows, tile["ROWS"]) * blocks(width, columns),), tile


@triton.jit
def _tile(
    rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit
def _swiglu(
    output: tl.tensor,
    source: tl.tensor,
    gates: tl.tensor,
    source_row: tl.tensor,
    gate_row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # `source_row` and `gate_row` are strides, in elements.
    row, column, in_bounds = _tile(rows, WIDTH, ROWS, COLUMNS)
    row = row.to(tl.int64)
    x = tl.load(source + row * source_row + column, in_bounds, 0.0).to(tl.float32)
    gate = tl.load(gates + row * gate_row + column, in_bounds, 0.0).to(tl.float32)
    result = x * gate * tl.sigmoid(gate)
    tl.store(output + row * WIDTH + column, result.to(output.dtype.element_ty), in_bounds)


@triton.jit
def _scaled_residual(
    output: tl.tensor,
    source: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor,
    source_sample: tl.tensor,
    source_token: tl.tensor,
    scale_sample: tl.tensor,
    scale_token: tl.tensor,
    residual_sample: tl.tensor,
    residual_token: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Arguments such as `source_token` are strides, in elements.
    row, column, in_bounds = _tile(rows, WIDTH, ROWS, COLUMNS)
    sample, token = (row // length).to(tl.int64), (row % length).to(tl.int64)
    x = tl.load(source + sample * source_sample + token * source_token + column, in_bounds, 0.0)
    scale = tl.load(scales + sample * scale_sample + token * scale_token + column, in_bounds, 0.0)
    base = tl.load(
        residual + sample * residual_sample + token * residual_token + column, in_bounds, 0.0
    )
    result = base.to(tl.float32) + x.to(tl.float32) * scale.to(tl.float32)
    output += row.to(tl.int64) * WIDTH + column
    tl.store(output, result.to(output.dtype.element_ty), in_bounds)
