"""Passes weights that are not pinned through a few pinned buffers, on their way to the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

SLOTS = 2  # The host fills one while the device reads the other.
_ALIGNMENT = 512


@dataclass
class _Slot:
    buffer: Tensor
    last_read: Any = None
    """The event that marks the end of the device's latest copies from the buffer."""


class StagingRing:
    """A StagingRing lends pinned buffers in turn, each of which holds one block's weights.

    A device can copy without blocking only from pinned memory. The host fills a buffer with the
    next block while the device still runs earlier ones.
    """

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self._slots = cycle([_Slot(buffer) for buffer in buffers])

    def stage(self, tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
        """Returns pinned copies of host tensors, in these dtypes. Call `keep_until` next."""
        self._filled = slot = next(self._slots)
        if slot.last_read is not None:
            slot.last_read.synchronize()
            slot.last_read = None
        staged = []
        offset = 0
        for tensor, dtype in zip(tensors, dtypes, strict=True):
            layout = torch.empty_like(tensor, dtype=dtype, device="meta")
            flat = slot.buffer[offset : offset + layout.nbytes].view(dtype)
            staged.append(flat.as_strided(layout.shape, layout.stride()).copy_(tensor))
            offset += slot_bytes([layout.nbytes])
        return staged

    def keep_until(self, event: Any) -> None:
        """Keeps the buffer that was filled last from being filled again before the event."""
        self._filled.last_read = event


def slot_bytes(sizes: Sequence[int]) -> int:
    """Returns how large a buffer must be to stage tensors of these sizes together."""
    return sum(size + -size % _ALIGNMENT for size in sizes)
