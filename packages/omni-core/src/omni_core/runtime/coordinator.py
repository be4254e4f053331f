"""Keeps the roster of live replicas, watches their heartbeats, and publishes each change."""

import threading
import time
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

_TICK_SECONDS = 0.1


class Member(Protocol):
    def tick(self, seconds: float) -> None:
        """It looks at its own health, and withdraws if that is bad."""


M = TypeVar("M", bound=Member)


class Coordinator(Generic[M]):
    def __init__(self, publish: Callable[[tuple[M, ...]], None]) -> None:
        self._publish = publish
        self._members: dict[M, None] = {}
        self._changed, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="omni-coordinator", daemon=True)
        self._thread.start()

    def register(self, member: M) -> None:
        self._members[member] = None
        self._changed.set()

    def withdraw(self, member: M) -> None:
        self._members.pop(member, None)
        self._changed.set()

    def close(self) -> None:
        self._closed = True
        self._changed.set()
        self._thread.join()

    def _run(self) -> None:
        ticked = time.monotonic()
        while not self._closed:
            if self._changed.wait(_TICK_SECONDS):
                self._changed.clear()  # First, so that a change made meanwhile is published next.
                self._publish(tuple(self._members.copy()))
            if (elapsed := time.monotonic() - ticked) >= _TICK_SECONDS:
                ticked += elapsed
                for member in self._members.copy():
                    # Time for which this whole process stood still is nobody's fault.
                    member.tick(min(elapsed, 5 * _TICK_SECONDS))
