"""Passes large buffers between processes in memory that has no name, so none can be left behind.

A segment travels with a lease, which is the writing end of a pipe. Its owner reuses the segment
once every holder has closed the lease or died. Reuse is what makes a hand-off cost one copy, where
new pages cost as much as several.
"""

import mmap
import os
import select
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
BufferLocation = tuple[int, int, int]
"""The position of a buffer's segment among those that are sent, its offset, and its length."""

REST_SECONDS = 5
"""Memory that is kept for reuse is released after this long without a hand-off."""

_ALIGNMENT = 64
_MAX_IDLE_SEGMENTS = 8
_MAX_IDLE_BYTES = 512 * 2**20
_MAX_BORROWED_SEGMENTS = 32  # Each holds two descriptors. Later buffers are copied out.


class _Loan(NamedTuple):
    """The two descriptors that travel for one segment."""

    file: int
    lease: int


@dataclass(eq=False)
class _Segment:
    """A segment that this process owns."""

    file: int
    memory: Bytes
    lease_reader: int = -1
    """The other end of the lease's pipe. It reads as ended once the segment is free."""

    def is_free(self) -> bool:
        poll = select.poll()
        poll.register(self.lease_reader)
        return bool(poll.poll(0))

    def close(self) -> None:
        os.close(self.file)
        os.close(self.lease_reader)


class SharedMemory:
    """A SharedMemory holds the segments that one process lends to others, and borrows from them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finalizer may run inside it.
        self._segments: list[_Segment] = []
        self._mapping_by_inode: LRUCache[int, Bytes] = LRUCache(_MAX_IDLE_BYTES, getsizeof=len)
        self._borrowed: dict[_Loan, weakref.ref[Bytes]] = {}
        self._last_used = 0.0

    def lend(
        self, buffers: Sequence[PickleBuffer], until_sent: ExitStack
    ) -> tuple[list[int], list[BufferLocation]]:
        """Returns the descriptors to send, in pairs, and where each buffer lies in their segments.

        A buffer in a borrowed segment is passed on as it is. The others are copied into one of our
        segments. Close `until_sent` once the descriptors have been sent.
        """
        borrowed = self._borrowed_segments()
        until_sent.callback(borrowed.clear)  # Until then, none of their descriptors is closed.
        positions: dict[_Loan | None, int] = {}  # None stands for our segment.
        locations = []
        copies = []
        copied_bytes = 0
        for buffer in buffers:
            array = np.frombuffer(buffer.raw(), np.uint8)
            loan, offset = _find(array, borrowed)
            if loan is None:
                offset = copied_bytes
                copies.append((offset, array))
                copied_bytes += len(array) + -len(array) % _ALIGNMENT
            position = positions.setdefault(loan, len(positions))
            locations.append((position, offset, len(array)))
        descriptors: list[int] = []
        for loan in positions:
            descriptors += loan or self._copy_into_segment(copies, copied_bytes, until_sent)
        return descriptors, locations

    def borrow(
        self, descriptors: Sequence[int], locations: Sequence[BufferLocation]
    ) -> list[Bytes]:
        """Returns the buffers that another process has lent, and takes over their descriptors.

        A segment goes back to its owner when nothing refers to its buffers any more.
        """
        must_copy = len(self._borrowed) >= _MAX_BORROWED_SEGMENTS
        segments = []
        for file, lease in zip(descriptors[::2], descriptors[1::2], strict=True):
            loan = _Loan(file, lease)
            segment = np.frombuffer(self._mapping_of(file).data, np.uint8)
            with self._lock:
                self._borrowed[loan] = weakref.ref(segment)
            weakref.finalize(segment, self._give_back, loan)
            segments.append(segment)
        views = [segments[index][start : start + length] for index, start, length in locations]
        return [view.copy() for view in views] if must_copy else views

    def clear(self) -> None:
        """Releases every segment. Buffers that are still in use stay valid."""
        with self._lock:
            self._mapping_by_inode.clear()
            while self._segments:
                self._segments.pop().close()

    def release_if_idle(self) -> None:
        """Releases what is kept for reuse, once hand-offs have paused. Each heartbeat calls it."""
        with self._lock:
            if time.monotonic() - self._last_used > REST_SECONDS:
                self._mapping_by_inode.clear()
                for segment in self._free_segments():
                    self._drop(segment)

    def _borrowed_segments(self) -> dict[_Loan, Bytes]:
        with self._lock:
            segments = {loan: reference() for loan, reference in self._borrowed.copy().items()}
        return {loan: segment for loan, segment in segments.items() if segment is not None}

    def _copy_into_segment(
        self, copies: list[tuple[int, Bytes]], size: int, until_sent: ExitStack
    ) -> _Loan:
        with self._lock:
            self._last_used = time.monotonic()
            free = self._free_segments()
            segment = next((segment for segment in free if len(segment.memory) >= size), None)
            if segment is None:
                segment = _new_segment(size)
                self._segments.append(segment)
            else:
                free.remove(segment)
                os.close(segment.lease_reader)
            segment.lease_reader, lease = os.pipe()
            until_sent.callback(os.close, lease)
            while _is_too_much_to_keep(free):
                self._drop(free.pop(0))
        for offset, array in copies:
            segment.memory[offset : offset + len(array)] = array
        return _Loan(segment.file, lease)

    def _free_segments(self) -> list[_Segment]:
        """Returns our segments that nobody holds, smallest first."""
        free = [segment for segment in self._segments if segment.is_free()]
        return sorted(free, key=lambda segment: len(segment.memory))

    def _drop(self, segment: _Segment) -> None:
        self._segments.remove(segment)
        segment.close()

    def _mapping_of(self, file: int) -> Bytes:
        """Maps another process's segment. The mapping is kept, since that segment will return."""
        inode = os.fstat(file).st_ino
        with self._lock:
            self._last_used = time.monotonic()
            memory = self._mapping_by_inode.get(inode)
            if memory is None:
                memory = _map(file)
                if len(memory) <= _MAX_IDLE_BYTES:
                    self._mapping_by_inode[inode] = memory
                if len(self._mapping_by_inode) > _MAX_IDLE_SEGMENTS:
                    self._mapping_by_inode.popitem()
        return memory

    def _give_back(self, loan: _Loan) -> None:
        with self._lock:
            del self._borrowed[loan]
        os.close(loan.file)
        os.close(loan.lease)


def _find(array: Bytes, borrowed: dict[_Loan, Bytes]) -> tuple[_Loan | None, int]:
    """Returns the borrowed segment that an array lies in, if any, and its offset there."""
    for loan, segment in borrowed.items():
        offset = array.ctypes.data - segment.ctypes.data
        if 0 <= offset < len(segment):
            return loan, offset
    return None, 0


def _is_too_much_to_keep(free: Sequence[_Segment]) -> bool:
    idle_bytes = sum(len(segment.memory) for segment in free)
    return len(free) > _MAX_IDLE_SEGMENTS or idle_bytes > _MAX_IDLE_BYTES


def _new_segment(size: int) -> _Segment:
    if hasattr(os, "memfd_create"):
        file = os.memfd_create("omni")
    else:
        with tempfile.TemporaryFile() as temporary:
            file = os.dup(temporary.fileno())
    os.ftruncate(file, size)
    return _Segment(file, _map(file))


def _map(file: int) -> Bytes:
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    return np.frombuffer(mmap.mmap(file, 0, flags), np.uint8)
