"""Manages host tensors that are mapped from files. Dropped pages return when they are read."""

import ctypes
import mmap
import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_core.api import OmniError

# An entry of /proc/self/pagemap, and its flags.
_ENTRY_BYTES = 8
_PRESENT = np.uint64(1 << 63)
_SWAPPED = np.uint64(1 << 62)
_OF_A_FILE = np.uint64(1 << 61)


def is_mapped(tensor: Tensor) -> bool:
    """Returns whether a file holds all of the tensor's values."""
    if tensor.untyped_storage().resizable():  # Then torch allocated it.
        return False
    return _has_private_pages(tensor) is not True


def release(tensor: Tensor) -> None:
    """Drops the tensor's pages from this process, unless that would lose a write."""
    if not tensor.untyped_storage().resizable() and _has_private_pages(tensor) is False:
        _advise(tensor, mmap.MADV_DONTNEED)


def read_ahead(tensor: Tensor) -> None:
    """Has the kernel start to read the tensor's file, without waiting."""
    if sys.platform == "linux":
        _advise(tensor, mmap.MADV_WILLNEED)


def zeros_on_disk(count: int, dtype: torch.dtype) -> Tensor:
    """Returns a flat tensor in a temporary file, which has no name and goes with the tensor."""
    size = max(count, 1) * dtype.itemsize
    try:
        with tempfile.TemporaryFile(dir=scratch_folder()) as file:
            if hasattr(os, "posix_fallocate"):  # Otherwise a full disk kills the process.
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype)[:count]
    except OSError as error:
        raise scratch_error(error) from error


def scratch_folder() -> str:
    """Returns the folder for large temporary files. It avoids /tmp, which is often memory."""
    usable = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return "/var/tmp" if usable else tempfile.gettempdir()


def scratch_error(error: OSError) -> OmniError:
    """Returns the error to raise when a temporary file cannot be written."""
    return OmniError(
        f"Could not write a temporary file in {scratch_folder()} ({error.strerror}). Free some "
        "disk space, or set TMPDIR to another folder."
    )


def _has_private_pages(tensor: Tensor) -> bool | None:
    """Returns whether any page was written, so that no file backs it. None if that is unknown."""
    first, count = _pages(tensor)
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        entries = os.pread(table.fileno(), _ENTRY_BYTES * count, _ENTRY_BYTES * first)
        if len(entries) == _ENTRY_BYTES * count:
            flags = np.frombuffer(entries, np.uint64)
            is_in_use = (flags & (_PRESENT | _SWAPPED)) != 0
            has_no_file = (flags & _OF_A_FILE) == 0
            return bool((is_in_use & has_no_file).any())
    return None


def _pages(tensor: Tensor) -> tuple[int, int]:
    """Returns the first page that holds nothing but this tensor, and how many do."""
    if not tensor.is_contiguous():
        return 0, 0
    first = (tensor.data_ptr() + mmap.PAGESIZE - 1) // mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
    return first, max(end - first, 0)


def _advise(tensor: Tensor, advice: int) -> None:
    first, count = _pages(tensor)
    if count:
        _madvise()(first * mmap.PAGESIZE, count * mmap.PAGESIZE, advice)


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function
