"""Queues the requests of many threads, and starts those that are alike as one batch."""

import threading
import time
from collections.abc import Callable, Sequence

from omni_core.api import Chunk, Cores
from omni_core.internals.out_of_memory import is_out_of_memory
from omni_core.stages.diffusion.batch_thread import BatchThread
from omni_core.stages.diffusion.batching import (
    Batch,
    BatchCancelledError,
    BatchMember,
    Company,
    samples_in,
)
from omni_core.stages.diffusion.classify_error import free_tensors_of
from omni_core.stages.diffusion.running_batches import RunningBatches

_POLL_SECONDS = 0.05
_GATHER_SECONDS = 0.01  # Requests that are sent together arrive a little apart.
_LONGEST_GATHER_SECONDS = 0.1


class _CrowdedOutError(Exception):
    """A batch ran out of memory beside others, so its requests are to run again alone."""


class Batcher:
    """A Batcher gathers waiting requests into batches, and lets later ones join between steps."""

    def __init__(self, run_batch: Callable[[Batch], None], cores: Cores) -> None:
        self.busy = threading.Lock()
        """It is held while any batch is under way."""
        self._run_batch = run_batch
        self._cores = cores
        self._waiting: list[BatchMember] = []
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread: threading.Thread | None = None
        self._batch_threads: list[BatchThread] = []

    def run(self, member: BatchMember) -> None:
        """Queues a request, and returns when it has been served, or raises its error."""
        self._wait_for(member)
        if isinstance(member.error, _CrowdedOutError):
            member.error = member.join_terms = None
            member.done.clear()
            self._wait_for(member)
        if member.error is not None:
            raise member.error

    def close(self) -> None:
        """Ends its threads, after the batches that are under way."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if self._thread is not None:
            self._thread.join()

    def _wait_for(self, member: BatchMember) -> None:
        with self._changed:
            if self._thread is None or not self._thread.is_alive():  # As after a fork.
                self._batch_threads = []
                self._thread = threading.Thread(
                    target=self._serve, name="omni-batcher", daemon=True
                )
                self._thread.start()
            self._waiting.append(member)
            self._changed.notify()
        while not member.done.wait(_POLL_SECONDS):
            self._leave_if_cancelled(member)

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
            with self.busy:
                self._run_with_joiners(members)
        for thread in self._batch_threads:
            thread.close()

    def _run_with_joiners(self, first: list[BatchMember]) -> None:
        """Runs a batch and all that join it, until none is under way."""
        running = RunningBatches(first[0].join_terms, self._attempt, self._has_joiners, self._cores)
        starting = first
        try:
            while starting or running:
                if starting:
                    running.start(starting, self._idle_thread())
                else:
                    running.step()
                with self._changed:
                    starting = self._joiners(running) if running else []
                    self._stop_waiting(starting)
        except Exception as error:  # As when no more threads can start. None may wait for ever.
            running.fail(error)
            for member in starting:
                member.error = member.error or error
                member.done.set()

    def _idle_thread(self) -> BatchThread:
        if not any(thread.is_idle for thread in self._batch_threads):
            self._batch_threads.append(BatchThread())
        return next(thread for thread in self._batch_threads if thread.is_idle)

    def _has_joiners(self, running: RunningBatches) -> bool:
        with self._changed:
            return bool(self._joiners(running))

    def _joiners(self, running: RunningBatches) -> list[BatchMember]:
        """Returns the first batch of waiting requests that may join those under way, if any may."""
        # Otherwise a stream of joiners could keep a request that cannot join waiting for ever.
        candidates = self._waiting[:1] if running.has_lost_first else self._waiting
        for candidate in candidates:
            members = self._batch_led_by(candidate)
            while members and not running.admits(members):
                members.pop()
            if members:
                return members
        return []

    def _take_batch(self) -> list[BatchMember]:
        """Waits for the next batch. It is empty once the batcher is closed."""
        with self._changed:
            members: list[BatchMember] = []
            while not members and not self._is_closed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                self._wait_for_more()
                members = self._next_batch()
            self._stop_waiting(members)
            return members

    def _stop_waiting(self, members: Sequence[BatchMember]) -> None:
        self._waiting = [member for member in self._waiting if member not in members]

    def _wait_for_more(self) -> None:
        deadline = time.monotonic() + _LONGEST_GATHER_SECONDS
        while self._next_batch_has_room() and time.monotonic() < deadline:
            # Two requests in quick succession are a sign of more, so it then waits twice as long.
            if not self._changed.wait(_GATHER_SECONDS * min(len(self._waiting), 2)):
                return

    def _next_batch(self) -> list[BatchMember]:
        return self._batch_led_by(self._waiting[0]) if self._waiting else []

    def _batch_led_by(self, first: BatchMember) -> list[BatchMember]:
        """Returns a waiting request, and the later ones that can share its batch."""
        members = [first]
        for other in self._waiting[self._waiting.index(first) + 1 :]:
            is_alike = other.batch_key is not None and other.batch_key == first.batch_key
            if is_alike and samples_in([*members, other]) <= other.max_samples:
                members.append(other)
        return members

    def _next_batch_has_room(self) -> bool:
        members = self._next_batch()
        return bool(members) and samples_in(members) < members[0].max_samples

    def _attempt(self, members: Sequence[BatchMember], company: Company | None = None) -> None:
        """Runs a batch. If that fails, each member runs alone, so only the one at fault fails."""
        batch = Batch(members, self._cores)
        if members[0].join_terms is not None:
            batch.company = company
        try:
            self._run_batch(batch)
        except BatchCancelledError:
            return
        except BaseException as error:
            free_tensors_of(error)  # Whoever keeps the error must not keep the device's memory.
            if is_out_of_memory(error) and not batch.is_alone():
                for member in members:
                    member.error = member.error or _CrowdedOutError()
            elif len(members) == 1:
                members[0].error = error
        else:
            return
        # The batch's error is dropped, and is not the context of any later one, since it may quote
        # every member's prompt.
        for member in members:
            if member.error is None:
                self._attempt([member], company)
