"""What every kernel's launch shares."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

TILE = 4096  # Elements in one program: enough loads in flight to hide their latency.
REMEMBERED_SHAPES = 256  # How many calls' prepared launches a wrapper keeps.


def launch(kernel: Any, grid: tuple[int, ...], output: Tensor, *args: Any, **options: Any) -> Any:
    """Launches a Triton kernel on the device of its output, and returns the compiled kernel."""
    with torch.cuda.device_of(output):  # Triton would use the current device.
        return kernel[grid](output, *args, **options)


class PreparedLaunch:
    """A launch whose grid and scalars are fixed, for a kernel that a step calls many times.

    Triton specializes on every argument at every launch, to find the compiled kernel. Here only the
    tensors change, so that kernel is remembered by what Triton looks at in them.
    """

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], *scalars: Any, num_warps: int, **constexprs: Any
    ) -> None:
        """The kernel's parameters must be its tensors, then `scalars`, then `constexprs`."""
        self._kernel = kernel
        self._grid = (*grid, 1, 1)[:3]
        last_names = kernel.arg_names[len(kernel.arg_names) - len(constexprs) :]
        self._scalars = (*scalars, *(constexprs[name] for name in last_names))
        self._num_warps = num_warps
        self._compiled: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, output: Tensor, *inputs: Tensor | None) -> None:
        device = output.get_device()
        traits: list[Any] = [device]
        for x in (output, *inputs):
            if x is None:
                traits.append(None)
            else:  # AMD's compiler uses 32-bit offsets into a storage of under 2 GiB.
                traits += x.dtype, x.data_ptr() % 16, x.untyped_storage().nbytes() < 2**31
        key = tuple(traits)
        run = self._compiled.get(key)
        if run is not None and (device < 0 or device == torch.cuda.current_device()):
            run(output, *inputs, *self._scalars)
            return
        arguments = (*inputs, *self._scalars)
        compiled = launch(self._kernel, self._grid, output, *arguments, num_warps=self._num_warps)
        if compiled is not None:  # Triton's interpreter compiles nothing.
            self._compiled[key] = compiled[self._grid]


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
