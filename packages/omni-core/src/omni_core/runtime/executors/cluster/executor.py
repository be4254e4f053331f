"""Starts a replica in a Ray actor, and makes calls to it. `actor` is the other side."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import ray

from omni_core.api import Chunk, InputError, OmniError, Request
from omni_core.integrations.explain import KernelReport
from omni_core.mesh.serialization import NotDataError
from omni_core.plugin.errors import summarize
from omni_core.runtime import threads
from omni_core.runtime.executors.base import (
    CancelledError,
    Executor,
    ExecutorTask,
    Heartbeat,
    StageError,
    StageInfo,
    TaskOutput,
    raise_if_error,
)
from omni_core.runtime.executors.cluster.actor import BeganReading, ReplicaActor, RequestEnded
from omni_core.runtime.executors.cluster.attachments import with_files_attached
from omni_core.runtime.executors.cluster.connection import (
    DisconnectedError,
    WhileWaiting,
    calling_ray,
    fetch,
)
from omni_core.runtime.executors.cluster.nodes import live_nodes
from omni_core.runtime.executors.cluster.reservation import ActorPlacement
from omni_core.runtime.executors.cluster.wire import Packed, pack, unpack
from omni_core.runtime.executors.local import ReplicaSetup
from omni_core.runtime.executors.relay import CHECK_FOR_STOP, ChunkRelay, pass_on

_CLOSE_SECONDS = 5
_HEARTBEAT_SECONDS = 5  # An actor answers sooner if it has news, and Ray does if it has died.
_HEARTBEATS_PER_TIMEOUT = 4
_NODE_POLL_SECONDS = 1
_LONGEST_CAUSE = 200
_MAX_CALLS = 100_000  # The stage's pool is what really bounds them.
_ACTOR_OPTIONS: Any = {"max_concurrency": _MAX_CALLS, "enable_task_events": False}
_ACTOR_CLASS: Any = ray.remote(**_ACTOR_OPTIONS)(ReplicaActor)


class RayExecutor(Executor):
    """A RayExecutor is the driver's handle on a replica, or one rank of it, in an actor."""

    def __init__(
        self, setup: ReplicaSetup, find_placement: Callable[[WhileWaiting], ActorPlacement]
    ) -> None:
        """The actor is created in the background, and imports its libraries while others start."""
        self.pid: int | None = None
        self.node: dict[str, str] | None = None
        self._setup = setup
        self._actor: Any = None
        self._info: StageInfo | None = None
        self._cause_of_death: str | None = None
        self._heartbeat = Heartbeat()
        self._request_numbers = count()
        self._relays: dict[int, ChunkRelay] = {}
        """By number, the requests whose end has not been read from the actor."""
        self._is_reading_batches = False
        self._relays_lock = threading.Lock()
        self._lock = threading.Lock()
        create_actor = partial(self._create_actor, find_placement)
        self._created = threads.submit_to_new_thread(create_actor, "omni-place")

    def start(self) -> StageInfo:
        self._created.result()
        expected = self._setup.expected_request
        with self._noticing_death():
            packed = _pack_request(None if expected is None else self._with_files(expected))
            setup = self._setup._replace(expected_request=None)
            info: StageInfo = raise_if_error(self._ask("start", setup, packed))
        self._info = info
        threading.Thread(target=self._read_heartbeats, name="omni-heartbeat", daemon=True).start()
        return info

    def check(self, request: Request) -> None:
        with self._noticing_death():
            raise_if_error(self._ask("check", _pack_request(self._with_files(request))))

    def run(self, task: ExecutorTask, upstream: Iterator[Chunk] | None, emit: TaskOutput) -> None:
        number = next(self._request_numbers)
        relay = ChunkRelay(emit, self._setup.config.supervision.max_queued_chunks, unpack)
        emit(CHECK_FOR_STOP)  # From here on, the relay hears of a stop.
        failures: list[BaseException] = []
        try:
            with self._noticing_death():
                relay.hold()  # Later chunks may overtake the first batch.
                self._relays[number] = relay
                items = self._items(number, relay, self._begin(number, task, upstream), failures)
                with closing(items):
                    error = self._work_off(items, number, relay, upstream, failures)
                if isinstance(error, StageError) and not failures:
                    # A replica that has lost a rank or its engine says so now, in time for a retry.
                    self._fetch_heartbeat(0)
            raise_if_error(failures[0] if failures else error)
        finally:
            self._relays.pop(number, None)
            # An error's traceback keeps this frame, which must then keep no stored chunk.
            relay.discard_backlog()
            error = upstream = None
            failures.clear()

    def heartbeat(self) -> Heartbeat:
        self._check_alive()
        return self._heartbeat

    def kernel_reports(self) -> list[KernelReport]:
        with self._noticing_death():
            packed = raise_if_error(self._ask("kernel_reports"))
            reports: list[KernelReport] = unpack(packed, self._check_alive)
        return reports

    def sleep(self) -> int:
        with self._noticing_death():
            freed_bytes: int = raise_if_error(self._ask("sleep"))
        return freed_bytes

    def wake(self) -> None:
        with self._noticing_death():
            raise_if_error(self._ask("wake"))

    def close(self, hung: bool = False) -> None:
        with self._lock, suppress(DisconnectedError, ray.exceptions.RayError):
            is_healthy = self._info is not None and not (hung or self._cause_of_death)
            self._note_death("it has been closed")
            actor = self._actor
            self._actor = None
            if actor is None:
                return
            with calling_ray:
                if is_healthy:
                    with suppress(ray.exceptions.RayError):
                        _log_all(ray.get(actor.close.remote(), timeout=_CLOSE_SECONDS))
                ray.kill(actor)

    def _create_actor(self, find_placement: Callable[[WhileWaiting], ActorPlacement]) -> None:
        with self._noticing_death():
            placement = find_placement(self._check_alive)
            node_id = placement.node.id
            self.node = {"id": node_id, "address": placement.node.address}
            with self._lock, calling_ray:
                self._check_alive()
                self._is_on_drivers_node = node_id == ray.get_runtime_context().get_node_id()
                self._actor = _ACTOR_CLASS.options(
                    num_cpus=0,
                    scheduling_strategy=placement.strategy,
                    runtime_env={"env_vars": dict(placement.environment)},
                ).remote(placement.driver, placement.environment)
            self._wait_for_actor_on(node_id)

    def _wait_for_actor_on(self, node_id: str) -> None:
        last_poll = time.monotonic()

        def check_node() -> None:
            nonlocal last_poll
            self._check_alive()
            if time.monotonic() - last_poll > _NODE_POLL_SECONDS:
                last_poll = time.monotonic()
                if node_id not in live_nodes():
                    raise StageError("its node was lost")

        actual_node_id, self.pid = fetch(self._send("node_and_pid"), check_node)
        if actual_node_id != node_id:  # Ray has moved the bundle, to other devices.
            raise StageError("its node was lost")

    def _begin(self, number: int, task: ExecutorTask, upstream: Iterator[Chunk] | None) -> Any:
        """Sends a request, with its whole upstream unless the stage reads that as it arrives."""
        assert self._info is not None
        packed = _pack_request(replace(task, request=self._with_files(task.request)))
        if upstream is None or self._info.streams_input or self._info.full_duplex:
            return self._send("run", number, packed, upstream is not None)
        return self._send("run", number, packed, list(map(pack, upstream)))

    def _items(
        self, number: int, relay: ChunkRelay, first_reference: Any, failures: list[BaseException]
    ) -> Generator[Any, None, None]:
        """Yields the first batch of a request, and then what `_read_batch` leaves to its thread."""

        def notice_cancellation() -> None:
            self._check_alive()
            try:
                relay.output(CHECK_FOR_STOP)
            except CancelledError as error:
                if not failures:
                    failures.append(error.with_traceback(None))
                # It is repeated, since an earlier "stop" may have overtaken "run".
                self._send("stop", number)

        first = fetch(first_reference, notice_cancellation)
        del first_reference  # It would keep the batch's stored chunks.
        if not isinstance(first[-1][1], RequestEnded):
            if failures:
                self._send("stop", number)
            self._start_reading_batches()
        while first:
            yield first.pop(0)[1]
        is_held = True
        while True:
            if is_held and not failures:  # No chunk may follow one that has failed.
                relay.release()
            self._check_alive()
            taken = [relay.backlog.get()]
            is_held = taken[0] is not CHECK_FOR_STOP
            yield taken.pop()  # Popped, so that this frame does not keep it.

    def _work_off(
        self,
        items: Iterator[Any],
        number: int,
        relay: ChunkRelay,
        upstream: Iterator[Chunk] | None,
        failures: list[BaseException],
    ) -> OmniError | None:
        """Acts on each item of a request, and returns the error that it ended with."""
        while not isinstance(item := next(items), RequestEnded):
            if isinstance(item, BeganReading):
                assert upstream is not None
                threads.run_soon(partial(self._feed, number, upstream, failures))
            elif not failures:
                try:
                    relay.output(unpack(item, self._check_alive))
                except BaseException as error:
                    failures.append(error.with_traceback(None))  # Its frames hold stored chunks.
                    self._send("stop", number)
                if not failures and relay.count_passed_on():
                    self._send("give_credit", {number: relay.passed_on})
            del item  # Its stored chunk can then be freed.
        return item.error

    def _start_reading_batches(self) -> None:
        with self._relays_lock:
            if self._relays and not self._is_reading_batches:
                threads.run_soon(self._read_batches)
                self._is_reading_batches = True

    def _read_batches(self) -> None:
        """Takes the chunks of all its requests, for as long as it has any."""
        credits: dict[int, int] = {}
        while True:
            try:
                with self._noticing_death():
                    credits = self._read_batch(credits)
            except Exception as error:
                self._note_death(f"its chunks could not be read ({summarize(error)})")
            with self._relays_lock:
                if self._cause_of_death:
                    for relay in self._relays.copy().values():
                        relay.backlog.put(CHECK_FOR_STOP)  # Its thread then finds the cause.
                if self._cause_of_death or not self._relays:
                    self._is_reading_batches = False
                    threads.offer_this_thread()
                    return

    def _read_batch(self, credits: dict[int, int]) -> dict[int, int]:
        """Passes one batch on, and returns the credits that are due for it."""
        # No reference to a batch is kept, since it would keep the batch's stored chunks.
        batch = fetch(self._send("next_batch", credits), self._check_alive)
        credits = pass_on(batch, self._relays)
        for number, item in batch:
            if isinstance(item, RequestEnded):
                self._relays.pop(number, None)
        return credits

    def _feed(self, number: int, upstream: Iterator[Chunk], failures: list[BaseException]) -> None:
        try:
            with self._noticing_death():
                for packed in map(pack, upstream):
                    if not self._ask("feed", number, packed):
                        return
                threads.offer_this_thread()
                self._send("feed", number, None)
        except BaseException as error:
            failures.append(error.with_traceback(None))
            with suppress(OmniError):
                self._send("stop", number)

    def _read_heartbeats(self) -> None:
        timeout = self._setup.config.supervision.heartbeat_timeout
        interval = min(_HEARTBEAT_SECONDS, timeout / _HEARTBEATS_PER_TIMEOUT)
        with suppress(StageError), self._noticing_death():
            self._fetch_heartbeat(0)
            while True:
                self._fetch_heartbeat(interval)

    def _fetch_heartbeat(self, delay: float) -> None:
        heartbeat, warnings = fetch(self._send("heartbeat", delay), self._check_alive, delay)
        _log_all(warnings)
        if isinstance(heartbeat, Heartbeat):
            self._heartbeat = heartbeat
        else:
            self._note_death(str(heartbeat))

    def _with_files(self, request: Request) -> Request:
        return with_files_attached(request, self._setup.config, self._is_on_drivers_node)

    def _send(self, method: str, *arguments: object) -> Any:
        """Calls a method of the actor, and returns a reference to its result."""
        actor = self._actor
        self._check_alive()
        with calling_ray:
            return getattr(actor, method).remote(*arguments)

    def _ask(self, method: str, *arguments: object) -> Any:
        """Calls a method of the actor, and waits for its result."""
        return fetch(self._send(method, *arguments), self._check_alive)

    def _check_alive(self) -> None:
        if self._cause_of_death:
            raise StageError(self._cause_of_death)

    def _note_death(self, cause: str) -> None:
        self._cause_of_death = self._cause_of_death or cause

    @contextmanager
    def _noticing_death(self) -> Iterator[None]:
        """Turns an error of Ray's into a `StageError` that says how the actor was lost."""
        try:
            yield
        except (ray.exceptions.RayError, DisconnectedError) as error:
            where = f" on {self.node['address']}" if self.node else ""
            self._note_death(f"its Ray actor{where} was lost ({_short_cause(error)})")
            raise StageError(self._cause_of_death) from None


def _short_cause(error: Exception) -> str:
    """Returns the cause from Ray's long account of an error, which has it on its last line."""
    last_line = str(error).strip().rpartition("\n")[2]
    summary, _, detail = last_line.partition(" Worker exit detail: ")
    cause = detail or summary
    for general_advice in (" Some common causes", " The task"):
        cause = cause.partition(general_advice)[0]
    return cause[:_LONGEST_CAUSE].rstrip(". ")


def _log_all(records: list[logging.LogRecord]) -> None:
    for record in records:
        logging.getLogger(record.name).handle(record)


def _pack_request(request: Request | ExecutorTask | None) -> Packed:
    try:
        return pack(request)
    except NotDataError as error:
        raise InputError(
            f"This request cannot be sent to a worker on Ray ({error}). Give a path or "
            "bytes in place of a file, and no function."
        ) from error
