"""Runs waiting requests that are alike as one batch, on one thread."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from omni_core.api import Chunk, Cores, Notice, Progress, Request
from omni_core.kernels.thread_state import ThreadState
from omni_core.stages.diffusion.classify_error import free_tensors_of

_POLL_SECONDS = 0.05
_GATHER_SECONDS = 0.01  # Requests that are sent together arrive a little apart.
_LONGEST_GATHER_SECONDS = 0.1


@dataclass(eq=False)
class BatchMember:
    """A BatchMember is one request that waits for a batch, or runs in one."""

    request: Request
    emit: Callable[[Chunk], None]
    batch_key: object
    """It is equal for requests that can share a batch, and None for one that runs alone."""
    max_samples: int
    """How many samples a batch of such requests may have."""
    thread_state: ThreadState = field(default_factory=ThreadState.here)
    error: BaseException | None = None
    done: threading.Event = field(default_factory=threading.Event)
    sent: set[object] = field(default_factory=set)
    """A key for each chunk that it has been sent, which a second attempt must not send again."""
    has_stepped_down: bool = False
    """Whether its request has lowered the plan, which it may do only once."""


class BatchCancelledError(BaseException):
    """Every request in the batch has been cancelled, so the pipeline should stop."""


class Batch:
    """A Batch holds the requests that run together, and delivers their chunks."""

    steps_down = False
    """Whether it has run out of memory, and is to run again under a thriftier plan."""

    def __init__(self, members: Sequence[BatchMember], cores: Cores) -> None:
        self.members = members
        self._cores = cores

    def send(self, chunk: Chunk, to: BatchMember | None = None) -> None:
        """Sends a chunk to one member, or to all. Raises `BatchCancelledError` if none is left."""
        key = chunk if isinstance(chunk, Notice) else (type(chunk), getattr(chunk, "sample", 0))
        with self._cores.aside():
            for member in self.members if to is None else [to]:
                if member.error is not None or key in member.sent:
                    continue
                try:
                    member.emit(chunk)
                except BaseException as error:
                    member.error = error
                    if all(other.error for other in self.members):
                        raise BatchCancelledError from None
                    member.done.set()
                else:
                    if not isinstance(chunk, Progress):
                        member.sent.add(key)


class Batcher:
    """A Batcher gathers the requests of many threads into batches, and runs one at a time."""

    def __init__(self, run_batch: Callable[[Batch], None], cores: Cores) -> None:
        self.busy = threading.Lock()
        """It is held while a batch runs."""
        self._run_batch = run_batch
        self._cores = cores
        self._waiting: list[BatchMember] = []
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread: threading.Thread | None = None

    def run(self, member: BatchMember) -> None:
        """Queues a request, and returns when it has been served, or raises its error."""
        with self._changed:
            if self._thread is None or not self._thread.is_alive():  # As after a fork.
                self._thread = threading.Thread(
                    target=self._serve, name="omni-batcher", daemon=True
                )
                self._thread.start()
            self._waiting.append(member)
            self._changed.notify()
        while not member.done.wait(_POLL_SECONDS):
            self._leave_if_cancelled(member)
        if member.error is not None:
            raise member.error

    def close(self) -> None:
        """Ends its thread, after the batch that is running."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if self._thread is not None:
            self._thread.join()

    def _leave_if_cancelled(self, member: BatchMember) -> None:
        with self._changed:
            if member in self._waiting:
                try:
                    member.emit(Chunk())
                except BaseException:
                    self._waiting.remove(member)
                    raise

    def _serve(self) -> None:
        while members := self._take_batch():
            with self.busy, self._cores.turn(), members[0].thread_state.applied():
                self._attempt(members)
            self._cores.rest()
            while members:  # They are popped, so that an idle thread keeps no request.
                members.pop().done.set()

    def _take_batch(self) -> list[BatchMember]:
        """Waits for the next batch. It is empty once the batcher is closed."""
        with self._changed:
            members: list[BatchMember] = []
            while not members and not self._is_closed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                self._wait_for_more()
                members = self._next_batch()
            self._waiting = [member for member in self._waiting if member not in members]
            return members

    def _wait_for_more(self) -> None:
        deadline = time.monotonic() + _LONGEST_GATHER_SECONDS
        while self._next_batch_has_room() and time.monotonic() < deadline:
            # Two requests in quick succession are a sign of more, so it then waits twice as long.
            if not self._changed.wait(_GATHER_SECONDS * min(len(self._waiting), 2)):
                return

    def _next_batch(self) -> list[BatchMember]:
        """Returns the first waiting request, and the later ones that can share its batch."""
        members = self._waiting[:1]
        for other in self._waiting[1:]:
            is_alike = other.batch_key is not None and other.batch_key == members[0].batch_key
            if is_alike and _samples_in([*members, other]) <= other.max_samples:
                members.append(other)
        return members

    def _next_batch_has_room(self) -> bool:
        members = self._next_batch()
        return bool(members) and _samples_in(members) < members[0].max_samples

    def _attempt(self, members: Sequence[BatchMember]) -> None:
        """Runs a batch. If that fails, each member runs alone, so only the one at fault fails."""
        try:
            self._run_batch(Batch(members, self._cores))
        except BatchCancelledError:
            return
        except BaseException as error:
            free_tensors_of(error)  # Whoever keeps the error must not keep the device's memory.
            if len(members) == 1:
                members[0].error = error
        else:
            return
        # The batch's error is dropped, and is not the context of any later one, since it may quote
        # every member's prompt.
        for member in members:
            if member.error is None:
                self._attempt([member])


def _samples_in(members: Sequence[BatchMember]) -> int:
    return sum(member.request.n for member in members)
