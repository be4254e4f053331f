"""Tracks one life of one replica: its load, and whether it has died or hung."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from omni_core.config.deploy.resolved import Supervision
from omni_core.runtime.executors.base import Executor, StageError, StageInfo


class Replica:
    """A Replica is one started copy of a stage. A restart makes a new one."""

    def __init__(
        self, stage_id: int, executor: Executor, info: StageInfo, limits: Supervision
    ) -> None:
        self.stage_id = stage_id
        self.executor = executor
        self.info = info
        self.load = 0
        """How many requests it is running."""
        self.served = 0
        self.last_used = 0
        """Its pool's count of requests when it was last given one."""
        self.loss: str | None = None
        """Why it was lost, once it has been."""
        self.hung = False
        self.ended = threading.Event()
        """Is set when it is lost, or no longer wanted."""
        self.on_lost: set[Callable[[str], None]] = set()
        """Each of these is called with the reason, if it is lost."""
        self.limits = limits
        self._lock = threading.Lock()
        self._working_requests = 0
        self._heartbeat_number = 0
        self._seconds_without_heartbeat = 0.0
        self._seconds_without_progress = 0.0

    @property
    def has_stalled(self) -> bool:
        """Says whether it has worked for longer than `step_timeout` without making anything."""
        return self._seconds_without_progress > self.limits.step_timeout

    def working(self) -> AbstractContextManager[None]:
        """Marks the time in which it works on a request, and so must make progress."""
        return self._counting(1)

    def waiting(self, requests: int = 1) -> AbstractContextManager[None]:
        """Marks time inside `working` in which requests wait for another stage or their reader."""
        return self._counting(-requests)

    def note_progress(self) -> None:
        """Starts its `step_timeout` again."""
        self._seconds_without_progress = 0

    def retired_kernels(self) -> Mapping[str, str]:
        """Returns the kernels that failed their first use in its processes, and what went wrong."""
        try:
            return self.executor.heartbeat().retired_kernels
        except StageError:
            return {}

    def tick(self, seconds: float) -> None:
        """Checks its health, `seconds` after the last check, and declares it lost if it fails."""
        try:
            heartbeat_number = self.executor.heartbeat().number
        except StageError as death:
            self.lose(str(death))
            return
        if heartbeat_number == self._heartbeat_number:
            self._seconds_without_heartbeat += seconds
        else:
            self._seconds_without_heartbeat = 0
        self._heartbeat_number = heartbeat_number
        if self._working_requests > 0:
            self._seconds_without_progress += seconds
        else:
            self._seconds_without_progress = 0

        limits = self.limits
        if self._seconds_without_heartbeat > limits.heartbeat_timeout:
            self.lose(f"it had no heartbeat for {limits.heartbeat_timeout:g} s", hung=True)
        elif self.has_stalled:
            self.lose(f"it made nothing for {limits.step_timeout:g} s (`step_timeout`)", hung=True)

    def lose(self, reason: str, hung: bool = False) -> None:
        """Declares it lost, which fails its requests and wakes its supervisor."""
        with self._lock:
            if self.loss is not None:
                return
            self.loss = reason
            self.hung = hung
        for callback in self.on_lost.copy():
            callback(reason)
        self.ended.set()

    @contextmanager
    def _counting(self, requests: int) -> Iterator[None]:
        with self._lock:
            self._working_requests += requests
        try:
            yield
        finally:
            with self._lock:
                self._working_requests -= requests
