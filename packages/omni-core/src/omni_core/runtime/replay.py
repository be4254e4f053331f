"""Lets a request whose replica is lost start again, for as long as it has sent nothing."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

from omni_core.api import Chunk

_MAX_ATTEMPTS = 2  # The request may be what kills the replicas.
_MAX_KEPT_CHUNKS = 4096


@dataclass(slots=True)
class _Link:
    """One link of a list of chunks. The first link has no chunk, and nor has the last."""

    chunk: Chunk | None = None
    next: "_Link | None" = None


class RetryBuffer:
    """A RetryBuffer keeps the upstream chunks that a stage has read, for a second attempt.

    The thread that fed the lost replica may still be waiting for the next chunk, which must then
    reach the new replica too. So each attempt walks the same linked list.
    """

    def __init__(self, upstream: Iterator[Chunk] | None) -> None:
        self._upstream = upstream
        self._read_lock = threading.Lock()
        self._first: _Link | None = _Link()
        self._attempts = 0
        self._kept_chunks = 0

    @property
    def is_possible(self) -> bool:
        """Says whether another attempt may begin."""
        return self._first is not None and self._attempts < _MAX_ATTEMPTS

    def begin(self) -> Iterator[Chunk] | None:
        """Counts an attempt, and returns its upstream from the first chunk on."""
        assert self._first is not None
        self._attempts += 1
        return None if self._upstream is None else self._read_after(self._first)

    def forget(self) -> None:
        """Rules out a retry, which frees the chunks that have been read."""
        self._first = None

    def _read_after(self, link: _Link) -> Iterator[Chunk]:
        while True:
            link = link.next or self._extend(link)
            if link.chunk is None:
                return
            yield link.chunk

    def _extend(self, last: _Link) -> _Link:
        assert self._upstream is not None
        with self._read_lock:
            if last.next is None:
                last.next = _Link(next(self._upstream, None))
                self._kept_chunks += 1
            if self._kept_chunks > _MAX_KEPT_CHUNKS:
                self.forget()
            return last.next
