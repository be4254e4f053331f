"""One call's requests, on their way through the stages. Any failure or cancellation stops all."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from omni_core.api import (
    Audio,
    Chunk,
    Notice,
    OmniError,
    Progress,
    Segment,
    Tensors,
    Text,
    Transcript,
)
from omni_core.api.cores import release_thread_pool
from omni_core.config.deploy.resolved import SHARED_MEMORY
from omni_core.config.private_log import describe_error
from omni_core.kernels.thread_state import ThreadState
from omni_core.runtime.executors.base import CancelledError, ChunkRef, StageError
from omni_core.runtime.graph import StageTask
from omni_core.runtime.pipe import Pipe
from omni_core.runtime.replay import RetryBuffer
from omni_core.runtime.replica import Replica

_FIRSTS = {Text: "first_text", Audio: "first_audio"}


class _RetryError(Exception):
    pass


class PipelineRun(NamedTuple):
    """One pass through the stages."""

    position: int
    first_sample: int
    legs: Sequence[StageTask]


class RunEnded(Chunk):
    """Follows the last chunk of a job whose stages all succeeded, if the call `reports_ends`."""


class RequestGroup:
    def __init__(
        self, jobs: Sequence[PipelineRun], async_chunk: bool, crowded: Callable[[], bool]
    ) -> None:
        """`crowded` says whether other calls are running, whom a paused reader must not hold up."""
        self.timings: dict[int, dict[str, float]] = {job.position: {} for job in jobs}
        self.on_change: Callable[[], object] = bool
        self.reports_ends = False
        self.ended = threading.Event()
        pools = [leg.pool for job in jobs[:1] for leg in job.legs]
        size = min((pool.config.supervision.max_queued_chunks for pool in pools), default=1)
        self._pools, self._state = pools, ThreadState.here()
        # Where a batch moves in step, one reader would hold up the others in its batch.
        in_step = any(pool.info.batches_in_step for pool in pools)
        self._outlet = Pipe(size, 1, lambda: (in_step or self._is_awaited()) and crowded())
        self._pending, self._async_chunk = deque(jobs), async_chunk
        # Enough to fill the widest stage, and too few to overfill any stage's queue.
        widest = max((pool.capacity for pool in pools), default=1)
        self._width = min([widest + 1, *(pool.most_admitted for pool in pools)])
        self._lock = threading.RLock()
        self._running: dict[int, set[int]] = {}
        self._pipes: dict[int, dict[int, Pipe]] = {}
        self._started: dict[int, float] = {}
        self._succeeded_legs: Counter[int] = Counter()
        self._error: BaseException | None = None

    def start(self) -> None:
        """On another thread, where no Ctrl-C can leave it half started."""
        release_thread_pool()
        threading.Thread(target=self._advance, name="omni-request", daemon=True).start()

    def _advance(self) -> None:
        with self._lock:
            try:
                while self._pending and len(self._running) < self._width and not self._error:
                    self._launch(self._pending.popleft())
            except Exception as refusal:
                self.stop(refusal)
            if not self._running and not self.ended.is_set():
                self.ended.set()
                self._outlet.end()
        self.on_change()

    def stop(self, error: BaseException) -> None:
        """Each stage stops at its next step. The first error is the one that is raised."""
        with self._lock:
            if self._error is None and not self.ended.is_set():
                self._error = error
                for pipes in self._pipes.values():
                    for pipe in pipes.values():
                        pipe.stop()
                self._outlet.stop()
                for pool in self._pools:
                    pool.wake(self._still_wanted)
                self._advance()

    def is_ready(self) -> bool:
        """Whether `take` would return at once."""
        return self._outlet.is_ready()

    def take(self) -> Chunk | None:
        """None at the end."""
        if (chunk := self._outlet.take()) is None and self._error is not None:
            raise self._error
        return chunk

    def _is_awaited(self) -> bool:
        return any(pool.has_line for pool in self._pools)

    def _still_wanted(self) -> None:
        if self._error is not None:
            raise CancelledError

    def _launch(self, job: PipelineRun) -> None:
        for admitted, leg in enumerate(job.legs):
            try:
                leg.pool.admit()
            except OmniError:
                for earlier in job.legs[:admitted]:
                    earlier.pool.dismiss()
                raise
        branches = any(len(leg.inputs) > 1 or len(leg.readers) > 1 for leg in job.legs)

        def overflows() -> bool:
            """Requests could otherwise wait in a ring, each holding a stage that the next needs."""
            return branches and self._is_awaited()

        self._pipes[id(job)] = {
            leg.pool.config.stage_id: leg.feed
            or Pipe(leg.pool.config.supervision.max_queued_chunks, len(leg.inputs), overflows)
            for leg in job.legs
        }
        self._running[id(job)] = set(map(id, job.legs))
        self._started.setdefault(job.position, time.perf_counter())
        for leg in job.legs:
            work = partial(self._travel, job, leg, self._pipes[id(job)])
            try:
                threading.Thread(target=work, name="omni-request", daemon=True).start()
            except RuntimeError as error:
                self.stop(error)
                self._leave(job, leg)

    def _travel(self, job: PipelineRun, leg: StageTask, pipes: dict[int, Pipe]) -> None:
        inbox, pool = pipes[leg.pool.config.stage_id], leg.pool
        try:
            upstream = iter(inbox) if leg.inputs or leg.feed else None
            if upstream and leg.inputs and not (self._async_chunk and pool.info.streams_input):
                upstream = iter(list(upstream))
            inbox.wait()
            # A named connector gives each chunk only once.
            is_kept = all(own.name == SHARED_MEMORY for own in pool.config.inputs.values())
            if pool.config.on_ray and is_kept and not leg.feed:
                self._persist(job, leg, pipes, RetryBuffer(upstream))
            else:
                with pool.place(self._still_wanted) as replica:
                    self._run(job, leg, pipes, replica, upstream)
            inbox.discard()
            for reader in leg.readers:
                pipes[reader.config.stage_id].end()
            if self.reports_ends:
                self._report_end(job)
        except BaseException as error:
            self.stop(error)
        self._leave(job, leg)

    def _report_end(self, job: PipelineRun) -> None:
        """Each leg calls this once it has succeeded, and the last one tells the caller."""
        with self._lock:
            self._succeeded_legs[id(job)] += 1
            is_last = self._succeeded_legs[id(job)] == len(job.legs)
        if is_last:
            self._outlet.put(RunEnded(request=job.position))

    def _persist(
        self, job: PipelineRun, leg: StageTask, pipes: dict[int, Pipe], replay: RetryBuffer
    ) -> None:
        """Nodes come and go, so a request that has sent nothing is given another replica."""
        try:
            while True:
                with suppress(_RetryError), leg.pool.place(self._still_wanted) as replica:
                    return self._run(job, leg, pipes, replica, replay.begin(), replay)
        finally:
            replay.forget()

    def _run(
        self,
        job: PipelineRun,
        leg: StageTask,
        pipes: dict[int, Pipe],
        replica: Replica,
        upstream: Iterator[Chunk] | None,
        replay: RetryBuffer | None = None,
    ) -> None:
        def emit(chunk: Chunk) -> None:
            self._still_wanted()
            if type(chunk) is not Chunk:
                replica.progressed()
                if replay and not isinstance(chunk, Progress):
                    replay.forget()
                with replica.working(-replica.info.concurrency):  # Its whole batch may wait too.
                    self._forward(job, leg, pipes, chunk)

        def may_retry() -> bool:
            return replay is not None and replay.is_possible and not replica.has_stalled

        def mourn(reason: str) -> None:
            if not may_retry():
                self.stop(StageError(f"{leg.pool.title} failed: {reason}. Try the request again."))
                self._leave(job, leg)  # This thread may never come back.

        replica.mourners.add(mourn)
        try:
            with replica.working(), self._state.applied():
                replica.executor.run(leg.task, upstream and _watched(upstream, replica), emit)
        except Exception as error:
            replica.tick(0)
            is_fault = isinstance(error, StageError) or not isinstance(error, OmniError)
            if replica.loss is not None:
                replica.over.wait()  # By then, the mourners have been told.
                if may_retry():
                    raise _RetryError from None
            elif is_fault and self._error is None:
                leg.pool.record(describe_error(error).rstrip("."))
            if isinstance(error, StageError):
                raise StageError(f"{leg.pool.title} failed: {error}") from error
            if is_fault and self._error is None:
                error.add_note(f"In {leg.pool.title.lower()}.")
            raise
        finally:
            replica.mourners.discard(mourn)
        replica.progressed()
        replica.served += 1
        leg.pool.record(None)

    def _forward(
        self, job: PipelineRun, leg: StageTask, pipes: dict[int, Pipe], chunk: Any
    ) -> None:
        chunk = replace(chunk, request=job.position, stage=leg.pool.config.stage_id)
        if isinstance(chunk, ChunkRef):
            return pipes[chunk.to].put(chunk)
        is_for_caller = isinstance(chunk, Progress | Notice)
        for reader in () if is_for_caller else leg.readers:
            reader_id = reader.config.stage_id
            if isinstance(chunk, reader.info.takes) and reader_id not in leg.task.parcels:
                pipes[reader_id].put(chunk)
        is_heard = leg.hears and not job.first_sample  # Every sample hears the same.
        if is_heard and isinstance(chunk, Text) and chunk.text:
            chunk = Transcript(request=chunk.request, stage=chunk.stage, text=chunk.text)
        elif not (leg.shows or is_for_caller or (is_heard and isinstance(chunk, Segment))):
            return None
        elif isinstance(chunk, Tensors) and leg.readers:
            return None  # A Thinker's, for its Talker.
        elif job.first_sample and getattr(chunk, "sample", None) is not None:
            chunk = replace(chunk, sample=chunk.sample + job.first_sample)
        if first := _FIRSTS.get(type(chunk)):
            self.timings[job.position].setdefault(first, self._elapsed(job))
        self._outlet.put(chunk)
        self.on_change()
        return None

    def _leave(self, job: PipelineRun, leg: StageTask) -> None:
        with self._lock:
            if id(leg) not in (legs := self._running.get(id(job), set())):
                return
            legs.remove(id(leg))
            leg.pool.dismiss()
            if not legs:
                del self._running[id(job)]
                # An error's traceback keeps the pipes, and their chunks may hold shared memory.
                for pipe in self._pipes.pop(id(job)).values():
                    pipe.discard()
                self.timings[job.position]["total"] = self._elapsed(job)
                self._advance()

    def _elapsed(self, job: PipelineRun) -> float:
        return time.perf_counter() - self._started[job.position]


def _watched(upstream: Iterator[Chunk], replica: Replica) -> Iterator[Chunk]:
    while True:
        with replica.working(-1):
            taken = list(islice(upstream, 1))
        replica.progressed()
        if not taken:
            return
        yield taken.pop()  # So that this frame does not keep it.
