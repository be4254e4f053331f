"""A replica in a Ray actor, as the driver sees it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any

import ray

from omni_core.api import Chunk, InputError, OmniError, Request
from omni_core.config.deploy.resolved import ConnectorConfig, StageConfig
from omni_core.mesh.serialization import NotDataError
from omni_core.runtime.executors.base import Emit, ExecutorTask, StageError, StageInfo
from omni_core.runtime.executors.cluster.actor import ReplicaActor
from omni_core.runtime.executors.cluster.attachments import attached
from omni_core.runtime.executors.cluster.connection import DisconnectedError, calling, fetch
from omni_core.runtime.executors.cluster.nodes import live_nodes
from omni_core.runtime.executors.cluster.reservation import ActorPlacement
from omni_core.runtime.executors.cluster.wire import Packed, pack, unpack
from omni_core.runtime.executors.process import unless_error
from omni_core.runtime.supervisor import in_background

_GRACE_SECONDS = 5
_BEAT_SECONDS = 5  # An actor answers sooner if it has news, and Ray if it has died.
_LOOK_SECONDS = 1
_MAX_CALLS = 100_000  # The pool is what bounds them.
_OPTIONS: Any = {"max_concurrency": _MAX_CALLS, "enable_task_events": False}
_ACTOR: Any = ray.remote(**_OPTIONS)(ReplicaActor)


class RayExecutor:
    def __init__(
        self,
        config: StageConfig,
        readers: Mapping[int, ConnectorConfig],
        platform: str,
        find_berth: Callable[[Callable[[], None]], ActorPlacement],
        expected: Request | None = None,
    ) -> None:
        self.pid: int | None = None
        self.node: dict[str, str] | None = None
        self._config = config
        self._setup = config, readers, platform, expected
        self._actor: Any = None
        self._about: StageInfo | None = None
        self._death: str | None = None
        self._beats, self._numbers, self._lock = 0, count(), threading.Lock()
        self._placed = in_background(lambda: self._place(find_berth), "omni-place")

    def start(self) -> StageInfo:
        self._placed.result()
        *setup, expected = self._setup
        with self._watching():
            packed = _sendable(expected and self._attached(expected))
            about: StageInfo = unless_error(self._ask("start", *setup, packed))
        self._about = about
        threading.Thread(target=self._listen, name="omni-pulse", daemon=True).start()
        return about

    def check(self, request: Request) -> None:
        with self._watching():
            unless_error(self._ask("check", _sendable(self._attached(request))))

    def run(self, task: ExecutorTask, upstream: Iterator[Chunk] | None, emit: Emit) -> None:
        number, failures = next(self._numbers), list[BaseException]()

        def meanwhile() -> None:
            """A request is cancelled without waiting for its next chunk."""
            self._check_alive()
            attempt(Chunk())
            if failures:  # Each time, since calls may overtake each other.
                self._send("stop", number)

        def attempt(packed: Packed | Chunk) -> None:
            try:
                if not failures:
                    emit(unpack(packed, self._check_alive))
            except BaseException as error:
                failures.append(error.with_traceback(None))  # Its frames hold stored chunks.
                self._send("stop", number)

        try:
            with self._watching():
                answer, end = self._begin(number, task, upstream), False
                while not end:
                    made, reads, end = fetch(answer, meanwhile)
                    answer = None
                    if reads:
                        feeding = number, upstream, failures
                        threading.Thread(
                            target=self._feed, args=feeding, name="omni-feed", daemon=True
                        ).start()
                    while made:
                        attempt(made.pop(0))
                    answer = None if end else self._send("more", number)
                if isinstance(end, StageError) and not failures:
                    self._take_pulse(0)  # If it has lost a rank or its engine, this is retried.
            unless_error(failures[0] if failures else end)
        finally:
            answer = made = upstream = feeding = None  # type: ignore[assignment]
            failures.clear()

    def pulse(self) -> int:
        self._check_alive()
        return self._beats

    def close(self, hung: bool = False) -> None:
        with self._lock, suppress(DisconnectedError, ray.exceptions.RayError):
            is_well = self._about is not None and not (hung or self._death)
            self._death = self._death or "it has been closed"
            actor, self._actor = self._actor, None
            if actor is not None:
                with calling:
                    if is_well:
                        with suppress(ray.exceptions.RayError):
                            _log(ray.get(actor.close.remote(), timeout=_GRACE_SECONDS))
                    ray.kill(actor)

    def _place(self, find_berth: Callable[[Callable[[], None]], ActorPlacement]) -> None:
        """The actor then loads its libraries while other stages start."""
        with self._watching():
            berth, looked = find_berth(self._check_alive), time.monotonic()
            self.node = {"id": berth.node.id, "address": berth.node.address}
            with self._lock, calling:
                self._check_alive()
                self._is_near = berth.node.id == ray.get_runtime_context().get_node_id()
                self._actor = _ACTOR.options(
                    num_cpus=0,
                    scheduling_strategy=berth.strategy,
                    runtime_env={"env_vars": dict(berth.environment)},
                ).remote(berth.origin, berth.environment)

            def meanwhile() -> None:
                nonlocal looked
                self._check_alive()
                if time.monotonic() - looked > _LOOK_SECONDS:
                    looked = time.monotonic()
                    if berth.node.id not in live_nodes():
                        raise StageError("its node was lost")

            node, self.pid = fetch(self._send("whereabouts"), meanwhile)
            if node != berth.node.id:  # Ray has moved the bundle, to other devices.
                raise StageError("its node was lost")

    def _begin(self, number: int, task: ExecutorTask, upstream: Iterator[Chunk] | None) -> Any:
        assert self._about is not None
        packed = _sendable(replace(task, request=self._attached(task.request)))
        if upstream is None or self._about.streams_input or self._about.full_duplex:
            return self._send("run", number, packed, upstream is not None)
        return self._send("run", number, packed, list(map(pack, upstream)))

    def _feed(self, number: int, upstream: Iterator[Chunk], failures: list[BaseException]) -> None:
        try:
            with self._watching():
                for packed in map(pack, upstream):
                    if not self._ask("feed", number, packed):
                        return
                self._send("feed", number, None)
        except BaseException as error:
            failures.append(error.with_traceback(None))
            with suppress(OmniError):
                self._send("stop", number)

    def _listen(self) -> None:
        pause = min(_BEAT_SECONDS, self._config.supervision.heartbeat_timeout / 4)
        with suppress(StageError), self._watching():
            for beat in count():
                self._take_pulse(pause * bool(beat))

    def _take_pulse(self, after: float) -> None:
        beat, warnings = fetch(self._send("pulse", after), self._check_alive, after)
        _log(warnings)
        if isinstance(beat, int):
            self._beats = beat
        else:
            self._death = self._death or str(beat)

    def _attached(self, request: Request) -> Request:
        return attached(request, self._config, self._is_near)

    def _send(self, method: str, *arguments: object) -> Any:
        actor = self._actor
        self._check_alive()
        with calling:
            return getattr(actor, method).remote(*arguments)

    def _ask(self, method: str, *arguments: object) -> Any:
        return fetch(self._send(method, *arguments), self._check_alive)

    def _check_alive(self) -> None:
        if self._death:
            raise StageError(self._death)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except (ray.exceptions.RayError, DisconnectedError) as error:
            self._death = self._death or self._cause(error)
            raise StageError(self._death) from None

    def _cause(self, error: Exception) -> str:
        """Ray's account is long, and its last line has the cause."""
        where = f" on {self.node['address']}" if self.node else ""
        said = str(error).strip().rpartition("\n")[2].partition(" Worker exit detail: ")
        cause = (said[2] or said[0]).partition(" Some common causes")[0].partition(" The task")[0]
        return f"its Ray actor{where} was lost ({cause[:200].rstrip('. ')})"


def _log(warnings: list[logging.LogRecord]) -> None:
    for record in warnings:
        logging.getLogger(record.name).handle(record)


def _sendable(value: object) -> Packed:
    try:
        return pack(value)
    except NotDataError as error:
        raise InputError(
            f"This request cannot be sent to a worker on Ray ({error}). Give a path or "
            "bytes in place of a file, and no function."
        ) from error
