"""Defines what the runtime asks of the place where a replica runs, and the errors of a stage."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from omni_core.api import Chunk, Emitter, OmniError, Request, Stage
from omni_core.integrations.explain import KernelReport
from omni_core.options.http import HttpRule, http_rules_of

Emit = Callable[[Chunk], None]
ChunkClasses = tuple[type[Chunk], ...]


class CancelledError(Exception):
    """This is raised inside a stage, to stop it."""


class StageError(OmniError):
    """The stage is at fault, not the request. Such errors count towards its circuit breaker."""


class ReplicaLostError(StageError):
    """The request failed, and left its replica unable to serve another."""


class StageUnavailableError(OmniError):
    """The request was refused without being tried, since a stage is down."""


class BusyError(StageUnavailableError):
    """The request was refused without being tried, since a stage's queue is full."""


class StageAsleepError(StageUnavailableError):
    """The request was refused without being tried, since a stage that it needs is asleep."""


class StillBusyError(OmniError):
    """No stage was put to sleep, since work that had been accepted did not end in time."""


class WakeError(OmniError):
    """A stage could not wake, as for lack of memory. It is still asleep, and can be woken later."""


@dataclass(frozen=True, kw_only=True)
class StageInfo:
    """A StageInfo holds what a started `Stage` declares, in a form that can leave its process."""

    makes: type[Chunk]
    takes: ChunkClasses
    streams_input: bool
    options: Collection[str] | None
    concurrency: int
    effective: Mapping[str, Any]
    full_duplex: bool = False
    is_diffusion: bool = False
    transcribes: bool = False
    batches_in_step: bool = False
    survives_fork: bool = False
    reads_own_defaults: bool = False
    http_rules: Mapping[str, HttpRule] | None = None
    """By option, what a client may send for it. None if the stage has no `options_model`."""

    @classmethod
    def of(cls, stage: Stage) -> Self:
        """Reads a stage's declarations."""
        return cls(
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
            http_rules=http_rules_of(stage.options_model),
        )


@dataclass(frozen=True, kw_only=True)
class ChunkRef(Chunk):
    """A ChunkRef stands for a chunk that a connector carries to the stage with the id `to`."""

    to: int
    ticket: object


@dataclass(frozen=True, kw_only=True)
class ExecutorTask:
    """An ExecutorTask is one request for a replica, with the ways that its chunks must go."""

    request: Request
    connector_readers: Mapping[int, ChunkClasses] = field(default_factory=dict)
    """By id, the stages that read its chunks through a connector, and the classes they take."""
    is_checked: bool = True
    """False if the stage was restarting when the request came, and so has yet to check it."""
    emits_chunks: bool = True
    """Whether the caller, or a stage that has no connector, wants the chunks themselves."""
    connector_only: ChunkClasses = ()
    """The classes that go only through connectors, even if `emits_chunks` is true."""


class TaskOutput(Emitter):
    """A TaskOutput is the `emit` that an executor is given for one task."""

    on_stop: Callable[[], object] | None = None
    """An executor may set this, to learn at once that `emit` has begun to raise. It is called from
    any thread, and must not wait."""


class Heartbeat(NamedTuple):
    """A Heartbeat is the latest sign of life from a replica."""

    number: int = 0
    """It rises for as long as the replica lives."""
    retired_kernels: Mapping[str, str] = {}
    """By name, the kernels that failed their first use in its process, and what went wrong."""


class Executor(Protocol):
    """An Executor runs one replica of a stage: in this process, in a worker, or in a Ray actor."""

    pid: int | None

    def start(self) -> StageInfo:
        """Loads the stage, and returns what it declares."""

    def check(self, request: Request) -> None:
        """Raises `InputError` for a request that the stage would not honour."""

    def run(self, task: ExecutorTask, upstream: Iterator[Chunk] | None, emit: TaskOutput) -> None:
        """Serves one request. `upstream` holds the chunks of the stages that it reads."""

    def heartbeat(self) -> Heartbeat:
        """Returns the latest heartbeat without waiting. Raises `StageError` once it has died."""

    def kernel_reports(self) -> Sequence[KernelReport]:
        """Asks each of the replica's ranks for what `explain` shows about it."""

    def sleep(self) -> int:
        """Has the stage leave its device and keep its weights, and returns the bytes that freed.

        If this raises, as it does for a stage that has no such way, the replica must be closed.
        """

    def wake(self) -> None:
        """Undoes `sleep`. If this raises, the replica is still asleep, unless it has died."""

    def close(self, hung: bool = False) -> None:
        """Ends the replica. Any thread may call this, at any time, and more than once.

        If it has `hung`, this does not wait for it to stop in good order.
        """


def raise_if_error(reply: Any) -> Any:
    """Returns another process's reply, or raises it if it is an error."""
    if not isinstance(reply, BaseException):
        return reply
    try:
        raise reply
    finally:
        del reply  # Its traceback holds this frame.
