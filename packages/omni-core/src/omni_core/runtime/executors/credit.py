"""Keeps a run in a worker or an actor from getting too far ahead of its reader."""

import threading

from omni_core.runtime.executors.base import CancelledError


class RunCredit:
    """A RunCredit lets a run send `window` chunks that the driver has yet to pass on.

    One thread at a time may spend it. Any thread may give it back, or stop the run.
    """

    def __init__(self, window: int) -> None:
        self.sent = 0
        self.is_stopped = False
        self._window = window
        self._passed_on = 0
        self._passed_on_needed = 0
        """What the driver's count must reach before the next chunk is sent."""
        self._changed = threading.Event()

    def is_available(self) -> bool:
        """Returns whether a chunk may be sent now."""
        return self._passed_on >= self._passed_on_needed and not self.is_stopped

    def wait(self) -> None:
        """Blocks until a chunk may be sent. It raises `CancelledError` if the run is stopped."""
        while not self.is_available():
            if self.is_stopped:
                raise CancelledError
            self._changed.wait()
            self._changed.clear()

    def spend(self) -> None:
        """Counts a chunk as sent."""
        self.sent += 1
        self._passed_on_needed = self.sent + 1 - self._window

    def spend_all(self) -> None:
        """Counts a chunk as sent, and allows no other until that one has been passed on."""
        self.sent += 1
        self._passed_on_needed = self.sent

    def note_passed_on(self, count: int) -> None:
        """Takes the driver's count of the chunks that it has passed on."""
        self._passed_on = max(self._passed_on, count)
        self._changed.set()

    def stop(self) -> None:
        """Cancels the run, even if it is waiting."""
        self.is_stopped = True
        self._changed.set()
