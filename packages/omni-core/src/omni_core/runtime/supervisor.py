"""Starts one replica within a deadline, starts it again when it is lost, and lets it sleep."""

import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, TypeVar

from omni_core.api import OmniError
from omni_core.kernels.platforms import open_platform
from omni_core.plugin.errors import summarize
from omni_core.runtime.coordinator import Coordinator
from omni_core.runtime.executors.base import Executor, StageError, StageInfo
from omni_core.runtime.pool import Pool
from omni_core.runtime.replica import Replica
from omni_core.runtime.stage_errors import name_stage_in
from omni_core.runtime.threads import submit_to_new_thread
from omni_core.weights.memory.reclaim import reclaim

log = logging.getLogger("omni_core")

T = TypeVar("T")

_LONGEST_PAUSE_SECONDS = 600
_MAX_DOUBLINGS = 20
_JOIN_SECONDS = 0.05


class _DeadlineError(StageError):
    """The replica was still starting, falling asleep or waking when the wait for it ended."""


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
        self._asleep: Future[Any] = Future()
        """It is done from when the replica is put to sleep. Each waking makes a new one."""
        self._watcher: threading.Thread | None = None
        self._lock = threading.Lock()

    @property
    def live_replica(self) -> Replica | None:
        """Is its replica, unless that has yet to start, has been lost, or is asleep."""
        replica = self.replica
        return replica if replica is not None and replica.loss is None else None

    @property
    def sleep_level(self) -> int | None:
        """Is 1 while it sleeps with its weights on the host, 2 without them, and None if awake."""
        if not self._asleep.done():
            return None
        return 1 if _is_alive(self.executor) else 2

    def launch(self) -> None:
        """Creates the executor. A worker then imports its libraries while other stages start."""
        with self._lock:
            if self._closed.done():
                raise OmniError("It has been closed.")
            self.executor = self._make_executor()

    def start(self) -> None:
        """Loads the launched replica, and watches it from then on."""
        # Without a deadline a model loads on the caller's own thread, where Ctrl-C can stop it.
        config = self.pool.config
        has_deadline = not config.in_process or not config.is_core_default("stage_init_timeout")
        self._load(has_deadline)
        self._start_watching()

    def sleep(self, level: int) -> int:
        """Frees the replica's device, and returns how many bytes that freed, if it can tell.

        The replica must have no work. At level 2, or if level 1 fails, it is closed.
        """
        if self.pool.config.loaded_pipeline is not None:
            level = 1  # Closing it would free nothing, since its user holds the weights.
        was_asleep = self._asleep.done()
        replica = self._stop_watching()
        executor = self.executor
        if level == 1 and was_asleep and _is_alive(executor):
            return 0
        hung = replica is not None and replica.hung
        free_before = self._free_bytes()
        if level == 1 and executor is not None and replica is not None and replica.loss is None:
            try:
                return self._within_deadline(executor.sleep, "omni-sleep")
            except Exception as error:
                hung = isinstance(error, _DeadlineError)
                cause = summarize(error).rstrip(".")
                log.warning("%s sleeps at level 2, since %s.", self.pool.title, cause)
        if executor is None:
            return 0
        self._discard_executor(hung)
        return max(self._free_bytes() - free_before, 0)

    def wake(self) -> None:
        """Brings a sleeping replica back. One that was closed, or has died, is started again."""
        if self._asleep.done() and not self._wake_in_place():
            self._asleep = Future()
            self.launch()
            self.start()

    def _wake_in_place(self) -> bool:
        """Returns False if the replica no longer has its weights, or is lost as it wakes."""
        executor = self.executor
        if executor is None:
            return False
        try:
            executor.heartbeat()
            self._within_deadline(executor.wake, "omni-wake")
        except Exception as error:
            if _is_alive(executor) and not isinstance(error, StageError):
                raise
            cause = summarize(error).rstrip(".")
            log.warning("%s lost replica %d in its sleep: %s.", self.pool.title, self.index, cause)
            self.restarts += 1
            self._discard_executor(hung=isinstance(error, _DeadlineError))
            return False
        self._asleep = Future()
        self._register(executor, self.pool.info)
        self._start_watching()
        return True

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
            start = partial(self._within_deadline, executor.start, "omni-start", self._asleep)
            info = start() if has_deadline else executor.start()
        except StageError as error:
            raise StageError(f"{self.pool.title} could not start: {error}.") from error
        except Exception as error:
            if not isinstance(error, OmniError):
                name_stage_in(error, self.pool.title)
            raise
        self.pool.info = info
        self._register(executor, info)

    def _register(self, executor: Executor, info: StageInfo) -> None:
        self.replica = Replica(self.pool.config.stage_id, executor, info, self.pool.limits)
        self._coordinator.register(self.replica)

    def _within_deadline(self, work: Callable[[], T], name: str, *interruptions: Future[Any]) -> T:
        seconds = self.pool.limits.stage_init_timeout
        working = submit_to_new_thread(work, name)
        wait([working, self._closed, *interruptions], seconds, FIRST_COMPLETED)
        if not working.done() and self._closed.done():
            raise _DeadlineError("it has been closed")
        if not working.done():
            raise _DeadlineError(f"it took over {seconds:g} s. Raise --stage-init-timeout")
        return working.result()

    def _start_watching(self) -> None:
        self._watcher = threading.Thread(target=self._watch, name="omni-supervisor", daemon=True)
        self._watcher.start()

    def _stop_watching(self) -> Replica | None:
        """Ends the heartbeats' checks and any restart, and returns the replica that it had."""
        if not self._asleep.done():
            self._asleep.set_result(None)
        while self._watcher is not None and self._watcher.is_alive():
            if self.replica is not None:  # A restart may bring another at the last moment.
                self.replica.ended.set()
            self._watcher.join(_JOIN_SECONDS)
        replica, self.replica = self.replica, None
        if replica is not None:
            self._coordinator.withdraw(replica)
        self.pool.given_up.pop(self.index, None)
        return replica

    def _is_wanted(self) -> bool:
        return not (self._closed.done() or self._asleep.done())

    def _watch(self) -> None:
        attempts = 0
        while self.replica is not None and self._is_wanted():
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
            while reason and self._is_wanted():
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
                pause = min(pause, _LONGEST_PAUSE_SECONDS)
                wait([self._closed, self._asleep], pause, FIRST_COMPLETED)
            if not self._is_wanted():
                return reason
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

    def _discard_executor(self, hung: bool) -> None:
        executor, self.executor = self.executor, None
        if executor is None:
            return
        try:
            executor.close(hung)
        except Exception as error:  # It is dropped all the same.
            log.warning("%s failed to close: %s", self.pool.title, summarize(error))
        if self.pool.config.in_process:
            reclaim(open_platform(self.pool.config.platform).platform, also_frozen=True)

    def _free_bytes(self) -> int:
        """Returns the device's free memory, or 0 if only a worker can measure that."""
        config = self.pool.config
        return open_platform(config.platform).platform.memory()[0] if config.in_process else 0


def _is_alive(executor: Executor | None) -> bool:
    if executor is None:
        return False
    try:
        executor.heartbeat()
    except StageError:
        return False
    return True
