"""Hosts one replica in a Ray actor, and runs each request on a thread.

A request's first call starts it, and returns its first news, so a short request costs one round
trip. Its later news comes from `next_batch`, with that of every other request, so a step of a batch
costs one round trip too.
"""

import asyncio
import logging
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

import ray

from omni_core.api import Chunk, Cores, Emitter, OmniError, Text
from omni_core.api.cores import release_thread_pool
from omni_core.config import private_log
from omni_core.runtime import threads
from omni_core.runtime.executors.base import CancelledError, Heartbeat, StageError, StageInfo
from omni_core.runtime.executors.cluster.attachments import with_attachments_saved
from omni_core.runtime.executors.cluster.nodes import DriverContext
from omni_core.runtime.executors.cluster.wire import ObjectStoreConnector, Packed, pack, unpack
from omni_core.runtime.executors.credit import RunCredit
from omni_core.runtime.executors.local import LocalExecutor, ReplicaSetup
from omni_core.runtime.executors.serving import portable

T = TypeVar("T")

_HEALTH_POLL_SECONDS = 0.5
_MAX_UNSENT_WARNINGS = 100
_END_OF_UPSTREAM = None
_STOPPED = False


class BeganReading(NamedTuple):
    """BeganReading says that a stage has begun to read its upstream, which the driver must feed."""


class RequestEnded(NamedTuple):
    """RequestEnded follows the last chunk of a request."""

    error: OmniError | None


ActorBatch = list[tuple[int, Packed | BeganReading | RequestEnded]]
"""What has happened since the last one, in order, each with the number of its request."""


class _ActorOutbox:
    """Passes news from the requests' threads to the actor's event loop."""

    def __init__(self) -> None:
        self.items: deque[tuple[int, Packed | BeganReading | RequestEnded]] = deque()
        self._loop = asyncio.get_running_loop()
        self._has_news = asyncio.Event()
        self._is_announced = False

    def flush(self) -> None:
        if self.items and not self._is_announced:
            self._is_announced = True
            self._loop.call_soon_threadsafe(self._has_news.set)

    async def wait(self) -> None:
        while True:
            self._is_announced = False  # First, so that any later item is announced.
            if self.items:
                return
            await self._has_news.wait()
            self._has_news.clear()

    def take_all(self) -> ActorBatch:
        return [self.items.popleft() for _ in range(len(self.items))]


class _ActorRequest(Emitter):
    """Is one request's `emit`, and gives it its input."""

    def __init__(self, number: int, window: int) -> None:
        self.number = number
        self.credit = RunCredit(window)
        self.inbox: SimpleQueue[Packed | bool | None] = SimpleQueue()
        """It holds the next upstream chunk, or `_END_OF_UPSTREAM`, or `_STOPPED`."""
        self.wants_next: asyncio.Queue[bool] = asyncio.Queue()
        """It gets True when the stage asks for another chunk, and False when it has ended."""
        self._loop = asyncio.get_running_loop()
        self._outbox = _ActorOutbox()
        """It is the request's own until `first_batch` returns."""
        self._outbox_lock = threading.Lock()
        self._emit_lock = threading.Lock()

    def __call__(self, chunk: Chunk) -> None:
        if self.credit.is_stopped:
            raise CancelledError
        if type(chunk) is Chunk:
            return
        packed = pack(chunk)
        with self._emit_lock:
            self.credit.wait()
            self.credit.spend()
            self._add(packed)
        self.flush()

    def offer(self, chunk: Chunk) -> bool:
        # Any other kind may have to wait for room in the object store.
        if not isinstance(chunk, Text) or not self._emit_lock.acquire(blocking=False):
            return False
        try:
            if not self.credit.is_available():
                return False
            self._add(pack(chunk))
            self.credit.spend()
            return True
        finally:
            self._emit_lock.release()

    def flush(self) -> None:
        self._outbox.flush()

    async def first_batch(self, shared: _ActorOutbox) -> ActorBatch:
        """Waits for the request's first news, and returns that. The rest will go to `shared`."""
        await self._outbox.wait()
        with self._outbox_lock:
            batch = self._outbox.take_all()
            self._outbox = shared
        return batch

    def upstream(self) -> Iterator[Chunk]:
        """Yields the input. Each chunk is asked for, so the driver knows when the stage waits."""
        self._announce(BeganReading())
        while (packed := self.inbox.get()) is not _END_OF_UPSTREAM:
            if packed is _STOPPED:
                raise CancelledError
            yield unpack(packed)
            self._loop.call_soon_threadsafe(self.wants_next.put_nowait, True)

    def end(self, error: OmniError | None) -> None:
        self.credit.stop()
        self._announce(RequestEnded(error))

    def stop(self) -> None:
        self.credit.stop()
        self.inbox.put(_STOPPED)

    def _announce(self, news: BeganReading | RequestEnded) -> None:
        self._add(news)
        self.flush()

    def _add(self, item: Packed | BeganReading | RequestEnded) -> None:
        with self._outbox_lock:
            self._outbox.items.append((self.number, item))


class _WarningCollector(QueueHandler):
    """Keeps the latest log records, in a form that can be sent to the driver."""

    def __init__(self) -> None:
        super().__init__(SimpleQueue())
        self.records: deque[logging.LogRecord] = deque(maxlen=_MAX_UNSENT_WARNINGS)

    def enqueue(self, record: logging.LogRecord) -> None:
        self.records.append(record)

    def take_all(self) -> list[logging.LogRecord]:
        return [self.records.popleft() for _ in range(len(self.records))]


