"""Keeps the roster of live replicas, watches their heartbeats, and publishes each change."""

import threading
import time
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

_TICK_SECONDS = 0.1
# Time for which this whole process stood still is no replica's fault.
_LONGEST_TICK_SECONDS = 0.5


class Monitored(Protocol):
    """This is what a coordinator needs of a replica."""

    def tick(self, seconds: float) -> None:
        """Checks its own health, `seconds` after the last check."""


M = TypeVar("M", bound=Monitored)


class Coordinator(Generic[M]):
    """A Coordinator watches all of a pipeline's replicas, from one thread."""

    def __init__(self, publish: Callable[[tuple[M, ...]], None]) -> None:
        """`publish` is given the whole roster after each change."""
        self._publish = publish
        self._roster: dict[M, None] = {}  # An ordered set.
        self._changed = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="omni-coordinator", daemon=True)
        self._thread.start()

    def register(self, replica: M) -> None:
        """Adds a replica that has started."""
        self._roster[replica] = None
        self._changed.set()

    def withdraw(self, replica: M) -> None:
        """Removes a replica that is lost or closed."""
        self._roster.pop(replica, None)
        self._changed.set()

    def close(self) -> None:
        """Ends its thread."""
        self._is_closed = True
        self._changed.set()
        self._thread.join()

    def _run(self) -> None:
        last_tick = time.monotonic()
        while not self._is_closed:
            if self._changed.wait(_TICK_SECONDS):
                self._changed.clear()  # First, so that a change made meanwhile is published next.
                self._publish(tuple(self._roster.copy()))
            elapsed = time.monotonic() - last_tick
            if elapsed >= _TICK_SECONDS:
                last_tick += elapsed
                for replica in self._roster.copy():
                    replica.tick(min(elapsed, _LONGEST_TICK_SECONDS))
