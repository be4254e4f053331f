"""Memory for weights, on huge pages where the system has them.

Most of a small model's matrices are smaller than a huge page, so several share one slab. A slab is
freed when the last of its tensors is.
"""

import contextlib
import math
import mmap
import threading
import weakref

import torch
from torch import Tensor

_SLAB_BYTES = 64 * 2**20
_CACHE_LINE = 64


class _Slab(mmap.mmap):
    used = 0


_lock = threading.Lock()
_last_slab: "weakref.ref[_Slab] | None" = None


def empty_bytes(shape: tuple[int, ...]) -> Tensor:
    """Returns a tensor of bytes that starts on a cache line, and has a storage of its own."""
    global _last_slab
    size = math.prod(shape)
    with _lock:
        slab = _last_slab() if _last_slab else None
        if slab is None or slab.used + size > len(slab):
            slab = _Slab(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # The system may have none.
                slab.madvise(mmap.MADV_HUGEPAGE)
            _last_slab = weakref.ref(slab)
        offset = slab.used
        slab.used += math.ceil(size / _CACHE_LINE) * _CACHE_LINE
    return torch.frombuffer(slab, dtype=torch.uint8, count=size, offset=offset).view(shape)
