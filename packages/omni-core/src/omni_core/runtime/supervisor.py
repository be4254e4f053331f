"""Starts one replica within a deadline, and starts it again when it is lost."""

import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from omni_core.api import OmniError
from omni_core.plugin.errors import summarize
from omni_core.runtime.coordinator import Coordinator
from omni_core.runtime.executors.base import Executor, StageError, StageInfo
from omni_core.runtime.pool import Pool
from omni_core.runtime.replica import Replica

log = logging.getLogger("omni_core")

T = TypeVar("T")

_LONGEST_PAUSE = 600


def in_background(work: Callable[[], T], name: str, daemon: bool = True) -> Future[T]:
    """Unlike a pool's, its thread can be left behind if it hangs."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=daemon).start()
    return future


class Supervisor:
    def __init__(
        self,
        pool: Pool,
        index: int,
        make: Callable[[], Executor],
        coordinator: Coordinator[Replica],
    ) -> None:
        self.pool, self.index, self.restarts = pool, index, 0
        self.executor: Executor | None = None
        self.replica: Replica | None = None
        self._make, self._coordinator, self._limits = make, coordinator, pool.limits
        self._closed: Future[Any] = Future()
        self._lock = threading.Lock()

    def launch(self) -> None:
        """A worker then loads its libraries while other stages start."""
        with self._lock:
            if self._closed.done():
                raise OmniError("It has been closed.")
            self.executor = self._make()

    def start(self, has_deadline: bool) -> None:
        self._bring_up(has_deadline)
        threading.Thread(target=self._watch, name="omni-supervisor", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            if not self._closed.done():
                self._closed.set_result(None)
        replica, executor, self.executor = self.replica, self.executor, None
        if replica is not None:
            replica.over.set()
        if executor is not None:
            executor.close(hung=bool(replica and (replica.hung or replica.load)))

    def _bring_up(self, has_deadline: bool = True) -> None:
        if (executor := self.executor) is None:
            raise OmniError("It has been closed.")
        try:
            about = self._within_deadline(executor.start) if has_deadline else executor.start()
        except StageError as error:
            raise StageError(f"{self.pool.title} could not start: {error}.") from error
        self.pool.info = about
        self.replica = Replica(self.pool.config.stage_id, executor, about, self._limits)
        self._coordinator.register(self.replica)

    def _within_deadline(self, start: Callable[[], StageInfo]) -> StageInfo:
        seconds = self._limits.stage_init_timeout
        started = in_background(start, "omni-start")
        wait([started, self._closed], seconds, "FIRST_COMPLETED")
        if not started.done():
            raise StageError(f"it took over {seconds:g} s. Raise --stage-init-timeout")
        return started.result()

    def _watch(self) -> None:
        attempts = 0
        while (replica := self.replica) and not self._closed.done():
            replica.over.wait()
            self._coordinator.withdraw(replica)
            # A node takes many replicas with it, which must not close the stage to the rest.
            if replica.loss and not (self.pool.config.on_ray and self.pool.live):
                self.pool.record(replica.loss)
            attempts, reason, hung = 0 if replica.served else attempts, replica.loss, replica.hung
            while reason and (executor := self.executor) and not self._closed.done():
                log.warning("%s lost replica %d: %s.", self.pool.title, self.index, reason)
                attempts += 1
                reason, hung = self._restart(executor, hung, reason, attempts), False

    def _restart(self, lost: Executor, hung: bool, reason: str, attempt: int) -> str | None:
        """Why it failed, if it did. Past the limit, attempts are ever further apart."""
        try:
            if (excess := attempt - self._limits.max_restarts) > 0:
                self.pool.given_up[self.index] = reason
            lost.close(hung)
            if self.pool.config.in_process:  # The old model must go first. A server has frozen it.
                gc.unfreeze()
                gc.collect()
            if excess > 0:
                pause = self._limits.breaker_cooldown * 2 ** min(excess - 1, 20)
                wait([self._closed], min(pause, _LONGEST_PAUSE))
            self.launch()
            self.restarts += 1
            self._bring_up()
        except BaseException as error:
            return summarize(error).rstrip(".")
        self.pool.given_up.pop(self.index, None)
        return None
