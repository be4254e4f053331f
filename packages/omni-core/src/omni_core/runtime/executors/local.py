"""A replica in this process. A worker process holds one too."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any

from omni_core.api import (
    Audio,
    Chunk,
    Connector,
    Cores,
    Notice,
    Picture,
    Progress,
    Request,
    Stage,
    Text,
)
from omni_core.config.deploy.resolved import SHARED_MEMORY, ConnectorConfig, StageConfig
from omni_core.kernels.platforms import open_platform
from omni_core.runtime.executors.base import ChunkRef, Emit, ExecutorTask, StageError, StageInfo
from omni_core.runtime.result import joined
from omni_core.runtime.stage_loading import open_connector, open_stage

_LOADING = threading.Lock()  # Loaders change torch's defaults while they run.


class LocalExecutor:
    def __init__(
        self,
        config: StageConfig,
        readers: Mapping[int, ConnectorConfig],
        platform: str,
        cores: Cores,
        expected: Request | None = None,
        store: Connector | None = None,
    ) -> None:
        """`store` serves the edges that name no connector, if their chunks come as parcels."""
        self._store = store
        self.pid: int | None = os.getpid()
        self.stage: Stage | None = None
        self._config, self._readers, self._platform = config, readers, platform
        self._cores, self._expected = cores, expected
        self._held, self._closed, self._beats = ExitStack(), False, count()

    def start(self) -> StageInfo:
        self._from, self._to = self._connect(self._config.inputs), self._connect(self._readers)
        with ExitStack() as loading:
            # One that has hung must not hold up every later one.
            if _LOADING.acquire(timeout=self._config.supervision.stage_init_timeout / 2):
                loading.callback(_LOADING.release)
            selector = open_platform(self._platform)
            self.stage = stage = open_stage(self._config, selector, self._cores, self._expected)
        self._held.callback(stage.close)
        about = StageInfo(
            makes=stage.makes,
            takes=stage.takes,
            streams_input=stage.streams_input,
            options=None if stage.options is None else frozenset(stage.options),
            concurrency=stage.concurrency,
            effective=dict(stage.effective()),
            full_duplex=stage.full_duplex,
            is_diffusion=stage.is_diffusion,
            transcribes=stage.transcribes,
            batches_in_step=stage.batches_in_step,
            survives_fork=stage.survives_fork,
            reads_own_defaults=stage.reads_own_defaults,
        )
        if self._closed:  # Its deadline has passed.
            self.close()
        return about

    def check(self, request: Request) -> None:
        self._live().check(request)

    def run(self, task: ExecutorTask, upstream: Iterator[Chunk] | None, emit: Emit) -> None:
        stage, request = self._live(), task.request

        def send(chunk: Chunk) -> None:
            is_signal = type(chunk) in (Chunk, Progress, Notice)
            for reader, takes in task.parcels.items():
                if isinstance(chunk, takes) and not is_signal:
                    emit(ChunkRef(to=reader, ticket=self._to[reader].put(chunk)))
            if (task.plain and not isinstance(chunk, task.private)) or is_signal:
                emit(chunk)

        if not task.is_checked:
            stage.check(request)
        if upstream is not None:
            request = replace(request, upstream=(chunks := map(self._unpacked, upstream)))
            if not (stage.streams_input or stage.full_duplex):
                request = _gathered(request, tuple(chunks))
        stage.run(request, send)

    def pulse(self) -> int:
        if failure := self._live().failure():
            raise StageError(failure)
        return next(self._beats)

    def close(self, hung: bool = False) -> None:
        self._closed, self.stage, held = True, None, self._held.pop_all()
        if hung:  # A thread cannot be killed, so it is left behind.
            self._cores.evict()
            threading.Thread(target=held.close, name="omni-abandon", daemon=True).start()
        else:
            held.close()

    def _live(self) -> Stage:
        if (stage := self.stage) is None:
            raise StageError("it has been closed")
        return stage

    def _connect(self, edges: Mapping[int, ConnectorConfig]) -> dict[int, Connector]:
        opened = {}
        for other, config in edges.items():
            if config.name != SHARED_MEMORY:
                opened[other] = open_connector(config)
                self._held.callback(opened[other].close)
            elif self._store:
                opened[other] = self._store
        return opened

    def _unpacked(self, chunk: Chunk) -> Chunk:
        if not isinstance(chunk, ChunkRef):
            return chunk
        return replace(self._from[chunk.stage].get(chunk.ticket), stage=chunk.stage)


def _gathered(request: Request, chunks: tuple[Chunk, ...]) -> Request:
    changes: dict[str, Any] = {}
    if texts := sorted((c for c in chunks if isinstance(c, Text)), key=lambda c: c.stage):
        changes["prompt"] = "".join(chunk.text for chunk in texts)
    if sounds := sorted((c for c in chunks if isinstance(c, Audio)), key=lambda c: c.stage):
        changes["input"] = joined(sounds)
    if pictures := [chunk.image for chunk in chunks if isinstance(chunk, Picture)]:
        changes["input"] = pictures[0] if len(pictures) == 1 else pictures
    return replace(request, upstream=chunks, **changes)
