"""Runs a replica in this process. Each worker process and Ray actor holds one of these too."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple, TypeVar

from omni_core.api import (
    Audio,
    Chunk,
    Connector,
    Cores,
    Notice,
    OmniError,
    Picture,
    Preview,
    Progress,
    Request,
    Stage,
    Text,
    Video,
)
from omni_core.config.deploy.resolved import SHARED_MEMORY, ConnectorConfig, StageConfig
from omni_core.integrations.explain import KernelReport, report_on_stage
from omni_core.kernels.platforms import open_platform
from omni_core.kernels.thread_state import ThreadState
from omni_core.plugin.errors import summarize
from omni_core.runtime.device_dtype import fit_dtype
from omni_core.runtime.executors.base import (
    ChunkRef,
    Emit,
    Executor,
    ExecutorTask,
    Heartbeat,
    StageError,
    StageInfo,
)
from omni_core.runtime.result import join_audio
from omni_core.runtime.sharing import SharedDevice, with_share
from omni_core.runtime.stage_loading import open_connector, open_stage
from omni_core.runtime.stage_providers import provider_of
from omni_core.runtime.threads import ThreadPool
from omni_core.weights.memory.heap import trim
from omni_core.weights.memory.reclaim import reclaim

C = TypeVar("C", bound=Chunk)

_LOADING_LOCK = threading.Lock()  # Loaders change torch's defaults while they run.


class ReplicaSetup(NamedTuple):
    """A ReplicaSetup holds all that is needed to load a replica, in whichever process."""

    config: StageConfig
    output_connectors: Mapping[int, ConnectorConfig]
    """By the id of each stage that reads this one, the connector of that edge."""
    expected_request: Request | None = None
    """The request that memory is planned for."""
    shared_devices: tuple[SharedDevice, ...] = ()


class LocalExecutor(Executor):
    """A LocalExecutor holds a stage in this process, with the connectors of its edges."""

    def __init__(
        self, setup: ReplicaSetup, cores: Cores, default_connector: Connector | None = None
    ) -> None:
        """`default_connector` serves the edges that name none, if their chunks go by reference."""
        self.pid: int | None = os.getpid()
        self.stage: Stage | None = None
        self.model_threads = ThreadPool("omni-model", keeps_idle_threads=True)
        """The only threads that run the stage. They last as long as it does, since a library such
        as cuDNN builds its plans again for each new thread, and never frees them."""
        self._setup = setup
        self._cores = cores
        self._default_connector = default_connector
        self._cleanup = ExitStack()
        self._is_closed = False
        self._heartbeat_numbers = count()
        self._wake_stage: Callable[[], None] | None = None

    def start(self) -> StageInfo:
        config = self._setup.config
        self._input_connectors = self._open_connectors(config.inputs)
        self._output_connectors = self._open_connectors(self._setup.output_connectors)
        with ExitStack() as loading:
            # A loader that has hung must not hold up every later one.
            if _LOADING_LOCK.acquire(timeout=config.supervision.stage_init_timeout / 2):
                loading.callback(_LOADING_LOCK.release)
            self._selector = open_platform(config.platform)
            config = with_share(config, self._setup.shared_devices, self._selector.platform)
            self._provider = provider_of(config)
            self._earlier_direct_routes = self._selector.direct_routes.copy()
            stage = open_stage(
                config, self._selector, self._cores, self._setup.expected_request, self._provider
            )
        self.stage = stage
        self._cleanup.callback(stage.close)
        info = StageInfo.of(stage)
        if self._is_closed:  # Its deadline passed while it loaded.
            self.close()
        return info

    def check(self, request: Request) -> None:
        self._live_stage().check(request)

    def run(self, task: ExecutorTask, upstream: Iterator[Chunk] | None, emit: Emit) -> None:
        thread_state = ThreadState.here()

        def run_in_thread_state() -> None:
            with thread_state.applied():
                self.run_on_this_thread(task, upstream, emit)

        self.model_threads.call(run_in_thread_state)

    def run_on_this_thread(
        self, task: ExecutorTask, upstream: Iterator[Chunk] | None, emit: Emit
    ) -> None:
        """Does as `run` does, for a caller that is on one of `model_threads` already."""
        stage = self._live_stage()
        request = task.request

        def send(chunk: Chunk) -> None:
            if type(chunk) in (Chunk, Progress, Notice, Preview):  # No other stage gets these.
                emit(chunk)
                return
            for reader_id, takes in task.connector_readers.items():
                if isinstance(chunk, takes):
                    ticket = self._output_connectors[reader_id].put(chunk)
                    emit(ChunkRef(to=reader_id, ticket=ticket))
            if task.emits_chunks and not isinstance(chunk, task.connector_only):
                emit(chunk)

        if not task.is_checked:
            stage.check(request)
        if upstream is not None:
            chunks = map(self._resolve_reference, upstream)
            if stage.streams_input or stage.full_duplex:
                request = replace(request, upstream=chunks)
            else:
                request = gather_upstream(request, tuple(chunks))
        is_plain = task.emits_chunks and not task.connector_readers
        stage.run(request, emit if is_plain else send)

    def heartbeat(self) -> Heartbeat:
        if failure := self._live_stage().failure():
            raise StageError(failure)
        return Heartbeat(next(self._heartbeat_numbers), self._selector.retired())

    def kernel_reports(self) -> list[KernelReport]:
        stage = self._live_stage()
        provider = self._provider.describe()
        report = report_on_stage(stage, provider, self._selector, self._earlier_direct_routes)
        defaults = fit_dtype(self._setup.config, self._selector).defaults_in_force()
        return [replace(report, defaults=defaults)]

    def sleep(self) -> int:
        platform = self._selector.platform
        free_before = platform.memory()[0]
        self._wake_stage = self._live_stage().sleep()
        if self._wake_stage is None:
            raise OmniError("this kind of stage has no other way to free its device")
        reclaim(platform)
        return max(platform.memory()[0] - free_before, 0)

    def wake(self) -> None:
        if self._wake_stage is None:
            raise StageError("it has been closed")
        try:
            self._wake_stage()
        except Exception as error:
            failure = OmniError(summarize(error))  # Its traceback holds what had been moved back.
        else:
            self._wake_stage = None
            trim()
            return
        reclaim(self._selector.platform)
        raise failure

    def close(self, hung: bool = False) -> None:
        self._is_closed = True
        self.stage = self._wake_stage = None
        self.model_threads.retire()
        cleanup = self._cleanup.pop_all()
        if hung:  # A thread cannot be killed, so it is left behind.
            self._cores.evict()
            threading.Thread(target=cleanup.close, name="omni-abandon", daemon=True).start()
        else:
            cleanup.close()

    def _live_stage(self) -> Stage:
        stage = self.stage
        if stage is None:
            raise StageError("it has been closed")
        return stage

    def _open_connectors(self, edges: Mapping[int, ConnectorConfig]) -> dict[int, Connector]:
        """Returns the connectors by the id of the stage at the other end of each edge."""
        connectors = {}
        for stage_id, config in edges.items():
            if config.name != SHARED_MEMORY:
                connectors[stage_id] = open_connector(config)
                self._cleanup.callback(connectors[stage_id].close)
            elif self._default_connector is not None:
                connectors[stage_id] = self._default_connector
        return connectors

    def _resolve_reference(self, chunk: Chunk) -> Chunk:
        if not isinstance(chunk, ChunkRef):
            return chunk
        carried = self._input_connectors[chunk.stage].get(chunk.ticket)
        return replace(carried, stage=chunk.stage)


def gather_upstream(request: Request, chunks: tuple[Chunk, ...]) -> Request:
    """Returns the request for a stage that does not stream its input, once that is complete.

    The text becomes its `prompt`. Its `input` is the pictures, or else the video, or the sound.
    """
    changes: dict[str, Any] = {}
    if texts := _in_stage_order(chunks, Text):
        changes["prompt"] = "".join(chunk.text for chunk in texts)
    if sounds := _in_stage_order(chunks, Audio):
        changes["input"] = join_audio(sounds)
    if videos := _in_stage_order(chunks, Video):
        changes["input"] = videos[0] if len(videos) == 1 else videos
    if pictures := [chunk.image for chunk in chunks if isinstance(chunk, Picture)]:
        changes["input"] = pictures[0] if len(pictures) == 1 else pictures
    return replace(request, upstream=chunks, **changes)


def _in_stage_order(chunks: tuple[Chunk, ...], chunk_class: type[C]) -> list[C]:
    matching = [chunk for chunk in chunks if isinstance(chunk, chunk_class)]
    return sorted(matching, key=lambda chunk: chunk.stage)
