"""The one thread that runs an engine's steps, and between them the calls of other threads."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from omni_core.api import OmniError

T = TypeVar("T")


class EngineThread:
    """An EngineThread calls `work` for as long as that returns True, and again after each call.

    A `ThreadPoolExecutor` would not do. It takes no more work once the main thread has returned,
    though other threads may still have requests, and if it hangs the process cannot exit.
    """

    def __init__(self, work: Callable[[], bool], on_stop: Callable[[BaseException], None]) -> None:
        self._work = work
        self._on_stop = on_stop
        self._calls: deque[tuple[Callable[[], object], Future[Any]]] = deque()
        self._changed = threading.Condition()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._serve, name="omni-transcribe", daemon=True)
        self._thread.start()

    def call_soon(self, function: Callable[[], object], outcome: "Future[Any]") -> None:
        """Queues a call. `outcome` gets an error if the call raises one, or is never made."""
        with self._changed:
            if self._is_stopped:
                raise _closed_error()
            self._calls.append((function, outcome))
            self._changed.notify()

    def call(self, function: Callable[[], T]) -> T:
        """Makes a call between two steps, and returns its result."""
        outcome: Future[T] = Future()
        self.call_soon(lambda: outcome.set_result(function()), outcome)
        return outcome.result()

    def stop(self) -> None:
        """Ends the thread, after the step that it is running."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        try:
            while not self._is_stopped:
                self._make_calls()
                if not self._work():
                    with self._changed:
                        self._changed.wait_for(lambda: self._calls or self._is_stopped)
        finally:
            with self._changed:
                self._is_stopped = True
            for _, outcome in self._calls:
                fail(outcome, _closed_error())
            self._on_stop(_closed_error())

    def _make_calls(self) -> None:
        for _ in range(len(self._calls)):  # Later calls wait, so that they cannot starve the steps.
            function, outcome = self._calls.popleft()
            try:
                function()
            except Exception as error:
                fail(outcome, error)


def fail(outcome: "Future[Any]", error: BaseException) -> None:
    """Gives an error to whoever waits for an outcome, unless it is already done or cancelled."""
    with suppress(InvalidStateError):
        outcome.set_exception(error)


def _closed_error() -> OmniError:
    return OmniError("The transcription stage has been closed. Open the model again.")
