"""Runs a batch on a thread that can stop between two steps, and go on later."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class BatchThread:
    """A BatchThread runs only while its owner waits in `start` or `resume`, like a coroutine.

    A stock pipeline keeps its place in the loop on its stack, so each one that is under way needs a
    thread. A thread serves batch after batch, since cuDNN builds its plans again for each new one.
    """

    def __init__(self) -> None:
        self.is_idle = True
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._stops: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="omni-batch", daemon=True)
        self._thread.start()

    def start(self, work: Callable[[], None]) -> None:
        """Runs `work`, which must not raise, until it pauses or ends."""
        self.is_idle = False
        self._orders.put(work)
        self._stops.get()

    def resume(self) -> None:
        """Runs the paused work until it pauses again or ends."""
        self._orders.put(None)
        self._stops.get()

    def pause(self) -> None:
        """Waits to be resumed. The work itself calls this."""
        self._stops.put(None)
        self._orders.get()

    def close(self) -> None:
        """Ends the thread, which must be idle."""
        self._orders.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while work := self._orders.get():
            try:
                work()
            finally:
                del work  # An idle thread must keep no request.
                self.is_idle = True
                self._stops.put(None)
