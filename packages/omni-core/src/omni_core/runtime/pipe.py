"""Provides the bounded queue that carries a request's chunks from one thread to the next."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import takewhile

from omni_core.api import Chunk
from omni_core.runtime.executors.base import CancelledError

_POLL_SECONDS = 0.05


def _never() -> bool:
    return False


class Pipe:
    """A Pipe is a bounded queue of chunks, which wakes whoever waits on it when it is stopped."""

    def __init__(self, size: int, writers: int, may_overfill: Callable[[], bool] = _never) -> None:
        """While `may_overfill` returns true, a writer does not wait for room."""
        self._size = size
        self._open_writers = writers
        self._may_overfill = may_overfill
        self._chunks: deque[Chunk] = deque()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._waiting_threads = 0
        """With none, as when an event loop reads, a chunk need not pay for `notify_all`."""
        self._is_stopped = False
        self._is_discarding = False

    def put(self, chunk: Chunk) -> None:
        """Adds a chunk, once there is room. It raises `CancelledError` if the pipe is stopped."""
        with self._lock:
            while len(self._chunks) >= self._size:
                if self._is_stopped or self._may_overfill():
                    break
                self._wait(_POLL_SECONDS)
            if self._is_stopped:
                raise CancelledError
            self.put_now(chunk)

    def has_room(self) -> bool:
        """Returns whether `put` would add a chunk at once."""
        return len(self._chunks) < self._size and not self._is_stopped

    def put_now(self, chunk: Chunk) -> None:
        """Adds a chunk after `has_room`. Writers that race may each overfill the pipe by one."""
        with self._lock:
            if not self._is_discarding:
                self._chunks.append(chunk)
            if self._waiting_threads:
                self._changed.notify_all()

    def end(self) -> None:
        """Says that one writer has finished. The stream ends when all have."""
        with self._lock:
            self._open_writers -= 1
            self._changed.notify_all()

    def stop(self) -> None:
        """Cancels the writers and the reader."""
        with self._lock:
            self._is_stopped = True
            self._changed.notify_all()

    def discard(self) -> None:
        """Drops the chunks that wait and any that follow, since the reader has finished."""
        with self._lock:
            self._is_discarding = True
            self._chunks.clear()
            self._changed.notify_all()

    def waiting(self) -> list[Chunk]:
        """Returns the chunks that have not been read yet."""
        with self._lock:
            return list(self._chunks)

    def withdraw(self, chunk: Chunk) -> None:
        """Takes this very chunk back, unless it has been read."""
        with self._lock:
            self._chunks = deque(queued for queued in self._chunks if queued is not chunk)
            self._changed.notify_all()

    def is_ready(self) -> bool:
        """Returns whether `take` would return at once."""
        return bool(self._chunks or not self._open_writers or self._is_stopped)

    def wait(self) -> None:
        """Blocks until `is_ready`."""
        with self._lock:
            while not self.is_ready():
                self._wait()

    def take(self) -> Chunk | None:
        """Returns the next chunk, or None at the end. What was put before a stop is still given."""
        with self._lock:
            while not self.is_ready():
                self._wait()
            chunk = self._chunks.popleft() if self._chunks else None
            # To wake a writer for every free place would cost a switch of threads for each chunk.
            if self._waiting_threads and len(self._chunks) <= self._size // 2:
                self._changed.notify_all()
            return chunk

    def __iter__(self) -> Iterator[Chunk]:
        """Yields a stage's input. A stop raises, so that it is not taken for the input's end."""
        # Without a loop variable, this frame keeps no chunk, nor its shared memory.
        yield from takewhile(lambda _: not self._is_stopped, iter(self.take, None))
        if self._is_stopped:
            raise CancelledError

    def _wait(self, seconds: float | None = None) -> None:
        self._waiting_threads += 1
        try:
            self._changed.wait(seconds)
        finally:
            self._waiting_threads -= 1
