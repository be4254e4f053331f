"""Keeps a replica's ranks on the same batch and the same step. Only the first gets requests.

The ranks meet after each denoising step, and once more when a batch ends. At a meeting each says
what state it is in, and how many collective calls it has made.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import NamedTuple

import torch

from omni_core.api import Chunk, Cores, InputError, Progress, Request
from omni_core.config.private_log import describe_error
from omni_core.internals.out_of_memory import is_out_of_memory
from omni_core.mesh.outcomes import OutOfStepError
from omni_core.mesh.rank_group import all_gather
from omni_core.mesh.serialization import NotDataError, encode
from omni_core.mesh.world import Mesh
from omni_core.plugin.errors import summarize
from omni_core.stages.diffusion.batching import Batch, BatchCancelledError, BatchMember
from omni_core.stages.diffusion.classify_error import free_tensors_of, out_of_memory_error


class _State(IntEnum):
    STEPPING = 0
    CANCELLED = 1
    DONE = 2
    FAILED = 3


class _RankFailure(NamedTuple):
    is_refusal: bool
    is_out_of_memory: bool
    message: str


class _BatchEndedError(BaseException):
    """Unwinds a rank's pipeline. All the ranks know by then that the batch has ended."""


class Lockstep:
    """A Lockstep runs each batch on all ranks, and makes it end on all of them in the same way."""

    def __init__(
        self,
        ranks: Mesh,
        serve: Callable[[Batch], None],
        patience: float,
        recover: Callable[[], object] | None = None,
    ) -> None:
        """A rank that has failed waits `patience` seconds for the others to learn of it.

        Then all of them call `recover`.
        """
        self.cause_of_death: str | None = None
        """Why the ranks cannot be brought back into step, once that is so."""
        self._ranks = ranks
        self._serve = serve
        self._patience = timedelta(seconds=patience)
        self._recover = recover
        self._states: list[_State] = []
        """Each rank's state at this batch's latest meeting."""

    def follow(self) -> None:
        """Runs whatever the first rank runs. Every other rank spends its life here."""
        while not self.cause_of_death:
            with torch.no_grad(), suppress(BaseException):  # The first rank reports any error.
                self.serve(None)

    def serve(self, batch: Batch | None) -> None:
        """Runs one batch. The first rank gives the batch, and the others wait to be sent it."""
        if self.cause_of_death:
            raise OutOfStepError(self.cause_of_death)
        if batch is not None:
            for member in batch.members:
                _check_sendable(member.request)  # Before any other rank is involved.
        self._states = []
        failure = None
        try:
            self._serve(_SynchronizedBatch(self._share(batch), self._meet_after_step))
        except _BatchEndedError:
            pass
        except BaseException as error:
            failure = error
            free_tensors_of(error)  # A retry may need their memory.
        self._conclude(failure)

    def _share(self, batch: Batch | None) -> Batch:
        """Sends the first rank's requests to the others, which discard their own output."""
        if batch is not None:
            requests: list[Request] = [member.request for member in batch.members]
            self._ranks.control.broadcast_value(0, (requests, batch.steps_down))
            return batch
        nothing: tuple[list[Request], bool] = [], False
        requests, steps_down = self._ranks.control.broadcast_value(0, nothing)
        batch = Batch([BatchMember(request, _discard, None, 1) for request in requests], Cores())
        batch.steps_down = steps_down
        return batch

    def _meet_after_step(self, is_cancelled: bool) -> None:
        try:
            self._meet(_State.CANCELLED if is_cancelled else _State.STEPPING)
        except Exception as error:
            self._die(error)
            raise _BatchEndedError from None
        if self._all_know_it_has_ended():
            raise _BatchEndedError

    def _all_know_it_has_ended(self) -> bool:
        return bool(self.cause_of_death) or any(
            state is not _State.STEPPING for state in self._states
        )

    def _conclude(self, failure: BaseException | None) -> None:
        """Agrees with the other ranks on how the batch ended, and raises unless it succeeded."""
        try:
            if not self._all_know_it_has_ended():
                self._meet(_State.FAILED if failure else _State.DONE)
            if _State.FAILED in self._states:
                failure = self._exchange_failures(failure)
        except Exception as error:
            self._die(failure or error)
            raise OutOfStepError(self.cause_of_death) from failure
        if self.cause_of_death:
            if failure:  # It says more than the counts of calls do.
                self._die(failure)
            raise OutOfStepError(self.cause_of_death) from failure
        if failure:
            if self._recover is not None:
                self._recover()
            raise failure
        if _State.CANCELLED in self._states:
            raise BatchCancelledError
        if _State.STEPPING in self._states:
            raise RuntimeError("The ranks took different numbers of steps.")

    def _exchange_failures(self, failure: BaseException | None) -> BaseException | None:
        """Returns this rank's failure, or else that of the first rank that has one."""
        report = None
        if failure:
            report = _RankFailure(
                isinstance(failure, InputError), is_out_of_memory(failure), summarize(failure)
            )
        reports: Sequence[_RankFailure | None] = self._ranks.control.all_gather_values(report)
        if failure:
            return failure
        for rank, report in enumerate(reports):
            if report is not None:
                message = f"On rank {rank}: {report.message}"
                if report.is_out_of_memory:
                    return out_of_memory_error(message, report.is_refusal)
                return InputError(message) if report.is_refusal else RuntimeError(message)
        return None

    def _die(self, cause: BaseException) -> None:
        self.cause_of_death = f"it fell out of step with the other ranks ({describe_error(cause)})"

    def _meet(self, state: _State) -> None:
        groups = self._ranks.groups
        row = torch.tensor([[state, *(group.calls for group in groups)]])
        rows = row.new_empty(self._ranks.control.size, row.shape[1])
        # The others may be inside a collective that this rank will never make. So meetings alone
        # use the default group, where that one cannot be taken for this.
        meeting = all_gather(rows, row, async_op=True)
        if state is _State.FAILED:
            meeting.wait(self._patience)
        else:
            meeting.wait()
        for column, group in enumerate(groups, start=1):
            if (rows[list(group.members), column] != group.calls).any():
                self._die(RuntimeError("they made different collective calls"))
        self._states = [_State(value) for value in rows[:, 0].tolist()]


class _SynchronizedBatch(Batch):
    """Makes the ranks meet once a step. How often they report the same step may differ."""

    def __init__(self, batch: Batch, meet: Callable[[bool], None]) -> None:
        self.members = batch.members
        self.steps_down = batch.steps_down
        self._batch = batch
        self._meet = meet
        self._latest_progress: Progress | None = None
        self._is_cancelled = False

    def send(self, chunk: Chunk, to: BatchMember | None = None) -> None:
        try:
            self._batch.send(chunk, to)
        except BatchCancelledError:
            self._is_cancelled = True
        if isinstance(chunk, Progress) and chunk != self._latest_progress:
            self._latest_progress = chunk
            self._meet(self._is_cancelled)


def _check_sendable(request: Request) -> None:
    try:
        encode(request, apart_from=0)
    except NotDataError as error:
        raise InputError(
            f"This request cannot be sent to the other ranks: {error}. Leave it out, or run the "
            "stage on one rank."
        ) from None


def _discard(chunk: Chunk) -> None:
    pass
