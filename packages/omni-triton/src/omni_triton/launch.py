"""What every kernel's launch shares."""

from typing import Any

import torch
from torch import Tensor

TILE = 4096  # Elements in one program: enough loads in flight to hide their latency.


def launch(kernel: Any, grid: tuple[int, ...], output: Tensor, *args: Any, **options: Any) -> None:
    """Launches a Triton kernel on the device of its output."""
    with torch.cuda.device_of(output):  # Triton would use the current device.
        kernel[grid](output, *args, **options)


def power_of_two(n: int) -> int:
    """Returns the smallest power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()


def blocks(n: int, size: int) -> int:
    """Returns how many blocks of `size` it takes to cover `n` elements."""
    return -(-n // size)


def dense_rows(x: Tensor) -> Tensor:
    """Returns the tensor with a dense last dimension, which it copies only if it must."""
    return x if x.stride(-1) == 1 else x.contiguous()


def per_sample(x: Tensor | None, rows: int) -> tuple[Tensor | None, int, int]:
    """Returns a tensor with a row for each sample, its stride, and how many rows share each."""
    if x is None:
        return None, 0, 0
    x = dense_rows(x)
    return x, x.stride(0), rows // x.shape[0]
