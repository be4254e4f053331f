"""One life of one replica: its load, and whether it has died or hung."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from omni_core.config.deploy.resolved import Supervision
from omni_core.runtime.executors.base import Executor, StageError, StageInfo


class Replica:
    def __init__(
        self, stage_id: int, executor: Executor, about: StageInfo, limits: Supervision
    ) -> None:
        self.stage_id, self.executor, self.info = stage_id, executor, about
        self.load = self.served = self.last_used = 0
        self.loss: str | None = None
        self.hung = False
        self.over = threading.Event()
        """Set when it is lost, or no longer wanted."""
        self.mourners: set[Callable[[str], None]] = set()
        self._limits, self._lock = limits, threading.Lock()
        self._working = self._pulse = 0
        self._silent = self._stalled = 0.0

    @contextmanager
    def working(self, change: int = 1) -> Iterator[None]:
        """With -1, for the time in which a request waits for another stage or for its reader."""
        self._count(change)
        try:
            yield
        finally:
            self._count(-change)

    @property
    def has_stalled(self) -> bool:
        return self._stalled > self._limits.step_timeout

    def progressed(self) -> None:
        self._stalled = 0

    def tick(self, seconds: float) -> None:
        try:
            pulse = self.executor.pulse()
        except StageError as death:
            return self.lose(str(death))
        self._silent = self._silent + seconds if pulse == self._pulse else 0
        self._stalled = self._stalled + seconds if self._working > 0 else 0
        self._pulse, limits = pulse, self._limits
        if self._silent > limits.heartbeat_timeout:
            self.lose(f"it had no heartbeat for {limits.heartbeat_timeout:g} s", hung=True)
        elif self._stalled > limits.step_timeout:
            self.lose(f"it made nothing for {limits.step_timeout:g} s (`step_timeout`)", hung=True)
        return None

    def lose(self, reason: str, hung: bool = False) -> None:
        with self._lock:
            if self.loss is not None:
                return
            self.loss, self.hung = reason, hung
        for mourner in self.mourners.copy():
            mourner(reason)
        self.over.set()

    def _count(self, change: int) -> None:
        with self._lock:
            self._working += change
