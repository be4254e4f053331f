"""Passes large buffers between processes in memory that has no name, so none can be left behind.

A segment travels with the writing end of a pipe. Its owner reuses it once every holder has closed
that end or died. Reuse is what makes a hand-off one copy: new pages cost several.
"""

import mmap
import os
import select
import tempfile
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pickle import PickleBuffer

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Place = tuple[int, int, int]
"""Which pair of descriptors, the offset and the length."""

_ALIGNMENT = 64
_MAX_IDLE = 8
_MAX_IDLE_BYTES = 512 * 2**20
REST_SECONDS = 5
_MAX_BORROWED = 32  # Each holds descriptors. Later ones are copied out.


@dataclass(eq=False)
class _Segment:
    file: int
    memory: Bytes
    returned: int = -1
    """It reads as ended once the segment is free."""

    def is_free(self) -> bool:
        poll = select.poll()
        poll.register(self.returned)
        return bool(poll.poll(0))

    def close(self) -> None:
        os.close(self.file)
        os.close(self.returned)


class SharedMemory:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finalizer may run inside it.
        self._own: list[_Segment] = []
        self._mapped: OrderedDict[int, Bytes] = OrderedDict()
        self._borrowed: dict[tuple[int, int], weakref.ref[Bytes]] = {}
        self._used = 0.0

    def lend(
        self, buffers: Sequence[PickleBuffer], sent: ExitStack
    ) -> tuple[list[int], list[Place]]:
        """Descriptors in pairs, and each buffer's place. A borrowed one is passed on as it is."""
        arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        with self._lock:
            held = [(pair, reference()) for pair, reference in self._borrowed.copy().items()]
        sent.callback(held.clear)  # Until then, none of their descriptors is closed.
        borrowed = [(pair, _addresses(whole)) for pair, whole in held if whole is not None]
        pairs: dict[tuple[int, int] | None, int] = {}
        places, copies, size = [], [], 0
        for array in arrays:
            address = array.ctypes.data
            pair, span = next(((p, s) for p, s in borrowed if address in s), (None, range(0)))
            offset = address - span.start if pair else size
            places.append((pairs.setdefault(pair, len(pairs)), offset, len(array)))
            if pair is None:
                copies.append((offset, array))
                size += len(array) + -len(array) % _ALIGNMENT
        return [fd for pair in pairs for fd in pair or self._fill(copies, size, sent)], places

    def borrow(self, descriptors: Sequence[int], places: Sequence[Place]) -> list[Bytes]:
        """Takes the descriptors over. A segment goes back when nothing refers to its buffers."""
        segments, copied = [], len(self._borrowed) >= _MAX_BORROWED
        for pair in zip(descriptors[::2], descriptors[1::2], strict=True):
            whole = np.frombuffer(self._map(pair[0]).data, np.uint8)
            with self._lock:
                self._borrowed[pair] = weakref.ref(whole)
            weakref.finalize(whole, self._give_back, pair)
            segments.append(whole)
        views = [segments[index][start : start + length] for index, start, length in places]
        return [view.copy() for view in views] if copied else views

    def clear(self) -> None:
        """Buffers that are still in use stay valid."""
        with self._lock:
            self._mapped.clear()
            while self._own:
                self._own.pop().close()

    def rest(self) -> None:
        """For each heartbeat: gives back what was kept for reuse, once hand-offs have paused."""
        with self._lock:
            if time.monotonic() - self._used > REST_SECONDS:
                self._mapped.clear()
                for segment in list(filter(_Segment.is_free, self._own)):
                    self._own.remove(segment)
                    segment.close()

    def _fill(self, copies: list[tuple[int, Bytes]], size: int, sent: ExitStack) -> tuple[int, int]:
        with self._lock:
            self._used = time.monotonic()
            free = sorted((s for s in self._own if s.is_free()), key=lambda s: len(s.memory))
            if segment := next((s for s in free if len(s.memory) >= size), None):
                free.remove(segment)
                os.close(segment.returned)
            else:
                self._own.append(segment := _new_segment(size))
            segment.returned, lease = os.pipe()
            sent.callback(os.close, lease)
            while len(free) > _MAX_IDLE or sum(len(s.memory) for s in free) > _MAX_IDLE_BYTES:
                self._own.remove(free[0])
                free.pop(0).close()
        for offset, array in copies:
            segment.memory[offset : offset + len(array)] = array
        return segment.file, lease

    def _map(self, file: int) -> Bytes:
        identity = os.fstat(file).st_ino
        with self._lock:
            self._used, memory = time.monotonic(), self._mapped.pop(identity, None)
            memory = self._mapped[identity] = _mapping(file) if memory is None else memory
            while len(self._mapped) > _MAX_IDLE or (
                sum(map(len, self._mapped.values())) > _MAX_IDLE_BYTES
            ):
                self._mapped.popitem(last=False)
        return memory

    def _give_back(self, pair: tuple[int, int]) -> None:
        with self._lock:
            del self._borrowed[pair]
        for descriptor in pair:
            os.close(descriptor)


def _addresses(memory: Bytes) -> range:
    return range(memory.ctypes.data, memory.ctypes.data + len(memory))


def _new_segment(size: int) -> _Segment:
    if hasattr(os, "memfd_create"):
        file = os.memfd_create("omni")
    else:
        with tempfile.TemporaryFile() as temporary:
            file = os.dup(temporary.fileno())
    os.ftruncate(file, size)
    return _Segment(file, _mapping(file))


def _mapping(file: int) -> Bytes:
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    return np.frombuffer(mmap.mmap(file, 0, flags), np.uint8)
