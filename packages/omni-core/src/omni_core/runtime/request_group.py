"""Takes the requests of one call through the stages. Any failure or cancellation stops them all."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from omni_core.api import Chunk, OmniError
from omni_core.api.cores import release_thread_pool
from omni_core.config.deploy.resolved import SHARED_MEMORY
from omni_core.config.private_log import describe_error
from omni_core.kernels.thread_state import ThreadState
from omni_core.runtime import threads
from omni_core.runtime.executors.base import CancelledError, StageError, TaskOutput
from omni_core.runtime.forwarding import ChunkForwarder, GroupListener, RunDestinations
from omni_core.runtime.graph import PipelineRun, StageTask
from omni_core.runtime.pipe import Pipe
from omni_core.runtime.replay import RetryBuffer
from omni_core.runtime.replica import Replica
from omni_core.runtime.sleep_gate import Hold
from omni_core.runtime.stage_errors import name_stage_in

CANCELLED = "The request was cancelled."


class RunEnded(Chunk):
    """A RunEnded follows the last chunk of a run that succeeded, if the group `reports_ends`."""


class _RetryError(Exception):
    """The task's replica was lost, and it should start again on another."""


@dataclass(eq=False)
class _ActiveRun:
    """A run that the stages have admitted."""

    run: PipelineRun
    inboxes: dict[int, Pipe]
    """By stage id, the chunks that wait for that stage."""
    unfinished: set[int]
    """The ids of the stages that have yet to finish with it."""
    outputs: list[TaskOutput] = field(default_factory=list)
    succeeded_stages: int = 0


