"""Lets the stages in one process take turns on the processor, so each step has every core."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

_OMP_PAUSE_SOFT = 1


class Cores:
    """Cores hands out turns on the processor, first come, first served.

    Unless several stages share a CPU, as on an accelerator, there is nothing to wait for.
    """

    def __init__(self, shared: bool = False) -> None:
        self._is_shared = shared
        self._queue: deque[int] = deque()
        """The ids of the threads that want a turn. The first has it."""
        self._changed = threading.Condition()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Waits for a turn. Hold it for one step, and not across `emit` or a read of `upstream`."""
        self._take()
        try:
            yield
        finally:
            self._give()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Gives up the turn that this thread holds, and waits for a new one afterwards."""
        self._give()
        try:
            yield
        finally:
            self._take()

    def rest(self) -> None:
        """Frees the cores for other stages. A lasting thread calls it when it runs out of work."""
        if self._is_shared:
            release_thread_pool()

    def evict(self) -> None:
        """Takes the turn from a thread that has hung."""
        with self._changed:
            if self._queue:
                self._queue.popleft()
            self._changed.notify_all()

    def _take(self) -> None:
        if not self._is_shared:
            return
        thread = threading.get_ident()
        with self._changed:
            self._queue.append(thread)
            # A thread that is no longer queued has been evicted.
            self._changed.wait_for(lambda: thread not in self._queue or self._queue[0] == thread)

    def _give(self) -> None:
        if not self._is_shared:
            return
        if len(self._queue) > 1:
            release_thread_pool()
        thread = threading.get_ident()
        with self._changed:
            if thread in self._queue:
                self._queue.remove(thread)
            self._changed.notify_all()


def release_thread_pool() -> None:
    """Ends this thread's idle OpenMP workers. Its next operation starts others.

    Each thread that computes has its own. Once there are more than cores, libgomp sleeps at every
    barrier in place of spinning, which slows short kernels.
    """
    if pause := _omp_pause_function():
        pause(_OMP_PAUSE_SOFT)


@cache
def _omp_pause_function() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
