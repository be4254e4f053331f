"""Linear layers whose quantized weights are widened to the input's dtype as they are read."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from omni_core.api import Fp8Format, Linear, QuantizedWeight
from omni_triton.dequantize import load_weights
from omni_triton.launch import blocks, dense_rows, launch

_FEW_ROWS = 32
_PIECE = 2**26  # With more rows, so many weights at a time are expanded for the vendor's product.


def linear(call: Linear) -> Tensor:
    """Multiplies by the weight in one launch if there are few rows, and else expands it first."""
    weight = call.weight
    assert isinstance(weight, QuantizedWeight)
    if len(call.input) <= _FEW_ROWS:
        return _multiply_few_rows(call, weight)
    outputs, inputs = weight.shape
    step = max(_PIECE // inputs, 1)
    pieces = []
    for start in range(0, outputs, step):
        stop = min(start + step, outputs)
        values = _expand_rows(weight, start, stop, call.input.dtype)
        bias = None if call.bias is None else call.bias[start:stop]
        pieces.append(functional.linear(call.input, values, bias))
    output = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)
    return output if call.residual is None else output.add_(call.residual)


def _storage(weight: QuantizedWeight) -> dict[str, Any]:
    """Returns the arguments with which `load_weights` reads this matrix."""
    inputs = weight.shape[1]
    if isinstance(weight.format, Fp8Format):
        stored, scales = weight.tensors["values"].view(torch.uint8), weight.tensors["scale"]
        group = weight.format.group or inputs
    else:
        stored, scales, group = weight.tensors["blocks"], None, None
    name = weight.format.name
    return {"stored": stored, "scales": scales, "INPUTS": inputs, "FORMAT": name, "GROUP": group}


def _multiply_few_rows(call: Linear, weight: QuantizedWeight) -> Tensor:
    x = dense_rows(call.input)
    rows, outputs = len(x), weight.shape[0]
    output = x.new_empty((rows, outputs))
    residual = None if call.residual is None else dense_rows(call.residual)
    tile = {"ROWS": 16, "COLUMNS": 16, "DEPTH": 256}
    launch(
        _multiply,
        (blocks(outputs, tile["COLUMNS"]), blocks(rows, tile["ROWS"])),
        output,
        x,
        x.stride(0),
        None if call.bias is None else call.bias.contiguous(),
        residual,
        0 if residual is None else residual.stride(0),
        rows,
        outputs,
        **_storage(weight),
        **tile,
        num_warps=4,
        num_stages=2,
    )
    return output


def _expand_rows(weight: QuantizedWeight, start: int, stop: int, dtype: torch.dtype) -> Tensor:
    inputs = weight.shape[1]
    values = torch.empty((stop - start, inputs), dtype=dtype, device=weight.device)
    tile = {"ROWS": 8, "DEPTH": 256}
    grid = (blocks(stop - start, tile["ROWS"]), blocks(inputs, tile["DEPTH"]))
    launch(_expand, grid, values, start, stop, **_storage(weight), **tile, num_warps=4)
    return values


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    output: tl.tensor,
    source: tl.tensor,
    source_stride: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    stored: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    depth = tl.arange(0, DEPTH)[None, :]
    weight_row = tl.minimum(column, outputs - 1)
    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        present = (row < rows) & (start + depth < INPUTS)
        x = tl.load(source + row * source_stride + start + depth, present, 0.0)
        w = load_weights(stored, scales, weight_row, start, INPUTS, DEPTH, FORMAT, GROUP)
        result = tl.dot(x, tl.trans(w.to(x.dtype)), result)

    column = column[None, :]
    in_bounds = (row < rows) & (column < outputs)
    if bias is not None:
        result += tl.load(bias + column, column < outputs, 0.0).to(tl.float32)
    if residual is not None:
        result += tl.load(residual + row * residual_stride + column, in_bounds, 0.0).to(tl.float32)
    tl.store(output + row * outputs + column, result.to(output.dtype.element_ty), in_bounds)


@triton.jit(do_not_specialize=["first_row", "stop_row"])
def _expand(
    output: tl.tensor,
    first_row: tl.tensor,
    stop_row: tl.tensor,
    stored: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = first_row + tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(1) * DEPTH
    weight_row = tl.minimum(row, stop_row - 1)
    values = load_weights(stored, scales, weight_row, start, INPUTS, DEPTH, FORMAT, GROUP)
    column = start + tl.arange(0, DEPTH)[None, :]
    output += (row - first_row).to(tl.int64)[:, None] * INPUTS + column
    in_bounds = (row < stop_row)[:, None] & (column < INPUTS)
    tl.store(output, values.to(output.dtype.element_ty), in_bounds)
