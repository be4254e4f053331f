"""RMSNorm over the last dimension."""

import triton
import triton.language as tl
from torch import Tensor

from omni_core.api import RmsNormalization
from omni_triton.launch import TILE, blocks, dense_rows, launch, power_of_two


def rms_norm(call: RmsNormalization) -> Tensor:
    """Normalizes each row by its root mean square."""
    width = call.input.shape[-1]
    x = dense_rows(call.input.reshape(-1, width))
    output = x.new_empty(call.input.shape, dtype=call.dtype)
    padded = power_of_two(width)
    rows = max(1, TILE // padded)
    launch(
        _rms_norm,
        (blocks(len(x), rows),),
        output,
        x,
        None if call.weight is None else call.weight.contiguous(),
        len(x),
        x.stride(0),
        call.epsilon,
        WIDTH=width,
        PADDED=padded,
        ROWS=rows,
        num_warps=8 if padded <= 2 * TILE else 16,
    )
    return output


@triton.jit
def _rms_norm(
    output: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    in_bounds = (row < rows) & (column < WIDTH)
    x = tl.load(source + row * stride + column, in_bounds, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
    if weight is not None:
        x *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, x.to(output.dtype.element_ty), in_bounds)
