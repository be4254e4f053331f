"""Keeps freed host memory from piling up.

glibc holds on to freed blocks of up to 32 MiB, and seldom fits aligned tensors into them again.
"""

import ctypes
import mmap
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import psutil
import torch
from torch import Tensor

_MIN_MAPPED_BYTES = 2**16


def short_lived_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns an uninitialized host tensor whose memory goes back to the system once freed."""
    size = tensor.numel() * dtype.itemsize
    if size < _MIN_MAPPED_BYTES or sys.platform != "linux":
        return torch.empty_like(tensor, dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    layout = torch.empty_like(tensor, device="meta")
    return torch.frombuffer(pages, dtype=dtype).as_strided(layout.shape, layout.stride())


def trim() -> None:
    """Returns the heap's free pages to the system."""
    if malloc_trim := _malloc_trim():
        malloc_trim(0)


class HeapLimit:
    """A HeapLimit bounds the heap's growth in a loop that makes and frees large tensors.

    To trim after every turn would cost a page fault for each page of each tensor.
    """

    def __init__(self, growth_bytes: float) -> None:
        self._process = psutil.Process()
        self._limit = self._private_bytes() + growth_bytes

    def enforce(self) -> None:
        """Trims the heap if the process has grown by more than it may."""
        if self._private_bytes() > self._limit:
            trim()

    def _private_bytes(self) -> int:
        """Returns resident memory, less mapped files where the system can tell them apart."""
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))


@cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
