"""Runs the work of requests on lasting threads.

Every pipeline in the process shares one pool, and each replica has another to run its model on.

This differs from `ThreadPoolExecutor` in what the runtime needs. Work never queues behind other
work, since the stages of a request wait for each other: if no thread is idle, one is started. A
thread that hangs is left behind, and delays neither later work nor the process's exit. The number
of threads is bounded by the requests that the stages admit.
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
from weakref import WeakSet

from omni_core.api.cores import release_thread_pool

T = TypeVar("T")
Work = Callable[[], object]

IDLE_SECONDS = 5.0
"""A thread ends after this long without work, unless its pool keeps idle threads."""


class ThreadPool:
    """A ThreadPool reuses the thread that went idle last, so that work stays on few threads."""

    def __init__(self, name: str, keeps_idle_threads: bool = False) -> None:
        self.name = name
        self.keeps_idle_threads = keeps_idle_threads
        self.generation = 0
        """It rises with each `retire`. A thread of an earlier one takes no more work."""
        self.reset()
        _pools.add(self)

    def reset(self) -> None:
        """Starts afresh, as the child of a fork must: it has none of its parent's threads."""
        self.lock = threading.Lock()
        self.idle: list[_LastingThread] = []

    def run_soon(self, work: Work) -> None:
        """Runs `work` on an idle thread, or on a new one if all are busy."""
        with self.lock:
            if self.idle:
                self.idle.pop().inbox.put(work)
                return
        thread = _LastingThread(self)
        thread.inbox.put(work)
        thread.start()

    def call(self, work: Work) -> None:
        """Runs `work` as `run_soon` does, waits for it, and raises its error if it has one."""
        # A future would keep the error in a cycle, and with it the chunks in its traceback.
        outcome: SimpleQueue[BaseException | None] = SimpleQueue()
        self.run_soon(partial(_report, outcome, work))
        error = outcome.get()
        if error is not None:
            try:
                raise error
            finally:
                del error

    def retire(self) -> None:
        """Ends the idle threads now, and the busy ones when they finish. Later ones time out."""
        with self.lock:
            self.generation += 1
            self.keeps_idle_threads = False
            while self.idle:
                self.idle.pop().inbox.put(None)


def _reset_pools() -> None:
    for pool in _pools:
        pool.reset()


_pools: WeakSet[ThreadPool] = WeakSet()
_shared = ThreadPool("omni-request")
os.register_at_fork(after_in_child=_reset_pools)


class _LastingThread(threading.Thread):
    def __init__(self, pool: ThreadPool) -> None:
        super().__init__(name=pool.name, daemon=True)
        self.inbox: SimpleQueue[Work | None] = SimpleQueue()
        """It holds the next work, or None to end the thread."""
        self._pool = pool
        self._generation = pool.generation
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
        with self._pool.lock:
            if self._generation == self._pool.generation:
                self._pool.idle.append(self)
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
            return self.inbox.get(timeout=None if self._pool.keeps_idle_threads else IDLE_SECONDS)
        with self._pool.lock:
            if not self.inbox.empty():  # It came just as the time ran out.
                return self.inbox.get()
            if self in self._pool.idle:
                self._pool.idle.remove(self)
        return None


def run_soon(work: Work) -> None:
    """Runs `work` on a thread of the shared pool."""
    _shared.run_soon(work)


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
    """Ends the shared pool's threads as they go idle. Later work gets new ones."""
    _shared.retire()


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


def _report(outcome: SimpleQueue[BaseException | None], work: Work) -> None:
    try:
        work()
    except BaseException as error:
        offer_this_thread()
        outcome.put(error)
    else:
        offer_this_thread()
        outcome.put(None)
