"""Stages in one process take turns on the processor, so each step has every core to itself."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

_SOFT_PAUSE = 1


class Cores:
    """Turns are first come, first served. On an accelerator there is nothing to wait for."""

    def __init__(self, shared: bool = False) -> None:
        self._shared = shared
        self._line: deque[int] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Hold it for one step, and not across `emit` or a read of `upstream`."""
        self._take()
        try:
            yield
        finally:
            self._give()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Inside a turn: lets the others have theirs."""
        self._give()
        try:
            yield
        finally:
            self._take()

    def rest(self) -> None:
        """For a long-lived thread that has run out of work."""
        if self._shared:
            release_thread_pool()

    def evict(self) -> None:
        """Takes the turn from a thread that has hung."""
        with self._changed:
            if self._line:
                self._line.popleft()
            self._changed.notify_all()

    def _take(self) -> None:
        if self._shared:
            me = threading.get_ident()
            with self._changed:
                self._line.append(me)
                self._changed.wait_for(lambda: me not in self._line or self._line[0] == me)

    def _give(self) -> None:
        if self._shared:
            if len(self._line) > 1:
                release_thread_pool()
            with self._changed:
                if (me := threading.get_ident()) in self._line:
                    self._line.remove(me)
                self._changed.notify_all()


def release_thread_pool() -> None:
    """Ends this thread's idle OpenMP workers; its next operation starts others.

    Each thread that computes has its own. Once there are more than cores, libgomp sleeps at every
    barrier in place of spinning, which slows short kernels.
    """
    if pause := _pause():
        pause(_SOFT_PAUSE)


@cache
def _pause() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
