"""Keeps a replica's ranks on the same batch and the same step. Only the first hears requests."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum

import torch

from omni_core.api import Chunk, Cores, InputError, Progress, Request
from omni_core.config.private_log import describe_error
from omni_core.mesh.rank_group import all_gather
from omni_core.mesh.serialization import NotDataError, encode
from omni_core.mesh.world import Mesh
from omni_core.plugin.errors import summarize
from omni_core.stages.diffusion.batching import AllLeftError, Batch, BatchMember

OUT_OF_STEP = "it fell out of step with the other ranks"


class _State(IntEnum):
    STEPPING = 0
    CANCELLED = 1
    DONE = 2
    FAILED = 3


class _OverError(BaseException):
    """Unwinds a rank's pipeline. All the ranks know by then that the batch has ended."""


class Lockstep:
    def __init__(
        self,
        ranks: Mesh,
        serve: Callable[[Batch], None],
        patience: float,
        recover: Callable[[], object] = bool,
    ) -> None:
        """A rank that has failed waits `patience` seconds for the others to learn of it. Then all
        call `recover`."""
        self.death: str | None = None
        """Set once the ranks cannot be brought back into step."""
        self._ranks, self._serve, self._patience = ranks, serve, timedelta(seconds=patience)
        self._recover = recover

    def follow(self) -> None:
        while not self.death:
            with torch.no_grad(), suppress(BaseException):  # The first rank reports it.
                self.serve(None)

    def serve(self, batch: Batch | None) -> None:
        """The first rank gives the batch, and the others wait for it."""
        if self.death:
            raise RuntimeError(self.death)
        for member in batch.members if batch else ():
            _check_sendable(member.request)  # Before any other rank is involved.
        control, failure = self._ranks.control, None
        states: list[_State] = []

        def step(is_cancelled: bool) -> None:
            try:
                states[:] = self._meet(_State.CANCELLED if is_cancelled else _State.STEPPING)
            except Exception as error:
                self._die(error)
                raise _OverError from None
            if any(states) or self.death:
                raise _OverError

        try:
            requests = control.told_by(0, [own.request for own in batch.members] if batch else [])
            batch = batch or Batch(
                [BatchMember(own, _unheard, None, 1) for own in requests], Cores()
            )
            self._serve(_InStep(batch, step))
        except _OverError:
            pass
        except BaseException as error:
            failure = error
            for own in filter(None, (error, error.__cause__)):  # A retry may need their memory.
                traceback.clear_frames(own.__traceback__)
        try:
            if not (any(states) or self.death):
                states = self._meet(_State.FAILED if failure else _State.DONE)
            told = (isinstance(failure, InputError), summarize(failure)) if failure else None
            failures = control.each(told) if _State.FAILED in states else []
        except Exception as error:
            self._die(failure or error)
            raise RuntimeError(self.death) from failure
        for rank, (is_refusal, message) in ((n, own) for n, own in enumerate(failures) if own):
            kind = InputError if is_refusal else RuntimeError
            failure = failure or kind(f"On rank {rank}: {message}")
        if self.death:
            if failure:  # It says more than the counts do.
                self._die(failure)
            raise RuntimeError(self.death) from failure
        if failure:
            self._recover()
            raise failure
        if _State.CANCELLED in states:
            raise AllLeftError
        if _State.STEPPING in states:
            raise RuntimeError("The ranks took different numbers of steps.")

    def _die(self, cause: BaseException) -> None:
        self.death = f"{OUT_OF_STEP} ({describe_error(cause)})"

    def _meet(self, state: _State) -> list[_State]:
        control, teams = self._ranks.control, self._ranks.teams
        own = torch.tensor([[state, *(team.calls for team in teams)]])
        found = own.new_empty(control.size, own.shape[1])
        # The others may be inside a collective that this rank will never make. So meetings alone
        # use the default group, where that one cannot be taken for this.
        work = all_gather(found, own, async_op=True)
        work.wait(self._patience) if state is _State.FAILED else work.wait()
        for column, team in enumerate(teams, 1):
            if (found[list(team.members), column] != team.calls).any():
                self._die(RuntimeError("they made different collective calls"))
        return [_State(value) for value in found[:, 0].tolist()]


def _check_sendable(request: Request) -> None:
    try:
        encode(request, apart_from=0)
    except NotDataError as error:
        raise InputError(
            f"This request cannot be sent to the other ranks: {error}. Leave it out, or run the "
            "stage on one rank."
        ) from None


def _unheard(chunk: Chunk) -> None:
    pass


class _InStep(Batch):
    """The ranks meet once a step. How often they pause while decoding may differ."""

    def __init__(self, batch: Batch, step: Callable[[bool], None]) -> None:
        self.members, self._batch, self._step = batch.members, batch, step
        self._latest: Chunk | None = None
        self._is_cancelled = False

    def send(self, chunk: Chunk, to: BatchMember | None = None) -> None:
        try:
            self._batch.send(chunk, to)
        except AllLeftError:
            self._is_cancelled = True
        if isinstance(chunk, Progress) and chunk != self._latest:
            self._latest = chunk
            self._step(self._is_cancelled)
