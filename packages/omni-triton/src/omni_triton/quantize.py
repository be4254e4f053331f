"""Prepares the input of an 8-bit product: it normalizes, rotates and quantizes each row."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_core.api import InputNorm, Int8Format
from omni_triton.launch import TILE, blocks, dense_rows, launch, per_sample, power_of_two

_GROUP = tl.constexpr(64)  # Rows are laid out as a matrix this wide, to rotate them with `tl.dot`.
_NO_NORM = InputNorm(epsilon=0.0)


def quantize_rows(
    x: Tensor, norm: InputNorm | None, dtype: torch.dtype, rotation: int
) -> tuple[Tensor, Tensor]:
    """Returns the rows as int8 or FP8 codes, and a float32 scale for each row."""
    rows, width = x.shape
    x = dense_rows(x)
    codes = x.new_empty((rows, width), dtype=dtype)
    scales = x.new_empty(rows, dtype=torch.float32)
    settings = norm or _NO_NORM
    chunk = min(max(power_of_two(width), _GROUP.value), TILE)
    launch(
        _quantize_rows,
        (blocks(rows, TILE // chunk),),
        codes,
        scales,
        x,
        x.stride(0),
        _hadamard(rotation, x.dtype, x.device) if rotation > 1 else None,
        *per_sample(settings.scale, rows),
        *per_sample(settings.shift, rows),
        settings.epsilon,
        rows,
        WIDTH=width,
        ROWS=TILE // chunk,
        CHUNK=chunk,
        NORMALIZES=norm is not None,
        CENTERS=settings.centered,
        ROTATION=rotation,
        num_warps=4,
    )
    return codes, scales


@cache
def _hadamard(rotation: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the matrix that rotates 64 inputs. Its entries are exact in every dtype."""
    identity = torch.eye(_GROUP.value, dtype=torch.float32, device="cpu")
    return Int8Format(min(rotation, _GROUP.value)).rotate(identity).to(device, dtype)


@triton.jit
def _statistics(
    source: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    CENTERS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns what the norm subtracts from each row, and what it then multiplies it by."""
    mean = tl.zeros(source.shape, tl.float32)
    if CENTERS:
        for start in tl.static_range(0, WIDTH, CHUNK):
            column = tl.arange(start, start + CHUNK)[None, :]
            x = tl.load(source + column, column < WIDTH, 0.0).to(tl.float32)
            mean += tl.sum(x, 1, keep_dims=True) / WIDTH
    variance = tl.zeros(source.shape, tl.float32)
    for start in tl.static_range(0, WIDTH, CHUNK):
        column = tl.arange(start, start + CHUNK)[None, :]
        x = tl.load(source + column, column < WIDTH, 0.0).to(tl.float32)
        x = tl.where(column < WIDTH, x - mean, 0.0)
        variance += tl.sum(x * x, 1, keep_dims=True) / WIDTH
    return mean, tl.rsqrt(variance + epsilon)


@triton.jit
def _rotate(rows: tl.tensor, hadamard: tl.tensor, ROTATION: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, _GROUP)
    matrix = tl.load(hadamard + index[:, None] * _GROUP + index[None, :])
    x = tl.dot(tl.reshape(rows.to(matrix.dtype), [rows.numel // _GROUP, _GROUP]), matrix)
    if ROTATION > _GROUP:  # The last factor of the Kronecker power mixes four neighbouring groups.
        even, odd = tl.split(tl.permute(tl.reshape(x, [x.shape[0] // 4, 2, 2, _GROUP]), 0, 3, 1, 2))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        half = 0.5 * (first + second + third + fourth)
        even, odd = tl.join(half - fourth, half - second), tl.join(half - third, half - first)
        x = tl.reshape(tl.permute(tl.join(even, odd), 0, 2, 3, 1), x.shape)
    return tl.reshape(x, rows.shape)


@triton.jit(do_not_specialize=["scale_rows", "shift_rows", "rows"])
def _quantize_rows(
    codes: tl.tensor,
    row_scales: tl.tensor,
    source: tl.tensor,
    source_stride: tl.tensor,
    hadamard: tl.tensor,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    scale_rows: tl.tensor,
    shift: tl.tensor,
    shift_stride: tl.tensor,
    shift_rows: tl.tensor,
    epsilon: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    NORMALIZES: tl.constexpr,
    CENTERS: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    # A tile that overhangs does the last row again, and so needs no mask for that.
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    source += row.to(tl.int64) * source_stride
    codes += row.to(tl.int64) * WIDTH
    if scale is not None:
        scale += (row // scale_rows).to(tl.int64) * scale_stride
    if shift is not None:
        shift += (row // shift_rows).to(tl.int64) * shift_stride
    if NORMALIZES:
        mean, inverse_deviation = _statistics(source, epsilon, WIDTH, CHUNK, CENTERS)
    is_int8: tl.constexpr = codes.dtype.element_ty == tl.int8
    largest_code: tl.constexpr = 127.0 if is_int8 else 448.0

    # The first pass finds each row's largest magnitude, and the second writes its codes. The
    # compiler shares their work on the first chunk, and later chunks are still in the cache.
    peak_bits = tl.zeros([ROWS, 1], tl.int32)
    for writes in tl.static_range(2):
        peak = peak_bits.to(tl.float32, bitcast=True)
        for start in tl.static_range(0, WIDTH, CHUNK):
            column = tl.arange(start, start + CHUNK)[None, :]
            in_bounds = column < WIDTH
            x = tl.load(source + column, in_bounds, 0.0).to(tl.float32)
            if NORMALIZES:
                x = tl.where(in_bounds, (x - mean) * inverse_deviation, 0.0)
            if scale is not None:
                x *= tl.load(scale + column, in_bounds, 0.0).to(tl.float32)
            if shift is not None:
                x += tl.load(shift + column, in_bounds, 0.0).to(tl.float32)
            if hadamard is not None:
                x = _rotate(x, hadamard, ROTATION)
            if writes:
                x *= largest_code / tl.maximum(peak, 1e-30)
                if is_int8:  # Adding 1.5 * 2**23 leaves the nearest integer in the lowest bits.
                    x = (x + 12582912.0).to(tl.int32, bitcast=True)
                tl.store(codes + column, x.to(codes.dtype.element_ty), in_bounds)
            else:  # As integers, so that a NaN counts as the largest, and reaches the output.
                bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
                peak_bits = tl.maximum(peak_bits, tl.max(bits, 1, keep_dims=True))
    tl.store(row_scales + row, peak / largest_code)
