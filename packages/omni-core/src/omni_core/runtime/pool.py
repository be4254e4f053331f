"""Routes one stage's requests to its least-loaded replica, behind a circuit breaker."""

import heapq
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from omni_core.config.deploy.resolved import StageConfig, Supervision
from omni_core.runtime.executors.base import BusyError, StageInfo, UnavailableError
from omni_core.runtime.replica import Replica

_POLL_SECONDS = 0.05


class Pool:
    info: StageInfo

    def __init__(self, config: StageConfig, limits: Supervision) -> None:
        self.limits = limits
        self.config, self.title = config, f"Stage {config.stage_id} ({config.kind})"
        self.admitted = 0
        self.on_served: Callable[[float], object] = bool
        """Given the seconds that each finished request spent in the stage."""
        self.given_up: dict[int, str] = {}
        """Why, for each replica that is past its restarts."""
        self._roster: dict[Replica, int] = {}
        # A heap of load, last use and position. An entry that is out of date goes when it surfaces.
        self._ranking: list[tuple[int, int, int, Replica]] = []
        # Each has a condition of its own, so that a change wakes one thread and not hundreds.
        self._line: deque[tuple[threading.Condition, Callable[[], None]]] = deque()
        self._places = Counter[Callable[[], None]]()
        """How many places each call holds. A call is known by its `still_wanted`."""
        self._lock, self._uses = threading.RLock(), count(1)
        self._failures, self._open_until, self._last_failure = 0, 0.0, ""

    @property
    def capacity(self) -> int:
        return self.info.concurrency * len(self.config.replicas)

    @property
    def most_admitted(self) -> int:
        return self.capacity + self.limits.max_queued_requests

    @property
    def has_line(self) -> bool:
        return bool(self._line)

    @property
    def live(self) -> list[Replica]:
        return [replica for replica in self._roster if replica.loss is None]

    def publish(self, roster: Sequence[Replica]) -> None:
        with self._lock:
            self._roster = {replica: position for position, replica in enumerate(roster)}
            self._rank_all()
            self._wake_first()

    def refusal(self) -> str | None:
        if len(self.given_up) == len(self.config.replicas):
            for reason in self.given_up.copy().values():
                return f"{self.title} is down, and past its restarts: {reason}. Try again later."
        if (seconds := self._open_until - time.monotonic()) > 0:
            return (
                f"{self.title} failed {self._failures} times in a row, last with: "
                f"{self._last_failure}. Try again in {seconds + 0.5:.0f} s."
            )
        return None

    def check_room(self) -> None:
        self._refuse_if_down()
        if self.admitted >= self.most_admitted:
            raise BusyError(f"{self.title} is full (`max_queued_requests`). Try again later.")

    def admit(self) -> None:
        with self._lock:
            self.check_room()
            self.admitted += 1

    def dismiss(self) -> None:
        with self._lock:
            self.admitted -= 1

    def least_loaded(self) -> Replica | None:
        """Among equals, the least recently used. None while all are starting again."""
        self._refuse_if_down()
        with self._lock:
            while self._ranking:
                load, last_used, _, replica = self._ranking[0]
                if replica.loss is None and (load, last_used) == (replica.load, replica.last_used):
                    return replica
                heapq.heappop(self._ranking)
        return None

    @contextmanager
    def place(self, still_wanted: Callable[[], None]) -> Iterator[Replica]:
        """The next place goes to the call that holds the fewest, and among those to the first that
        came. `still_wanted` raises to leave the line, after `wake`."""
        with self._lock:
            self._line.append(me := (turn := threading.Condition(self._lock), still_wanted))
            try:
                while True:
                    still_wanted()
                    is_next = self._next_turn() is turn
                    replica = self.least_loaded() if is_next else None
                    if replica and replica.load < replica.info.concurrency:
                        self._places[still_wanted] += 1
                        break
                    turn.wait(_POLL_SECONDS if is_next else None)
            finally:
                self._line.remove(me)
                self._wake_first()
            replica.load, replica.last_used = replica.load + 1, next(self._uses)
            self._rank(replica)
        started = time.perf_counter()
        try:
            yield replica
            self.on_served(time.perf_counter() - started)
        finally:
            with self._lock:
                replica.load -= 1
                self._places[still_wanted] -= 1
                if not self._places[still_wanted]:
                    del self._places[still_wanted]
                self._rank(replica)
                self._wake_first()

    def wake(self, still_wanted: Callable[[], None]) -> None:
        with self._lock:
            for turn, own in self._line:
                if own == still_wanted:
                    turn.notify()

    def record(self, failure: str | None) -> None:
        """After the cool-down, one success closes the breaker, and one failure opens it again."""
        limits = self.limits
        with self._lock:
            self._failures, self._last_failure = (
                (self._failures + 1, failure) if failure else (0, "")
            )
            tripped = self._failures >= limits.breaker_failures
            self._open_until = time.monotonic() + limits.breaker_cooldown if tripped else 0

    def _rank(self, replica: Replica) -> None:
        if len(self._ranking) > 4 * len(self._roster):  # Some entries never surface.
            self._rank_all()
        elif (position := self._roster.get(replica)) is not None:
            heapq.heappush(self._ranking, (replica.load, replica.last_used, position, replica))

    def _rank_all(self) -> None:
        self._ranking = sorted((r.load, r.last_used, at, r) for r, at in self._roster.items())

    def _next_turn(self) -> threading.Condition:
        for turn, call in self._line:
            if call not in self._places:
                return turn
        return min(self._line, key=lambda waiter: self._places[waiter[1]])[0]

    def _wake_first(self) -> None:
        if self._line:
            self._next_turn().notify()

    def _refuse_if_down(self) -> None:
        if reason := self.refusal():
            raise UnavailableError(reason)
