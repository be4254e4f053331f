"""What a Ray actor does: hosts one replica, and runs each request on a thread.

A request's first call starts it, and that and each later one return whatever it has made since.
So a short request costs one round trip, and a fast stage's chunks travel together.
"""

import asyncio
import logging
import math
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any

import ray

from omni_core.api import Chunk, Cores, OmniError
from omni_core.api.cores import release_thread_pool
from omni_core.config import private_log
from omni_core.config.deploy.resolved import ConnectorConfig, StageConfig
from omni_core.runtime.executors.base import CancelledError, StageError, StageInfo
from omni_core.runtime.executors.cluster.attachments import detached
from omni_core.runtime.executors.cluster.nodes import Origin
from omni_core.runtime.executors.cluster.wire import ObjectStore, Packed, pack, unpack
from omni_core.runtime.executors.local import LocalExecutor
from omni_core.runtime.executors.serving import portable

_LOOK_SECONDS = 0.5

Reply = tuple[list[Packed], bool, bool | OmniError]
"""Chunks; whether the stage has begun to read; and True, or an error, once it has ended."""


class _Flow:
    """One request, between its thread and the event loop."""

    def __init__(self, window: int) -> None:
        self.inbox: SimpleQueue[Packed | bool | None] = SimpleQueue()
        self.asks: asyncio.Queue[bool] = asyncio.Queue()
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._window, self._changed = window, threading.Condition()
        self._made: list[Packed] = []
        self._on_the_way, self._is_stopped, self._reads = 0, False, False
        self._end: bool | OmniError = False

    def emit(self, chunk: Chunk) -> None:
        packed = None if type(chunk) is Chunk or self._is_stopped else pack(chunk)
        with self._changed:
            while packed and not self._is_stopped and self._is_full():
                self._changed.wait()
            if self._is_stopped:
                raise CancelledError
            if packed:
                self._made.append(packed)
                self._announce()

    def upstream(self) -> Iterator[Chunk]:
        """Each chunk is asked for, so the driver knows whether the stage waits or works."""
        self._reads = True
        self._announce()
        while (packed := self.inbox.get()) is not None:
            if packed is False:
                raise CancelledError
            yield unpack(packed)
            self._loop.call_soon_threadsafe(self.asks.put_nowait, True)

    def end(self, outcome: bool | OmniError) -> None:
        self._end = outcome
        self._announce()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._made.clear()
            self._changed.notify_all()
        self.inbox.put(False)

    async def reply(self) -> Reply:
        """Asking says that the last reply has been passed on, which is the back-pressure."""
        with self._changed:
            self._on_the_way = 0
            self._changed.notify_all()
        while not (self._made or self._reads or self._end):
            await self._news.wait()
            self._news.clear()
        with self._changed:
            if reads := self._reads:
                self._reads = False
            made, self._made, self._on_the_way = self._made, [], len(self._made)
            return made, reads, self._end

    def _is_full(self) -> bool:
        return len(self._made) + self._on_the_way >= self._window

    def _announce(self) -> None:
        self._loop.call_soon_threadsafe(self._news.set)


class _Warnings(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        self.queue.append(record)  # type: ignore[attr-defined]


class ReplicaActor:
    """Errors are returned, since Ray would wrap those that are raised."""

    def __init__(self, origin: Origin, environment: Mapping[str, str]) -> None:
        origin.adopt()
        os.environ.update(environment)  # Ray has expanded any $NAME in them.
        self._flows: dict[int, _Flow] = {}
        self._warnings: deque[logging.LogRecord] = deque(maxlen=100)
        logging.getLogger("omni_core").addHandler(_Warnings(self._warnings))  # type: ignore[arg-type]

    async def whereabouts(self) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid()

    async def start(
        self,
        config: StageConfig,
        readers: Mapping[int, ConnectorConfig],
        platform: str,
        expected_request: Packed,
    ) -> StageInfo | OmniError:
        def load() -> StageInfo | OmniError:
            try:
                expected = unpack(expected_request)
                self._window = config.supervision.max_queued_chunks
                with detached(expected) if expected else nullcontext() as own:
                    store = ObjectStore()
                    self._local = LocalExecutor(config, readers, platform, Cores(), own, store)
                    about = self._local.start()
                private_log.start_if_requested()
                return about
            except BaseException as error:
                return portable(error)
            finally:
                release_thread_pool()

        return await asyncio.to_thread(load)

    async def pulse(self, after: float) -> tuple[int | OmniError, list[logging.LogRecord]]:
        """It answers early if it has a warning, or its stage has died."""
        try:
            for _ in range(looks := math.ceil(after / _LOOK_SECONDS)):
                if self._warnings:
                    break
                self._local.pulse()
                await asyncio.sleep(after / looks)
            return self._local.pulse(), self._new_warnings()
        except StageError as error:
            return error, self._new_warnings()

    async def check(self, request: Packed) -> OmniError | None:
        def check() -> OmniError | None:
            try:
                with detached(unpack(request)) as own:
                    self._local.check(own)
            except BaseException as error:
                return portable(error)
            return None

        return await asyncio.to_thread(check)

    async def run(self, number: int, task: Packed, given: list[Packed] | bool) -> Reply:
        """`given` is all of its upstream, or else whether one will be fed."""
        self._flows[number] = flow = _Flow(self._window)
        threading.Thread(target=self._work, args=(flow, task, given), daemon=True).start()
        return await self.more(number)

    async def more(self, number: int) -> Reply:
        if (reply := await self._flows[number].reply())[2]:
            self._flows.pop(number).asks.put_nowait(False)
        return reply

    async def feed(self, number: int, chunk: Packed | None) -> bool:
        """Returns when the stage asks for the next, or else False when it has ended."""
        if flow := self._flows.get(number):
            flow.inbox.put(chunk)
        return flow is not None and chunk is not None and await flow.asks.get()

    async def stop(self, number: int) -> None:
        if flow := self._flows.get(number):
            flow.stop()

    async def close(self) -> list[logging.LogRecord]:
        """Gives the warnings that no pulse has taken."""
        warnings = self._new_warnings()
        for flow in self._flows.values():
            flow.stop()
        await asyncio.to_thread(self._local.close)
        return warnings

    def _new_warnings(self) -> list[logging.LogRecord]:
        return [self._warnings.popleft() for _ in range(len(self._warnings))]

    def _work(self, flow: _Flow, packed: Packed, given: Any) -> None:
        try:
            task = unpack(packed)
            fed = flow.upstream() if given else None
            upstream = map(unpack, given) if isinstance(given, list) else fed
            with detached(task.request) as request:
                self._local.run(replace(task, request=request), upstream, flow.emit)
        except BaseException as error:
            flow.end(portable(error))
        else:
            flow.end(True)
