"""One stretch of registered memory, lent out in slots that another machine can give back.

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
from omni_core.config.values import in_bytes
from omni_core.runtime.connectors.shared_memory import Bytes

BLOCK = 64 * 1024
_POLL_SECONDS = 0.002  # A receipt from another machine wakes nobody.


class Slot(NamedTuple):
    block: int
    serial: int
    memory: Bytes
    receipt: int
    """Its address."""


class SlotPool:
    unread_seconds = 30.0
    """Nobody says that a request was cancelled. So an offer this old gives way in a full pool."""

    def __init__(self, size: int) -> None:
        count = -(-size // BLOCK)
        # Its pages cost nothing until they are used.
        self.memory = np.frombuffer(mmap.mmap(-1, count * (BLOCK + 8), mmap.MAP_PRIVATE), np.uint8)
        self._receipts = self.memory[count * BLOCK :].view(np.int64)
        self._serials = np.full(count, -1, np.int64)
        self._used, self._lengths = bytearray(count), dict[int, int]()
        self._offered = np.full(count, np.inf)
        self._taking = threading.Lock()
        self.is_closed = False

    def take(self, size: int) -> Slot:
        """Waits for room."""
        if (length := -(-size // BLOCK)) > len(self._used):
            raise OmniError(
                f"A chunk of {in_bytes(size)} is larger than Mooncake's pool of "
                f"{in_bytes(len(self._used) * BLOCK)}. Raise `memory_pool_size`."
            )
        with self._taking:  # Held while it waits, so that small chunks cannot starve a large one.
            while (block := self._find(length)) < 0:
                if self.is_closed:
                    raise OmniError("The Mooncake connector has been closed.")
                oldest = int(self._offered.argmin())
                if time.monotonic() - self._offered[oldest] >= self.unread_seconds:
                    self._free(oldest)
                else:
                    time.sleep(_POLL_SECONDS)
            self._used[block : block + length], self._lengths[block] = b"\1" * length, length
            self._serials[block] = serial = secrets.randbits(62) + 1
        memory = self.memory[block * BLOCK :][:size]
        return Slot(block, serial, memory, self._receipts[block:].ctypes.data)

    def offer(self, slot: Slot) -> None:
        """It is filled, and waits for its reader."""
        self._offered[slot.block] = time.monotonic()

    def give_back(self, slot: Slot) -> None:
        self._receipts[slot.block] = slot.serial

    def _find(self, length: int) -> int:
        for block in np.flatnonzero(self._receipts == self._serials):
            self._free(int(block))
        return self._used.find(bytes(length))

    def _free(self, block: int) -> None:
        length = self._lengths.pop(block)
        self._used[block : block + length] = bytes(length)
        self._serials[block], self._offered[block] = -1, np.inf
