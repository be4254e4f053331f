"""Lets a request whose replica is lost start again, for as long as it has sent nothing."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

from omni_core.api import Chunk

_RETRIES = 1  # The request may be what kills them.
_MAX_KEPT = 4096


@dataclass(slots=True)
class _Link:
    chunk: Chunk | None = None
    next: "_Link | None" = None


class RetryBuffer:
    """Keeps what the stage has read. A lost replica's reader may still be waiting for the next
    chunk, which must then reach the new one too."""

    def __init__(self, upstream: Iterator[Chunk] | None) -> None:
        self._upstream, self._reading = upstream, threading.Lock()
        self._first: _Link | None = _Link()
        self._tries = self._kept = 0

    @property
    def is_possible(self) -> bool:
        return self._first is not None and self._tries <= _RETRIES

    def begin(self) -> Iterator[Chunk] | None:
        assert self._first is not None
        self._tries += 1
        return self._upstream and self._read(self._first)

    def forget(self) -> None:
        self._first = None

    def _read(self, link: _Link) -> Iterator[Chunk]:
        while (link := link.next or self._extend(link)).chunk is not None:
            yield link.chunk

    def _extend(self, last: _Link) -> _Link:
        assert self._upstream is not None
        with self._reading:
            if last.next is None:
                last.next = _Link(next(self._upstream, None))
                self._kept += 1
            if self._kept > _MAX_KEPT:
                self.forget()
            return last.next
