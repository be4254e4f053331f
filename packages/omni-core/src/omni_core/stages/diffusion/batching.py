"""Describes the requests that run in one call of a pipeline, and delivers their chunks."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from omni_core.api import Chunk, Cores, Notice, Progress, Request
from omni_core.kernels.thread_state import ThreadState
from omni_core.stages.diffusion.denoiser_calls import DenoiserCall


@dataclass(frozen=True, kw_only=True)
class JoinTerms:
    """JoinTerms say which batches a request may run beside, taking turns between steps."""

    key: object
    """It is equal for requests that need the model in the same state."""
    steps: float
    """How many steps it is expected to take. It is infinite if that is unknown."""
    capacity: Callable[[], int]
    """Returns how many samples a call of the denoiser may have, if it serves several batches."""


class Company(Protocol):
    """A Company is how one batch sees the others that run beside it."""

    def pause(self, call: DenoiserCall | None = None) -> None:
        """Lets the others take their steps. One of them may make this call on its behalf."""

    def is_alone(self) -> bool:
        """Returns whether no other batch is under way."""


@dataclass(eq=False)
class BatchMember:
    """A BatchMember is one request that waits for a batch, or runs in one."""

    request: Request
    emit: Callable[[Chunk], None]
    batch_key: object
    """It is equal for requests that can share a batch, and None for one that runs alone."""
    max_samples: int
    """How many samples a batch of such requests may have."""
    join_terms: JoinTerms | None = None
    """None if no other batch may be under way while it runs."""
    thread_state: ThreadState = field(default_factory=ThreadState.here)
    error: BaseException | None = None
    done: threading.Event = field(default_factory=threading.Event)
    sent: set[object] = field(default_factory=set)
    """A key for each chunk that it has been sent, which a second attempt must not send again."""
    progress: Progress = field(default_factory=lambda: Progress(step=0, total=0))
    """The latest that it has been sent."""
    has_stepped_down: bool = False
    """Whether its request has lowered the plan, which it may do only once."""


class BatchCancelledError(BaseException):
    """Every request in the batch has been cancelled, so the pipeline should stop."""


class Batch:
    """A Batch holds the requests that run together, and delivers their chunks."""

    steps_down = False
    """Whether it has run out of memory, and is to run again under a thriftier plan."""
    company: Company | None = None
    """The batches beside it, or None if it may have none."""

    def __init__(self, members: Sequence[BatchMember], cores: Cores) -> None:
        self.members = members
        self._cores = cores
        self._counts: Counter[object] = Counter()

    def send(self, chunk: Chunk, to: BatchMember | None = None) -> None:
        """Sends a chunk to one member, or to all. Raises `BatchCancelledError` if none is left."""
        with self._cores.aside():
            for member in self.members if to is None else [to]:
                key = self._key_of(chunk, member)
                if member.error is not None or key in member.sent:
                    continue
                if isinstance(chunk, Progress):
                    member.progress = chunk
                if self._emit(member, chunk) and type(chunk) not in (Chunk, Progress):
                    member.sent.add(key)
        if all(member.error for member in self.members):
            raise BatchCancelledError

    def pause(self, call: DenoiserCall | None = None) -> None:
        """Lets any other batches take their steps, and raises if it was cancelled meanwhile."""
        if self.company is not None:
            self.company.pause(call)
            self.send(Chunk())

    def is_alone(self) -> bool:
        """Returns whether no other batch is under way."""
        return self.company is None or self.company.is_alone()

    def _key_of(self, chunk: Chunk, member: BatchMember) -> object:
        """Returns what identifies a chunk in any attempt. A sample may have several of one kind."""
        if isinstance(chunk, Notice):
            return chunk
        kind = type(chunk), getattr(chunk, "sample", 0)
        self._counts[member, kind] += 1
        return kind, self._counts[member, kind]

    def _emit(self, member: BatchMember, chunk: Chunk) -> bool:
        """Returns whether the member took the chunk. If not, it has left the batch."""
        try:
            member.emit(chunk)
        except BaseException as error:
            member.error = error
            # The last to leave waits for the batch's end.
            if not all(other.error for other in self.members):
                member.done.set()
            return False
        return True


def samples_in(members: Sequence[BatchMember]) -> int:
    """Returns how many samples these requests ask for in all."""
    return sum(member.request.n for member in members)
