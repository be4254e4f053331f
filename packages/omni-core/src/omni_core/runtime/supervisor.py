"""Starts one replica within a deadline, and starts it again when it is lost."""

import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from omni_core.api import OmniError
from omni_core.plugin.errors import summarize
from omni_core.runtime.coordinator import Coordinator
from omni_core.runtime.executors.base import Executor, StageError, StageInfo
from omni_core.runtime.pool import Pool
from omni_core.runtime.replica import Replica
from omni_core.runtime.stage_errors import name_stage_in
from omni_core.runtime.threads import submit_to_new_thread

log = logging.getLogger("omni_core")

_LONGEST_PAUSE_SECONDS = 600
_MAX_DOUBLINGS = 20


class Supervisor:
    """A Supervisor keeps one of a stage's replicas running, through any number of restarts."""

    def __init__(
        self,
        pool: Pool,
        index: int,
        make_executor: Callable[[], Executor],
        coordinator: Coordinator[Replica],
    ) -> None:
        self.pool = pool
        self.index = index
        self.restarts = 0
        self.executor: Executor | None = None
        self.replica: Replica | None = None
        """The latest one, which may have been lost."""
        self._make_executor = make_executor
        self._coordinator = coordinator
        self._closed: Future[Any] = Future()  # A future, so that one wait can cover a start too.
        self._lock = threading.Lock()

    @property
    def live_replica(self) -> Replica | None:
        """Is its replica, unless that has yet to start, or has been lost."""
        replica = self.replica
        return replica if replica is not None and replica.loss is None else None

    def launch(self) -> None:
        """Creates the executor. A worker then imports its libraries while other stages start."""
        with self._lock:
            if self._closed.done():
                raise OmniError("It has been closed.")
            self.executor = self._make_executor()

    def start(self, has_deadline: bool) -> None:
        """Loads the launched replica, and watches it from then on."""
        self._load(has_deadline)
        threading.Thread(target=self._watch, name="omni-supervisor", daemon=True).start()

    def close(self) -> None:
        """Ends the replica for good."""
        with self._lock:
            if not self._closed.done():
                self._closed.set_result(None)
        replica = self.replica
        executor = self.executor
        self.executor = None
        if replica is not None:
            replica.ended.set()
        if executor is not None:
            executor.close(hung=replica is not None and (replica.hung or replica.load > 0))

    def _load(self, has_deadline: bool) -> None:
        executor = self.executor
        if executor is None:
            raise OmniError("It has been closed.")
        try:
            info = self._start_within_deadline(executor) if has_deadline else executor.start()
        except StageError as error:
            raise StageError(f"{self.pool.title} could not start: {error}.") from error
        except Exception as error:
            if not isinstance(error, OmniError):
                name_stage_in(error, self.pool.title)
            raise
        self.pool.info = info
        self.replica = Replica(self.pool.config.stage_id, executor, info, self.pool.limits)
        self._coordinator.register(self.replica)

    def _start_within_deadline(self, executor: Executor) -> StageInfo:
        seconds = self.pool.limits.stage_init_timeout
        started = submit_to_new_thread(executor.start, "omni-start")
        wait([started, self._closed], seconds, FIRST_COMPLETED)
        if not started.done():
            raise StageError(f"it took over {seconds:g} s. Raise --stage-init-timeout")
        return started.result()

    def _watch(self) -> None:
        attempts = 0
        while self.replica is not None and not self._closed.done():
            replica = self.replica
            replica.ended.wait()
            self._coordinator.withdraw(replica)
            # A node takes many replicas with it, which must not close the stage to the rest.
            if replica.loss and not (self.pool.config.on_ray and self.pool.live):
                self.pool.record_failure(replica.loss)
            if replica.served:
                attempts = 0
            reason = replica.loss
            hung = replica.hung
            while reason and not self._closed.done():
                log.warning("%s lost replica %d: %s.", self.pool.title, self.index, reason)
                attempts += 1
                reason = self._restart(reason, hung, attempts)
                hung = False

    def _restart(self, reason: str, hung: bool, attempt: int) -> str | None:
        """Replaces the executor, and returns why that failed, if it did.

        Past `max_restarts`, the replica counts as down, and attempts are ever further apart.
        """
        limits = self.pool.limits
        attempts_past_limit = attempt - limits.max_restarts
        try:
            if attempts_past_limit > 0:
                self.pool.given_up[self.index] = reason
            self._release_executor(hung)
            if attempts_past_limit > 0:
                pause = limits.breaker_cooldown * 2 ** min(attempts_past_limit - 1, _MAX_DOUBLINGS)
                wait([self._closed], min(pause, _LONGEST_PAUSE_SECONDS))
            self.launch()
            self.restarts += 1
            self._load(has_deadline=True)
        except BaseException as error:
            return summarize(error).rstrip(".")
        self.pool.given_up.pop(self.index, None)
        return None

    def _release_executor(self, hung: bool) -> None:
        executor = self.executor
        if executor is not None:
            executor.close(hung)
        if self.pool.config.in_process:
            # The old model must go before the new one loads, and a server has frozen it.
            gc.unfreeze()
            gc.collect()