class RequestGroup:
    """A RequestGroup runs the requests of one call, and merges their output into one stream.

    Each stage of each run works on a thread of its own. The caller reads with `take`.
    """

    def __init__(
        self, runs: Sequence[PipelineRun], async_chunk: bool, has_other_groups: Callable[[], bool]
    ) -> None:
        """While `has_other_groups` returns true, a paused reader must not hold those groups up."""
        self.timings: dict[int, dict[str, float]] = {run.position: {} for run in runs}
        self.listener = GroupListener()
        """A caller that must not wait in `take` replaces this before `start`."""
        self.reports_ends = False
        """Whether a `RunEnded` follows each run that succeeds."""
        self.ended = threading.Event()
        """Is set once every stage has finished or stopped."""
        self._async_chunk = async_chunk
        self._has_other_groups = has_other_groups
        self._thread_state = ThreadState.here()
        self._pools = [task.pool for task in runs[0].tasks] if runs else []
        self._batches_in_step = any(pool.info.batches_in_step for pool in self._pools)
        sizes = [pool.config.supervision.max_queued_chunks for pool in self._pools]
        self._output = Pipe(min(sizes, default=1), 1, self._may_overfill_output)
        # Enough to fill the widest stage, and too few to overfill any stage's queue.
        widest = max((pool.capacity for pool in self._pools), default=1)
        self._max_active = min([widest + 1, *(pool.max_admitted for pool in self._pools)])
        self._lock = threading.RLock()
        self._pending = deque(runs)
        self._active: list[_ActiveRun] = []
        self._start_times: dict[int, float] = {}
        self._error: BaseException | None = None
        self._hold = Hold(pool.gate for pool in self._pools)

    def start(self) -> None:
        """Starts the requests.

        That happens on another thread, so that Ctrl-C cannot leave them half started.
        """
        release_thread_pool()  # The caller's idle OpenMP workers would slow the stages' own.
        try:
            threads.run_soon(self._launch_first_runs)
        except RuntimeError as error:  # The system has no thread to give.
            self.stop(error)

    def stop(self, error: BaseException) -> None:
        """Stops each stage at its next step. `take` then raises the first error that was given."""
        with self._lock:
            if self._error is not None or self.ended.is_set():
                return
            self._error = error
            for active in self._active:
                for inbox in active.inboxes.values():
                    inbox.stop()
                for output in active.outputs:
                    if output.on_stop is not None:
                        output.on_stop()
            self._output.stop()
            for pool in self._pools:
                pool.wake(self._raise_if_stopped)
            self._advance()

    def is_ready(self) -> bool:
        """Returns whether `take` would return at once."""
        return self._output.is_ready()

    def take(self) -> Chunk | None:
        """Waits for the next chunk, and returns it, or None at the end."""
        chunk = self._output.take()
        if chunk is None and self._error is not None:
            raise self._error
        return chunk

    def _launch_first_runs(self) -> None:
        threads.offer_this_thread()  # It goes on to run the first stage.
        self._advance()

    def _advance(self) -> None:
        """Launches as many pending runs as fit, or ends the group if nothing is left."""
        with self._lock:
            try:
                while self._pending and len(self._active) < self._max_active and not self._error:
                    self._launch(self._pending.popleft())
            except Exception as refusal:
                self.stop(refusal)
            if not self._active and not self.ended.is_set():
                self.ended.set()
                self._hold.release()
                self._output.end()
        self.listener.note_change()
        self.listener.wake()

    def _has_waiting_requests(self) -> bool:
        return any(pool.has_waiters for pool in self._pools)

    def _may_overfill_output(self) -> bool:
        # A stage that waits for a paused reader holds up its queue, and a batch that moves in step.
        holds_up_others = self._batches_in_step or self._has_waiting_requests()
        return holds_up_others and self._has_other_groups()

    def _raise_if_stopped(self) -> None:
        if self._error is not None:
            raise CancelledError

    def _launch(self, run: PipelineRun) -> None:
        _admit_everywhere(run.tasks)
        has_branches = any(len(task.inputs) > 1 or len(task.readers) > 1 for task in run.tasks)

        def may_overfill() -> bool:
            # Requests could otherwise wait in a ring, each holding a stage that the next needs.
            return has_branches and self._has_waiting_requests()

        inboxes = {}
        for task in run.tasks:
            size = task.pool.config.supervision.max_queued_chunks
            inboxes[task.stage_id] = task.feed or Pipe(size, len(task.inputs), may_overfill)
        active = _ActiveRun(run, inboxes, unfinished=set(inboxes))
        self._active.append(active)
        self._start_times.setdefault(run.position, time.perf_counter())
        for task in run.tasks:
            try:
                threads.run_soon(partial(self._run_stage, active, task))
            except RuntimeError as error:  # The system has no thread to give.
                self.stop(error)
                self._finish(active, task)

    def _run_stage(self, active: _ActiveRun, task: StageTask) -> None:
        inbox = active.inboxes[task.stage_id]
        try:
            upstream = self._wait_for_input(task, inbox)
            if _can_be_retried(task):
                self._run_with_retry(active, task, RetryBuffer(upstream))
            else:
                with task.pool.place(self._raise_if_stopped) as replica:
                    self._run_on(replica, active, task, upstream)
            inbox.discard()
            for reader in task.readers:
                active.inboxes[reader.config.stage_id].end()
            if self.reports_ends:
                self._report_success(active)
        except BaseException as error:
            self.stop(error)
        threads.offer_this_thread()
        self._finish(active, task)

    def _wait_for_input(self, task: StageTask, inbox: Pipe) -> Iterator[Chunk] | None:
        """Returns the stage's upstream once it can start, so that no replica is held meanwhile."""
        if not (task.inputs or task.feed):
            return None
        if task.inputs and not (self._async_chunk and task.pool.info.streams_input):
            return iter(list(inbox))
        inbox.wait()
        return iter(inbox)

    def _report_success(self, active: _ActiveRun) -> None:
        """Counts one stage's success. After the last, it tells the caller that the run is over."""
        with self._lock:
            active.succeeded_stages += 1
            is_last = active.succeeded_stages == len(active.run.tasks)
        if is_last:
            self._output.put(RunEnded(request=active.run.position))

    def _run_with_retry(self, active: _ActiveRun, task: StageTask, retry: RetryBuffer) -> None:
        """Gives a request that has sent nothing another replica, since Ray's nodes come and go."""
        try:
            while True:
                with suppress(_RetryError), task.pool.place(self._raise_if_stopped) as replica:
                    self._run_on(replica, active, task, retry.begin(), retry)
                    return
        finally:
            retry.forget()

    def _run_on(
        self,
        replica: Replica,
        active: _ActiveRun,
        task: StageTask,
        upstream: Iterator[Chunk] | None,
        retry: RetryBuffer | None = None,
    ) -> None:
        destinations = RunDestinations(
            inboxes=active.inboxes,
            caller=self._output,
            listener=self.listener,
            record_time=partial(self._record_time, active.run),
            raise_if_stopped=self._raise_if_stopped,
        )
        emit = ChunkForwarder(active.run, task, destinations, replica, retry)
        active.outputs.append(emit)

        def may_retry() -> bool:
            return retry is not None and retry.is_possible and not replica.has_stalled

        def on_lost(reason: str) -> None:
            if not may_retry():
                self.stop(StageError(f"{task.pool.title} failed: {reason}. Try the request again."))
                self._finish(active, task)  # The task's own thread may never come back.

        if upstream is not None:
            upstream = _without_stalling(upstream, replica)
        replica.on_lost.add(on_lost)
        try:
            with replica.working(), self._thread_state.applied():
                replica.executor.run(task.executor_task, upstream, emit)
        except Exception as error:
            replica.tick(0)  # The error may be that it has died.
            is_stage_fault = isinstance(error, StageError) or not isinstance(error, OmniError)
            is_new_fault = is_stage_fault and self._error is None
            if replica.loss is not None:
                replica.ended.wait()  # By then, every `on_lost` has been called.
                if may_retry():
                    raise _RetryError from None
            elif is_new_fault:
                task.pool.record_failure(describe_error(error).rstrip("."))
            if isinstance(error, StageError):
                raise task.pool.failure(str(error)) from error
            if is_new_fault:
                name_stage_in(error, task.pool.title)
            raise
        finally:
            replica.on_lost.discard(on_lost)
        replica.note_progress()
        replica.served += 1
        task.pool.record_success()

    def _finish(self, active: _ActiveRun, task: StageTask) -> None:
        """Releases a task's place in its stage. Calling it again does nothing."""
        with self._lock:
            if task.stage_id not in active.unfinished:
                return
            active.unfinished.remove(task.stage_id)
            task.pool.dismiss()
            if active.unfinished:
                return
            self._active.remove(active)
            # An error's traceback keeps the pipes, and their chunks may hold shared memory.
            for inbox in active.inboxes.values():
                inbox.discard()
            self.timings[active.run.position]["total"] = self._elapsed(active.run)
            self._advance()

    def _record_time(self, run: PipelineRun, name: str) -> None:
        self.timings[run.position].setdefault(name, self._elapsed(run))

    def _elapsed(self, run: PipelineRun) -> float:
        return time.perf_counter() - self._start_times[run.position]


def _admit_everywhere(tasks: Sequence[StageTask]) -> None:
    """Takes a place in the queue of every stage, or else of none."""
    for admitted, task in enumerate(tasks):
        try:
            task.pool.admit()
        except OmniError:
            for earlier in tasks[:admitted]:
                earlier.pool.dismiss()
            raise


def _can_be_retried(task: StageTask) -> bool:
    config = task.pool.config
    if not config.on_ray or task.feed:
        return False
    # A named connector gives each chunk only once.
    return all(connector.name == SHARED_MEMORY for connector in config.inputs.values())


def _without_stalling(upstream: Iterator[Chunk], replica: Replica) -> Iterator[Chunk]:
    """Yields the same chunks. The time spent waiting for them is not held against the replica."""
    while True:
        with replica.waiting():
            taken = list(islice(upstream, 1))
        replica.note_progress()
        if not taken:
            return
        yield taken.pop()  # Popped, so that this frame does not keep it.
