"""A bounded queue of chunks, which wakes whoever waits on it when its request is stopped."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import takewhile

from omni_core.api import Chunk
from omni_core.runtime.executors.base import CancelledError

_POLL_SECONDS = 0.05


class Pipe:
    def __init__(self, size: int, writers: int, overflows: Callable[[], bool] = bool) -> None:
        """While `overflows` is true, a writer does not wait for room."""
        self._size, self._writers, self._overflows = size, writers, overflows
        self._chunks: deque[Chunk] = deque()
        self._changed = threading.Condition()
        self._stopped = self._unread = False

    def put(self, chunk: Chunk) -> None:
        with self._changed:
            while len(self._chunks) >= self._size and not (self._stopped or self._overflows()):
                self._changed.wait(_POLL_SECONDS)
            if self._stopped:
                raise CancelledError
            if not self._unread:
                self._chunks.append(chunk)
            self._changed.notify_all()

    def end(self) -> None:
        """For each writer."""
        with self._changed:
            self._writers -= 1
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def discard(self) -> None:
        """Its reader has finished early."""
        with self._changed:
            self._unread = True
            self._chunks.clear()
            self._changed.notify_all()

    def waiting(self) -> list[Chunk]:
        with self._changed:
            return list(self._chunks)

    def withdraw(self, chunk: Chunk) -> None:
        """Takes this very chunk back, unless it has been read."""
        with self._changed:
            self._chunks = deque(own for own in self._chunks if own is not chunk)
            self._changed.notify_all()

    def is_ready(self) -> bool:
        return bool(self._chunks or not self._writers or self._stopped)

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(self.is_ready)

    def take(self) -> Chunk | None:
        """None at the end. What was put before a stop can still be taken."""
        with self._changed:
            self._changed.wait_for(self.is_ready)
            self._changed.notify_all()
            return self._chunks.popleft() if self._chunks else None

    def __iter__(self) -> Iterator[Chunk]:
        """For a stage, which must not take a stop for the end of its input."""
        # Without a loop variable, this frame keeps no chunk, nor its shared memory.
        yield from takewhile(lambda _: not self._stopped, iter(self.take, None))
        if self._stopped:
            raise CancelledError
