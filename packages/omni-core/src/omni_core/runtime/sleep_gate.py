"""Refuses new work for a stage that is put to sleep, and counts the work that must end first."""

import threading
from collections.abc import Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from enum import StrEnum
from typing import Self

from omni_core.runtime.executors.base import StageAsleepError


class SleepState(StrEnum):
    """A SleepState says how far a stage is from taking requests. `status` shows its value."""

    AWAKE = "awake"
    DRAINING = "draining"
    """It refuses new work, and finishes what it has accepted."""
    FALLING_ASLEEP = "falling_asleep"
    """It has no work left, and is freeing its device."""
    ASLEEP = "asleep"
    WAKING = "waking"


_tasks_holds: ContextVar[tuple["Hold", ...]] = ContextVar("holds", default=())


class SleepGate:
    """A SleepGate lets work into one stage, for as long as that is awake."""

    def __init__(self, title: str) -> None:
        self.state = SleepState.AWAKE
        self._title = title
        self._holds = 0
        self._changed = threading.Condition()

    @property
    def is_awake(self) -> bool:
        """Says whether it takes new work."""
        return self.state is SleepState.AWAKE

    def check(self) -> None:
        """Raises `StageAsleepError`, unless the caller's work may use the stage."""
        state = self.state
        if state is SleepState.AWAKE:
            return
        if state is SleepState.DRAINING and any(self in hold.gates for hold in _tasks_holds.get()):
            return
        if state is SleepState.WAKING:
            raise StageAsleepError(f"{self._title} is waking from sleep. Try again shortly.")
        raise StageAsleepError(
            f"{self._title} is {'asleep' if state is SleepState.ASLEEP else 'going to sleep'}. "
            "Wake it with POST /v1/omni/wakeup, or with `wake_up()` in Python."
        )

    def enter(self) -> None:
        """Keeps the stage from sleeping until `leave`, or raises as `check` does."""
        with self._changed:
            self.check()
            self._holds += 1

    def leave(self) -> None:
        """Undoes one `enter`."""
        with self._changed:
            self._holds -= 1
            self._changed.notify_all()

    def close_when_drained(self, seconds: float) -> bool:
        """Waits for every hold to end, and then lets nothing in. Returns whether they ended."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._holds == 0, seconds):
                return False
            self.state = SleepState.FALLING_ASLEEP
            return True


class Hold:
    """A Hold keeps some stages from sleeping, until it is released or its `with` block ends."""

    def __init__(self, gates: Iterable[SleepGate]) -> None:
        """Enters every gate, or else raises `StageAsleepError` and enters none."""
        self.gates = tuple(gates)
        with ExitStack() as entered:
            for gate in self.gates:
                gate.enter()
                entered.callback(gate.leave)
            self._entered = entered.pop_all()

    def for_this_task(self) -> Self:
        """Lets the calling task's later requests in while the stages drain, as long as it lasts."""
        _tasks_holds.set((self, *(hold for hold in _tasks_holds.get() if hold.gates)))
        return self

    def release(self) -> None:
        """Lets the stages sleep. Any thread may call it."""
        self.gates = ()
        self._entered.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
