"""Runs waiting requests that are alike as one batch, on one thread."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from omni_core.api import Chunk, Cores, Notice, Progress, Request
from omni_core.kernels.thread_state import ThreadState

_POLL_SECONDS = 0.05
_GATHER_SECONDS = 0.01  # Requests that are sent together arrive a little apart.


@dataclass(eq=False)
class BatchMember:
    request: Request
    emit: Callable[[Chunk], None]
    likeness: object
    """Equal for requests that can share a batch. None for one that runs alone."""
    room: int
    """How many samples a batch of such requests may have."""
    state: ThreadState = field(default_factory=ThreadState.here)
    error: BaseException | None = None
    done: threading.Event = field(default_factory=threading.Event)
    sent: set[object] = field(default_factory=set)
    """Names what it has been sent, which a second attempt must not send again."""


class AllLeftError(BaseException):
    pass


class Batch:
    def __init__(self, members: Sequence[BatchMember], cores: Cores) -> None:
        self.members, self._cores = members, cores

    def send(self, chunk: Chunk, to: BatchMember | None = None) -> None:
        """To one member, or to all. Raises once none is left."""
        with self._cores.aside():
            for member in self.members if to is None else [to]:
                sample = getattr(chunk, "sample", 0)
                name = chunk if isinstance(chunk, Notice) else (type(chunk), sample)
                try:
                    if member.error is None and name not in member.sent:
                        member.emit(chunk)
                        member.sent |= set() if isinstance(chunk, Progress) else {name}
                except BaseException as error:
                    member.error = error
                    if all(other.error for other in self.members):
                        raise AllLeftError from None
                    member.done.set()


class Batcher:
    def __init__(self, work: Callable[[Batch], None], cores: Cores) -> None:
        self.busy = threading.Lock()
        """Held while a batch runs."""
        self._work, self._cores = work, cores
        self._waiting: list[BatchMember] = []
        self._changed, self._closed = threading.Condition(), False
        self._thread: threading.Thread | None = None

    def run(self, member: BatchMember) -> None:
        with self._changed:
            if self._thread is None or not self._thread.is_alive():  # As after a fork.
                self._thread = threading.Thread(
                    target=self._serve, name="omni-batcher", daemon=True
                )
                self._thread.start()
            self._waiting.append(member)
            self._changed.notify()
        while not member.done.wait(_POLL_SECONDS):
            with self._changed:
                if member in self._waiting:
                    try:
                        member.emit(Chunk())
                    except BaseException:
                        self._waiting.remove(member)
                        raise
        if member.error is not None:
            raise member.error

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread is not None:
            self._thread.join()

    def _serve(self) -> None:
        while members := self._next():
            with self.busy, self._cores.turn(), members[0].state.applied():
                self._attempt(members)
            self._cores.rest()
            while members:
                members.pop().done.set()

    def _next(self) -> list[BatchMember]:
        with self._changed:
            members: list[BatchMember] = []
            while not members and not self._closed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                deadline = time.monotonic() + 10 * _GATHER_SECONDS
                while self._has_room() and time.monotonic() < deadline:
                    # Two in quick succession are a sign of more.
                    if not self._changed.wait(_GATHER_SECONDS * min(len(self._waiting), 2)):
                        break
                members = self._alike()
            self._waiting = [member for member in self._waiting if member not in members]
            return members

    def _alike(self) -> list[BatchMember]:
        members = self._waiting[:1]
        for other in self._waiting[1:]:
            fits = sum(member.request.n for member in (*members, other)) <= other.room
            if fits and other.likeness is not None and other.likeness == members[0].likeness:
                members.append(other)
        return members

    def _has_room(self) -> bool:
        members = self._alike()
        return bool(members) and sum(own.request.n for own in members) < members[0].room

    def _attempt(self, members: Sequence[BatchMember]) -> None:
        try:
            return self._work(Batch(members, self._cores))
        except AllLeftError:
            return None
        except BaseException as error:
            if len(members) == 1:
                members[0].error = error
        # Alone, only the one at fault fails. The batch's error is dropped, and is not the context
        # of any later one, since it may quote every member's prompt.
        for member in members:
            if member.error is None:
                self._attempt([member])
        return None
