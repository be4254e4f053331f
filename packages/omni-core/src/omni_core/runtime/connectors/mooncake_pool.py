"""Lends out one stretch of registered memory, in slots that another machine can give back.

A slot goes back when its serial number is written to its receipt. Receipts lie apart from the data,
so one that comes late harms no later slot.
"""

import mmap
import secrets
import threading
import time
from typing import NamedTuple

import numpy as np

from omni_core.api import OmniError
from omni_core.config.values import format_bytes
from omni_core.mesh.shared_memory import Bytes

BLOCK = 64 * 1024
RECEIPT_BYTES = 8
_NO_SERIAL = -1
_POLL_SECONDS = 0.002  # A receipt from another machine wakes nobody.


class PoolSlot(NamedTuple):
    """A PoolSlot is a run of whole blocks that has been lent out."""

    block: int
    """The index of its first block."""
    serial: int
    memory: Bytes
    receipt: int
    """The address to which its serial number is written, to give it back."""


class SlotPool:
    """A SlotPool holds the memory that Mooncake reads from and writes to."""

    unread_seconds = 30.0
    """Nobody says that a request was cancelled. So an offer this old gives way in a full pool."""

    def __init__(self, size: int) -> None:
        count = _blocks_for(size)
        # Its pages cost nothing until they are used.
        pages = mmap.mmap(-1, count * (BLOCK + RECEIPT_BYTES), mmap.MAP_PRIVATE)
        self.memory = np.frombuffer(pages, np.uint8)
        # Each of these has an entry for each block. Most count only at the first block of a slot.
        self._receipts = self.memory[count * BLOCK :].view(np.int64)
        self._serials = np.full(count, _NO_SERIAL, np.int64)
        self._used = bytearray(count)
        self._lengths: dict[int, int] = {}
        self._offer_times = np.full(count, np.inf)
        self._take_lock = threading.Lock()
        self.is_closed = False

    def take(self, size: int) -> PoolSlot:
        """Waits for room, and returns a slot of this many bytes."""
        length = _blocks_for(size)
        if length > len(self._used):
            raise OmniError(
                f"A chunk of {format_bytes(size)} is larger than Mooncake's pool of "
                f"{format_bytes(len(self._used) * BLOCK)}. Raise `memory_pool_size`."
            )
        # The lock is held while it waits, so that small chunks cannot starve a large one.
        with self._take_lock:
            while (block := self._find_room(length)) < 0:
                if self.is_closed:
                    raise OmniError("The Mooncake connector has been closed.")
                oldest = int(self._offer_times.argmin())
                if time.monotonic() - self._offer_times[oldest] >= self.unread_seconds:
                    self._free(oldest)
                else:
                    time.sleep(_POLL_SECONDS)
            self._used[block : block + length] = b"\1" * length
            self._lengths[block] = length
            self._serials[block] = serial = secrets.randbits(62) + 1
        memory = self.memory[block * BLOCK :][:size]
        return PoolSlot(block, serial, memory, self._receipts[block:].ctypes.data)

    def offer(self, slot: PoolSlot) -> None:
        """Notes that a slot is filled, and waits for its reader."""
        self._offer_times[slot.block] = time.monotonic()

    def give_back(self, slot: PoolSlot) -> None:
        """Returns a slot from this side, as a reader on another machine would."""
        self._receipts[slot.block] = slot.serial

    def _find_room(self, length: int) -> int:
        """Returns the first block of a free run of this length, or -1 if there is none."""
        for block in np.flatnonzero(self._receipts == self._serials):
            self._free(int(block))
        return self._used.find(bytes(length))

    def _free(self, block: int) -> None:
        length = self._lengths.pop(block)
        self._used[block : block + length] = bytes(length)
        self._serials[block] = _NO_SERIAL
        self._offer_times[block] = np.inf


def _blocks_for(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK
