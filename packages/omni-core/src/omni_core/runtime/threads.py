"""Runs the work of requests on lasting threads, which every pipeline in the process shares.

This differs from `ThreadPoolExecutor` in what the runtime needs. Work never queues behind other
work, since the stages of a request wait for each other: if no thread is idle, one is started. A
thread that hangs is left behind, and delays neither later work nor the process's exit. The number
of threads is bounded by the requests that the stages admit, and falls again when they go idle.
"""

import contextvars
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from omni_core.api.cores import release_thread_pool

T = TypeVar("T")
Work = Callable[[], object]

IDLE_SECONDS = 5.0
"""A thread ends after this long without work, which frees what native libraries keep for it."""


class _IdleThreads:
    """The threads that wait for work. The latest is reused first, so that spare ones time out."""

    def __init__(self) -> None:
        self.generation = 0
        """It rises with each `retire_threads`. A thread of an earlier one takes no more work."""
        self.reset()

    def reset(self) -> None:
        """Starts afresh, as the child of a fork must: it has none of its parent's threads."""
        self.lock = threading.Lock()
        self.stack: list[_LastingThread] = []


_idle = _IdleThreads()
os.register_at_fork(after_in_child=_idle.reset)


class _LastingThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="omni-request", daemon=True)
        self.inbox: SimpleQueue[Work | None] = SimpleQueue()
        """It holds the next work, or None to end the thread."""
        self._generation = _idle.generation
        self._is_offered = False

    def run(self) -> None:
        while self._run_next():
            self.offer()
            release_thread_pool()

    def offer(self) -> None:
        """Lists this thread as idle, unless its current work has done so already."""
        if self._is_offered:
            return
        self._is_offered = True
        with _idle.lock:
            if self._generation == _idle.generation:
                _idle.stack.append(self)
            else:
                self.inbox.put(None)

    def _run_next(self) -> bool:
        """Runs one piece of work, or returns False if the thread should end.

        It is a method of its own so that an idle thread keeps no reference to its last work.
        """
        work = self._wait_for_work()
        if work is None:
            return False
        self._is_offered = False
        try:
            contextvars.Context().run(work)  # As on a new thread, no context variable is set.
        except BaseException as error:  # The thread must survive: its next work may be queued.
            threading.excepthook(
                threading.ExceptHookArgs((type(error), error, error.__traceback__, self))
            )
        return True

    def _wait_for_work(self) -> Work | None:
        with suppress(Empty):
            return self.inbox.get(timeout=IDLE_SECONDS)
        with _idle.lock:
            if not self.inbox.empty():  # It came just as the time ran out.
                return self.inbox.get()
            if self in _idle.stack:
                _idle.stack.remove(self)
        return None


def run_soon(work: Work) -> None:
    """Runs `work` on an idle thread, or on a new one if all are busy."""
    with _idle.lock:
        if _idle.stack:
            _idle.stack.pop().inbox.put(work)
            return
    thread = _LastingThread()
    thread.inbox.put(work)
    thread.start()


def offer_this_thread() -> None:
    """Lets the next work queue up for the calling thread, which must not block from here on.

    Work calls this just before it reports that it is done. Otherwise whoever waits for that report
    could ask for a thread a moment before this one is idle, and would start another for nothing.
    """
    thread = threading.current_thread()
    if isinstance(thread, _LastingThread):
        thread.offer()


def submit(work: Callable[[], T]) -> Future[T]:
    """Like `run_soon`, but returns a future for the result."""
    future: Future[T] = _running_future()
    run_soon(partial(_settle, future, work))
    return future


def submit_to_new_thread(work: Callable[[], T], name: str, daemon: bool = True) -> Future[T]:
    """Runs rare work, such as loading a model, on a thread that ends with it."""
    future: Future[T] = _running_future()
    threading.Thread(target=_settle, args=(future, work), name=name, daemon=daemon).start()
    return future


def run_from_finalizer(work: Work) -> None:
    """Hands a finalizer's work to a new thread, since garbage may be collected under any lock."""
    if not sys.is_finalizing():
        with suppress(RuntimeError):  # The process is ending, which closes everything.
            threading.Thread(target=work, daemon=False).start()


def retire_threads() -> None:
    """Ends the idle threads now, and the busy ones when they finish. Later work gets new ones."""
    with _idle.lock:
        _idle.generation += 1
        while _idle.stack:
            _idle.stack.pop().inbox.put(None)


def _running_future() -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future


def _settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        result = work()
    except BaseException as error:
        offer_this_thread()
        future.set_exception(error)
    else:
        offer_this_thread()
        future.set_result(result)
