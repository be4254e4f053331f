"""Linear layers whose weights and inputs are both int8, or both FP8."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from omni_core.api import Int8Format, Linear, QuantizedWeight
from omni_triton.launch import blocks, dense_rows, launch, per_sample
from omni_triton.quantize import quantize_rows

_BAND = tl.constexpr(8)  # So many tiles of rows run together, and share weights in the L2 cache.


class Tile(NamedTuple):
    """The part of a product that one program computes, and how it is compiled."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None
    """A cap for each thread. It lets two programs share a multiprocessor, so that one multiplies
    while the other writes its output."""


def linear(call: Linear, stages: int, caps_registers: bool) -> Tensor:
    """Quantizes the input once, and multiplies it by each weight."""
    assert isinstance(call.weight, QuantizedWeight)
    weight_format = call.weight.format
    rotation = weight_format.rotation if isinstance(weight_format, Int8Format) else 1
    code_dtype = call.weight.tensors["values"].dtype
    codes, row_scales = quantize_rows(call.input, call.norm, code_dtype, rotation)
    rows, inputs = codes.shape
    output = call.input.new_empty((rows, call.output_features))
    residual = None if call.residual is None else dense_rows(call.residual)
    gate, gate_stride, gate_rows = per_sample(call.gate, rows)

    first_column = 0
    for index, (weight, bias) in enumerate(call.projections):
        assert isinstance(weight, QuantizedWeight)
        outputs = weight.shape[0]
        # SwiGLU's first product leaves its SiLU in the output, and the second multiplies that.
        is_unfinished = call.activation == "swiglu" and index == 0
        tile = _tile(rows, outputs, stages)
        launch(
            _multiply,
            (blocks(rows, tile.rows) * blocks(outputs, tile.columns),),
            output,
            codes,
            row_scales,
            weight.tensors["values"],
            weight.tensors["scale"],
            None if bias is None else bias.contiguous(),
            None if is_unfinished else gate,
            gate_stride,
            gate_rows,
            None if is_unfinished else residual,
            0 if residual is None else residual.stride(0),
            output.stride(0),
            first_column,
            rows,
            outputs,
            INPUTS=inputs,
            ACTIVATION="silu" if is_unfinished else call.activation,
            ONE_GATE=gate_rows == rows or gate_rows % tile.rows == 0,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **({"maxnreg": tile.registers} if caps_registers else {}),
        )
        if not is_unfinished:
            first_column += outputs
    return output


def _tile(rows: int, outputs: int, stages: int) -> Tile:
    if rows <= 16:
        return Tile(16, 32, 256, 4, stages + 1)
    if blocks(rows, 128) * blocks(outputs, 128) < 128:
        return Tile(64, 64, 128, 4, stages + 1)
    return Tile(128, 128, 128, 8, stages, registers=128)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        x *= tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    return x


@triton.jit(do_not_specialize=["gate_rows", "rows"])
def _multiply(
    output: tl.tensor,
    codes: tl.tensor,
    row_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    gate_rows: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    output_stride: tl.tensor,
    first_column: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ONE_GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    band_programs = _BAND * tl.cdiv(outputs, COLUMNS)
    band_start = tl.program_id(0) // band_programs * _BAND
    band_height = tl.minimum(tl.cdiv(rows, ROWS) - band_start, _BAND)
    place = tl.program_id(0) % band_programs
    first_row = (band_start + place % band_height) * ROWS
    row = first_row + tl.arange(0, ROWS)
    column = place // band_height * COLUMNS + tl.arange(0, COLUMNS)
    in_bounds = (row < rows)[:, None] & (column < outputs)[None, :]

    # A tile that overhangs reads the last row again, so that the loop needs no mask for that.
    row = tl.minimum(row, rows - 1)
    depth = tl.arange(0, DEPTH)[None, :]
    codes += row.to(tl.int64)[:, None] * INPUTS + depth
    weight += tl.minimum(column, outputs - 1).to(tl.int64)[:, None] * INPUTS + depth
    sum_dtype: tl.constexpr = tl.int32 if codes.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros([ROWS, COLUMNS], sum_dtype)
    for start in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            x, w = tl.load(codes + start), tl.load(weight + start)
        else:
            present = start + depth < INPUTS
            x, w = tl.load(codes + start, present, 0.0), tl.load(weight + start, present, 0.0)
        sums = tl.dot(x, tl.trans(w), sums, out_dtype=sum_dtype)

    result = sums.to(tl.float32) * tl.load(row_scales + row)[:, None]
    result *= tl.load(weight_scales + column, column < outputs, 0.0)[None, :]
    if bias is not None:
        result += tl.load(bias + column, column < outputs, 0.0).to(tl.float32)[None, :]
    result = _activate(result, ACTIVATION)
    output_column = first_column + column[None, :]
    output += row.to(tl.int64)[:, None] * output_stride + output_column
    if ACTIVATION == "swiglu":
        result *= tl.load(output, in_bounds, 0.0).to(tl.float32)
    if gate is not None:
        # Where a tile's rows share their gate, reading it once saves many registers.
        sample = (first_row if ONE_GATE else row[:, None]) // gate_rows
        gate += sample.to(tl.int64) * gate_stride + output_column
        result *= tl.load(gate, (column < outputs)[None, :], 0.0).to(tl.float32)
    if residual is not None:
        residual += row.to(tl.int64)[:, None] * residual_stride + output_column
        result += tl.load(residual, in_bounds, 0.0).to(tl.float32)
    tl.store(output, result.to(output.dtype.element_ty), in_bounds)
