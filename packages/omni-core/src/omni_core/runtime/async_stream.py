"""Lets an event loop read a request's chunks. The server and `AsyncOmni` both go through it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol, Self
from weakref import WeakValueDictionary

from omni_core.api import Chunk, OmniError
from omni_core.runtime.forwarding import GroupListener
from omni_core.runtime.graph import PipelineRun
from omni_core.runtime.pipeline import Pipeline
from omni_core.runtime.request_group import CANCELLED, RequestGroup
from omni_core.runtime.result import Result, collect

# A quick stage must not keep the loop to itself, but a turn of the loop costs as much as a chunk.
_CHUNKS_IN_A_TURN = 4


class LatencyObserver(Protocol):
    """A LatencyObserver records how long requests take to begin their output."""

    def observe_first_chunk(self, chunk: Chunk, seconds: float) -> None:
        """Is given a request's first chunk of each class, and the time since it arrived."""


class _LoopWaker:
    """Wakes one event loop for all of its streams, since each wake-up costs a system call."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.due: deque[_LoopListener] = deque()
        self._loop = loop
        self._is_scheduled = False

    def wake(self) -> None:
        if self.due and not self._is_scheduled:
            self._is_scheduled = True
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._resume_readers)

    def _resume_readers(self) -> None:
        self._is_scheduled = False  # First, so that a change from here on wakes the loop again.
        for _ in range(len(self.due)):
            self.due.popleft().resume_readers()


_wakers: WeakValueDictionary[asyncio.AbstractEventLoop, _LoopWaker] = WeakValueDictionary()


class _LoopListener(GroupListener):
    """Lets the tasks of the running loop wait for a group's next change."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waker = _wakers.setdefault(self._loop, _LoopWaker(self._loop))
        self._readers: list[asyncio.Future[None]] = []
        self._is_due = False

    def next_change(self) -> asyncio.Future[None]:
        # Only the loop resumes readers, so no change is lost between a test and this call.
        reader = self._loop.create_future()
        self._readers.append(reader)
        return reader

    def resume_readers(self) -> None:
        self._is_due = False
        for reader in self._readers:
            if not reader.cancelled():
                reader.set_result(None)
        self._readers.clear()

    def note_change(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._waker.due.append(self)

    def wake(self) -> None:
        self._waker.wake()


class AsyncRequestStream:
    """An AsyncRequestStream runs prepared requests, and yields their chunks to `async for`.

    Entering `with` starts the requests, and leaving it stops each stage at its next step.
    """

    group: RequestGroup
    """It is set on entering `with`."""

    def __init__(
        self,
        pipeline: Pipeline,
        observer: LatencyObserver | None,
        seed: int,
        runs: Sequence[PipelineRun],
        arrival_time: float = 0.0,
        edit: Callable[[Chunk], Chunk] | None = None,
    ) -> None:
        """`arrival_time` is by `time.perf_counter`. The observer's times count from it.

        `edit` is given each chunk, and returns the one to yield.
        """
        self.seed = seed
        self.runs = runs
        self._pipeline = pipeline
        self._observer = observer
        self._arrival_time = arrival_time
        self._edit = edit
        self._classes_seen: set[type[Chunk]] = set()
        self._chunks_in_this_turn = 0

    def __enter__(self) -> Self:
        self.group = self._pipeline.create_group(self.runs)
        self.group.listener = self._listener = _LoopListener()
        # Starting may have to wait for a new thread to come up, which the loop must not do.
        asyncio.get_running_loop().run_in_executor(None, self.group.start)
        return self

    def __exit__(self, *exception: object) -> None:
        self.group.stop(OmniError(CANCELLED))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        self._chunks_in_this_turn += 1
        if self._chunks_in_this_turn > _CHUNKS_IN_A_TURN:
            self._chunks_in_this_turn = 0
            await asyncio.sleep(0)
        while not self.group.is_ready():
            self._chunks_in_this_turn = 0
            await self._listener.next_change()
        chunk = self.group.take()
        if chunk is None:
            raise StopAsyncIteration
        if self._observer is not None and type(chunk) not in self._classes_seen:
            self._classes_seen.add(type(chunk))
            self._observer.observe_first_chunk(chunk, time.perf_counter() - self._arrival_time)
        return self._edit(chunk) if self._edit else chunk

    async def result(self) -> Result:
        """Runs the request from start to end, and returns its result."""
        with self:
            chunks = [chunk async for chunk in self]
        return collect(chunks, self.seed, self.group.timings)[0]

    async def stop(self, error: OmniError) -> None:
        """Ends a started stream with this error, and returns once every stage has stopped."""
        self.group.stop(error)
        while not self.group.ended.is_set():
            await self._listener.next_change()