class ReplicaActor:
    """A ReplicaActor is the actor's side of a `RayExecutor`.

    Its methods return their errors, since Ray would wrap any that they raised.
    """

    def __init__(self, driver: DriverContext, environment: Mapping[str, str]) -> None:
        driver.adopt()
        os.environ.update(environment)  # Set again, since Ray has expanded any $NAME in them.
        self._requests: dict[int, _ActorRequest] = {}
        self._warnings = _WarningCollector()
        logging.getLogger("omni_core").addHandler(self._warnings)

    async def node_and_pid(self) -> tuple[str, int]:
        """Returns where it runs."""
        return ray.get_runtime_context().get_node_id(), os.getpid()

    async def start(self, setup: ReplicaSetup, expected_request: Packed) -> StageInfo | OmniError:
        """Loads the stage. The expected request comes packed, and not in `setup`."""

        def load() -> StageInfo:
            expected = unpack(expected_request)
            try:
                with with_attachments_saved(expected) if expected else nullcontext() as request:
                    local_setup = setup._replace(expected_request=request)
                    self._executor = LocalExecutor(local_setup, Cores(), ObjectStoreConnector())
                    info = self._executor.start()
            finally:
                release_thread_pool()
            private_log.start_if_requested()
            return info

        self._outbox = _ActorOutbox()
        self._window = setup.config.supervision.max_queued_chunks
        return await asyncio.to_thread(_result_or_error, load)

    async def heartbeat(
        self, delay: float
    ) -> tuple[Heartbeat | OmniError, list[logging.LogRecord]]:
        """Answers after `delay` seconds, or sooner if it has a warning or its stage has died."""
        polls = math.ceil(delay / _HEALTH_POLL_SECONDS)
        try:
            for _ in range(polls):
                if self._warnings.records:
                    break
                self._executor.heartbeat()
                await asyncio.sleep(delay / polls)
            return self._executor.heartbeat(), self._warnings.take_all()
        except StageError as error:
            return error, self._warnings.take_all()

    async def check(self, packed_request: Packed) -> OmniError | None:
        """Has the stage check a request."""

        def check() -> None:
            with with_attachments_saved(unpack(packed_request)) as request:
                self._executor.check(request)

        return await _on_thread(check)

    async def kernel_reports(self) -> Packed | OmniError:
        """Returns what `explain` shows about this rank."""
        return await _on_thread(lambda: pack(self._executor.kernel_reports()))

    async def sleep(self) -> int | OmniError:
        """Has the stage leave its device, and returns the bytes that freed."""
        return await _on_thread(self._executor.sleep)

    async def wake(self) -> OmniError | None:
        """Has the stage take its device again."""
        return await _on_thread(self._executor.wake)

    async def run(self, number: int, task: Packed, upstream: list[Packed] | bool) -> ActorBatch:
        """Starts a request, and returns its first news.

        `upstream` lists all of its input, or is True if `feed` will bring it, or False for none.
        """
        request = self._requests[number] = _ActorRequest(number, self._window)
        self._executor.model_threads.run_soon(partial(self._serve, request, task, upstream))
        return self._forget_ended(await request.first_batch(self._outbox))

    async def next_batch(self, passed_on: Mapping[int, int]) -> ActorBatch:
        """Does as `give_credit` does, and then waits until any request has news."""
        await self.give_credit(passed_on)
        await self._outbox.wait()
        return self._forget_ended(self._outbox.take_all())

    async def give_credit(self, passed_on: Mapping[int, int]) -> None:
        """Takes, by request number, how many chunks the driver has passed on in all."""
        for number, count in passed_on.items():
            if request := self._requests.get(number):
                request.credit.note_passed_on(count)

    async def feed(self, number: int, chunk: Packed | None) -> bool:
        """Gives a request an upstream chunk, or None for the end, and returns if it wants more."""
        request = self._requests.get(number)
        if request is None:
            return False
        request.inbox.put(chunk)
        if chunk is _END_OF_UPSTREAM:
            return False
        return await request.wants_next.get()

    async def stop(self, number: int) -> None:
        """Cancels a request, unless it has ended."""
        if request := self._requests.get(number):
            request.stop()

    async def close(self) -> list[logging.LogRecord]:
        """Releases the stage, and returns the warnings that no heartbeat has taken."""
        warnings = self._warnings.take_all()
        for request in self._requests.values():
            request.stop()
        await asyncio.to_thread(self._executor.close)
        return warnings

    def _forget_ended(self, batch: ActorBatch) -> ActorBatch:
        for number, item in batch:
            if isinstance(item, RequestEnded):
                self._requests.pop(number).wants_next.put_nowait(False)
        return batch

    def _serve(
        self, request: _ActorRequest, packed_task: Packed, packed_upstream: list[Packed] | bool
    ) -> None:
        def run() -> None:
            task = unpack(packed_task)
            upstream: Iterator[Chunk] | None = None
            if isinstance(packed_upstream, list):
                upstream = map(unpack, packed_upstream)
            elif packed_upstream:
                upstream = request.upstream()
            with with_attachments_saved(task.request) as local_request:
                task = replace(task, request=local_request)
                self._executor.run_on_this_thread(task, upstream, request)

        error = _result_or_error(run)
        threads.offer_this_thread()
        request.end(error)


async def _on_thread(work: Callable[[], T]) -> T | OmniError:
    return await asyncio.wrap_future(threads.submit(partial(_result_or_error, work)))


def _result_or_error(work: Callable[[], T]) -> T | OmniError:
    try:
        return work()
    except BaseException as error:
        return portable(error)
