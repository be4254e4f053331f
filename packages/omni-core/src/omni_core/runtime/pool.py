"""Routes one stage's requests to its least-loaded replica, behind a circuit breaker."""

import heapq
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from omni_core.config.deploy.resolved import StageConfig, Supervision
from omni_core.runtime.executors.base import BusyError, StageError, StageInfo, StageUnavailableError
from omni_core.runtime.replica import Replica
from omni_core.runtime.sleep_gate import SleepGate
from omni_core.runtime.stage_errors import name_stage_in

_POLL_SECONDS = 0.05
_MAX_HEAP_ENTRIES_PER_REPLICA = 4

StopCheck = Callable[[], None]
"""Raises if a request group has been stopped. Each group has one, so a pool uses it as its key."""


class _Waiter(NamedTuple):
    turn: threading.Condition
    """Each waiter has its own, so that a change wakes one thread and not hundreds."""
    group: StopCheck


class Pool:
    """A Pool holds the live replicas of one stage, and the requests that wait for them."""

    info: StageInfo
    """It is set when the first replica has started."""

    def __init__(self, config: StageConfig, limits: Supervision) -> None:
        self.config = config
        self.limits = limits
        self.title = config.title
        self.gate = SleepGate(self.title)
        self.admitted = 0
        """How many requests are running or queued."""
        self.on_served: Callable[[float], object] | None = None
        """Is given the seconds that each finished request spent in the stage."""
        self.given_up: dict[int, str] = {}
        """By index, the replicas that are past their restarts, and why they failed."""
        self._lock = threading.RLock()
        self._position_of: dict[Replica, int] = {}
        # A heap of load, last use and position. An entry that is out of date goes when it surfaces.
        self._ranking: list[tuple[int, int, int, Replica]] = []
        self._waiters: deque[_Waiter] = deque()
        self._places_by_group = Counter[StopCheck]()
        self._use_numbers = count(1)
        self._failures_in_a_row = 0
        self._last_failure = ""
        self._breaker_open_until = 0.0

    @property
    def capacity(self) -> int:
        """Is the number of requests that its replicas can run at once."""
        return self.info.concurrency * len(self.config.replicas)

    @property
    def max_admitted(self) -> int:
        """Is the number of requests that may be running or queued."""
        return self.capacity + self.limits.max_queued_requests

    @property
    def has_waiters(self) -> bool:
        """Says whether any request is waiting for a replica."""
        return bool(self._waiters)

    @property
    def live(self) -> list[Replica]:
        """Lists the replicas that can take requests."""
        return [replica for replica in self._position_of if replica.loss is None]

    def publish(self, roster: Sequence[Replica]) -> None:
        """Replaces its list of replicas."""
        with self._lock:
            self._position_of = {replica: position for position, replica in enumerate(roster)}
            self._rank_all()
            self._wake_next()

    def refusal(self) -> str | None:
        """Returns why the stage is down, or None if it takes requests."""
        if len(self.given_up) == len(self.config.replicas):
            reason = next(iter(self.given_up.copy().values()), None)  # One may just have recovered.
            if reason is not None:
                return f"{self.title} is down, and past its restarts: {reason}. Try again later."
        seconds = self._breaker_open_until - time.monotonic()
        if seconds > 0:
            return (
                f"{self.title} failed {self._failures_in_a_row} times in a row, last with: "
                f"{self._last_failure}. Try again in {seconds + 0.5:.0f} s."
            )
        return None

    def failure(self, reason: str) -> StageError:
        """Returns the error for a request that this stage has failed."""
        error = StageError(f"{self.title} failed: {reason}")
        name_stage_in(error, self.title)  # A server's private log shows the note, not the message.
        return error

    def check_room(self) -> None:
        """Raises `StageUnavailableError` if the stage is asleep or down, or its queue is full."""
        self.gate.check()
        self._refuse_if_down_or_full()

    def admit(self) -> None:
        """Counts a new request in, unless the stage is down or full. Its group holds the gate."""
        with self._lock:
            self._refuse_if_down_or_full()
            self.admitted += 1

    def dismiss(self) -> None:
        """Counts an admitted request out."""
        with self._lock:
            self.admitted -= 1

    def least_loaded(self) -> Replica | None:
        """Returns the replica with the fewest requests, or None while all are starting again.

        Among equals, it is the least recently used.
        """
        self._refuse_if_down()
        with self._lock:
            while self._ranking:
                load, last_used, _, replica = self._ranking[0]
                if replica.loss is None and (load, last_used) == (replica.load, replica.last_used):
                    return replica
                heapq.heappop(self._ranking)
        return None

    @contextmanager
    def place(self, raise_if_stopped: StopCheck) -> Iterator[Replica]:
        """Waits for a replica with room, and holds a place on it.

        The next place goes to the request group that holds the fewest, and among those to the
        request that came first. To leave the queue, make `raise_if_stopped` raise and call `wake`.
        """
        replica = self._take_place(raise_if_stopped)
        started = time.perf_counter()
        try:
            yield replica
            if self.on_served is not None:
                self.on_served(time.perf_counter() - started)
        finally:
            self._release_place(replica, raise_if_stopped)

    def wake(self, raise_if_stopped: StopCheck) -> None:
        """Wakes the waiting requests of one group, so that they see that it has been stopped."""
        with self._lock:
            for waiter in self._waiters:
                if waiter.group == raise_if_stopped:
                    waiter.turn.notify()

    def record_success(self) -> None:
        """Closes the circuit breaker."""
        with self._lock:
            self._failures_in_a_row = 0
            self._breaker_open_until = 0

    def record_failure(self, reason: str) -> None:
        """Counts a fault of the stage. After a cool-down, one more opens the breaker again."""
        with self._lock:
            self._failures_in_a_row += 1
            self._last_failure = reason
            if self._failures_in_a_row >= self.limits.breaker_failures:
                self._breaker_open_until = time.monotonic() + self.limits.breaker_cooldown

    def _take_place(self, group: StopCheck) -> Replica:
        with self._lock:
            waiter = _Waiter(threading.Condition(self._lock), group)
            self._waiters.append(waiter)
            try:
                replica = self._wait_for_room(waiter)
                self._places_by_group[group] += 1
            finally:
                self._waiters.remove(waiter)
                self._wake_next()
            replica.load += 1
            replica.last_used = next(self._use_numbers)
            self._rank(replica)
        return replica

    def _wait_for_room(self, waiter: _Waiter) -> Replica:
        raise_if_stopped = waiter.group
        while True:
            raise_if_stopped()
            if self._next_waiter() is not waiter:
                waiter.turn.wait()
                continue
            replica = self.least_loaded()
            if replica is not None and replica.load < replica.info.concurrency:
                return replica
            waiter.turn.wait(_POLL_SECONDS)  # Nobody says when the stage goes down.

    def _release_place(self, replica: Replica, group: StopCheck) -> None:
        with self._lock:
            replica.load -= 1
            self._places_by_group[group] -= 1
            if not self._places_by_group[group]:
                del self._places_by_group[group]
            self._rank(replica)
            self._wake_next()

    def _rank(self, replica: Replica) -> None:
        if len(self._ranking) > _MAX_HEAP_ENTRIES_PER_REPLICA * len(self._position_of):
            self._rank_all()  # Some outdated entries never surface.
        elif replica in self._position_of:
            heapq.heappush(self._ranking, self._heap_entry(replica))

    def _rank_all(self) -> None:
        self._ranking = sorted(map(self._heap_entry, self._position_of))

    def _heap_entry(self, replica: Replica) -> tuple[int, int, int, Replica]:
        return replica.load, replica.last_used, self._position_of[replica], replica

    def _next_waiter(self) -> _Waiter:
        for waiter in self._waiters:
            if waiter.group not in self._places_by_group:
                return waiter
        return min(self._waiters, key=lambda waiter: self._places_by_group[waiter.group])

    def _wake_next(self) -> None:
        if self._waiters:
            self._next_waiter().turn.notify()

    def _refuse_if_down_or_full(self) -> None:
        self._refuse_if_down()
        if self.admitted >= self.max_admitted:
            raise BusyError(f"{self.title} is full (`max_queued_requests`). Try again later.")

    def _refuse_if_down(self) -> None:
        if reason := self.refusal():
            raise StageUnavailableError(reason)
