"""What the runtime asks of the place where a replica runs."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from omni_core.api import Chunk, OmniError, Request

Emit = Callable[[Chunk], None]
Kinds = tuple[type[Chunk], ...]


class CancelledError(Exception):
    """Raised inside a stage, to stop it."""


class StageError(OmniError):
    """The stage is at fault, not the request."""


class UnavailableError(OmniError):
    """Refused without being tried."""


class BusyError(UnavailableError):
    pass


@dataclass(frozen=True, kw_only=True)
class StageInfo:
    """What a started stage declares."""

    makes: type[Chunk]
    takes: Kinds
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


@dataclass(frozen=True, kw_only=True)
class ChunkRef(Chunk):
    """Stands for a chunk that a connector carries."""

    to: int
    ticket: object


@dataclass(frozen=True, kw_only=True)
class ExecutorTask:
    request: Request
    parcels: Mapping[int, Kinds] = field(default_factory=dict)
    """The stages that read it through a connector of their own, and what they take."""
    is_checked: bool = True
    plain: bool = True
    """Whether any reader wants the chunks themselves."""
    private: Kinds = ()
    """Kinds that only those stages want, even so."""


class Executor(Protocol):
    pid: int | None

    def start(self) -> StageInfo: ...

    def check(self, request: Request) -> None: ...

    def run(self, task: ExecutorTask, upstream: Iterator[Chunk] | None, emit: Emit) -> None: ...

    def pulse(self) -> int:
        """A number that rises while it lives. Raises `StageError` once it has died."""

    def close(self, hung: bool = False) -> None:
        """Any thread may call it, at any time, more than once."""
