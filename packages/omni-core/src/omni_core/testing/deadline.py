"""Turns a call that hangs into a failed check, so that the suite goes on and reports it.

Each call runs on a thread of its own, since nothing can interrupt one that is stuck in a driver. A
thread that hangs is left behind. Native code that hangs while it holds the GIL stops the suite too.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from omni_core.api import Chunk, Request, Stage, StageWrapper
from omni_core.testing.subject import failing_as

T = TypeVar("T")

_THREAD_NAME = "omni-conform"  # While an "omni-" thread lives, the command exits without waiting.


class _HungError(AssertionError):
    """A call did not return in time."""


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Returns what a function returns, or fails the check if that takes too long."""
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=call, name=_THREAD_NAME, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise _HungError(
            f"it did not return within {seconds:g} s. If it is only slow, raise the timeout. "
            "`omni conform --debug` shows where it is stuck."
        )
    return outcome.result()


def has_stuck_call() -> bool:
    """Returns whether a call that ran out of time is still running."""
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())


class TimedStage(StageWrapper):
    """Loads a stage, and limits how long that and each later call to the stage may take."""

    def __init__(self, load: Callable[[], Stage], seconds: float) -> None:
        with failing_as("loading"):
            super().__init__(call_within(seconds, load))
        self._seconds = seconds
        self._has_hung = False

    @property
    def class_name(self) -> str:
        """The name of the class under test."""
        return type(self.inner).__name__

    def check(self, request: Request) -> None:
        self._call(partial(self.inner.check, request))

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        self._call(partial(self.inner.run, request, emit))

    def failure(self) -> str | None:
        return self._call(self.inner.failure)

    def effective(self) -> Mapping[str, Any]:
        return self._call(self.inner.effective)

    def explain(self) -> Sequence[str]:
        return self._call(self.inner.explain)

    def close(self) -> None:
        if not self._has_hung:  # A thread that hung is still using the model.
            with failing_as("closing"):
                self._call(self.inner.close)

    def _call(self, method: Callable[[], T]) -> T:
        try:
            return call_within(self._seconds, method)
        except _HungError:
            self._has_hung = True
            raise
