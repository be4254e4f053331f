"""Runs a replica that has several ranks, each in a process of its own."""

import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from omni_core.api import Chunk, InputError, OmniError, Request
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.parallel import RankAssignment
from omni_core.integrations.explain import KernelReport
from omni_core.runtime.executors.base import (
    Executor,
    ExecutorTask,
    Heartbeat,
    ReplicaLostError,
    StageError,
    StageInfo,
    TaskOutput,
)
from omni_core.runtime.threads import submit_to_new_thread

_OTHER_FAILURES_SECONDS = 2


class RanksExecutor(Executor):
    """A RanksExecutor sends requests to its first rank. The loss of any rank is the replica's."""

    def __init__(
        self,
        config: StageConfig,
        make_rank: Callable[[StageConfig, int], Executor],
        host: str | None = None,
    ) -> None:
        """`host` is this machine's address for ranks on others. Without it they meet in a file."""
        self.ranks: list[Executor] = []
        self._cleanup = ExitStack()
        self._heartbeat_number = 0
        self._rank_heartbeat_numbers = [0] * config.parallel.size
        self._cause_of_death: str | None = None
        try:
            rendezvous = self._tcp_rendezvous(host) if host else self._file_rendezvous()
            for rank in range(config.parallel.size):
                assignment = RankAssignment(rank=rank, rendezvous=rendezvous)
                self.ranks.append(make_rank(replace(config, rank_assignment=assignment), rank))
        except BaseException:
            self.close()
            raise
        self.pid = self.ranks[0].pid

    def start(self) -> StageInfo:
        starts = [submit_to_new_thread(rank.start, "omni-start") for rank in self.ranks]
        ended_first = wait(starts, return_when=FIRST_EXCEPTION).done
        ended = [*ended_first, *wait(starts, _OTHER_FAILURES_SECONDS).done]
        # One rank's failure makes the others lose their connections. So a refusal is the likeliest
        # cause, and after that whatever came first.
        ended.sort(key=lambda start: not isinstance(start.exception(), InputError))
        for start in ended:
            try:
                start.result()
            except StageError as error:
                raise StageError(f"on rank {starts.index(start)}, {error}") from error
        dtypes = {str(start.result().effective.get("dtype")) for start in starts}
        if len(dtypes) > 1:  # They would misread each other's tensors.
            raise InputError(
                f"The ranks' devices default to {' and '.join(sorted(dtypes))}. Give the stage a "
                "`dtype`, or devices of one kind."
            )
        self.pid = self.ranks[0].pid
        return starts[0].result()

    def check(self, request: Request) -> None:
        self.ranks[0].check(request)

    def run(self, task: ExecutorTask, upstream: Iterator[Chunk] | None, emit: TaskOutput) -> None:
        try:
            self.ranks[0].run(task, upstream, emit)
        except ReplicaLostError as error:
            # To wait for the next heartbeat would cost this request its retry, and fail the next.
            self._cause_of_death = self._cause_of_death or str(error)
            raise

    def heartbeat(self) -> Heartbeat:
        """Returns a heartbeat whose number rises once every rank's has."""
        numbers = []
        retired_kernels: dict[str, str] = {}
        deaths = []
        for rank, executor in enumerate(self.ranks):
            try:
                heartbeat = executor.heartbeat()
            except StageError as death:
                deaths.append(f"on rank {rank}, {death}")
            else:
                numbers.append(heartbeat.number)
                retired_kernels |= heartbeat.retired_kernels
        if deaths or self._cause_of_death:
            raise StageError("; ".join(deaths) or self._cause_of_death)
        if all(new != old for new, old in zip(numbers, self._rank_heartbeat_numbers, strict=True)):
            self._rank_heartbeat_numbers = numbers
            self._heartbeat_number += 1
        return Heartbeat(self._heartbeat_number, retired_kernels)

    def kernel_reports(self) -> list[KernelReport]:
        return [report for rank in self.ranks for report in rank.kernel_reports()]

    def sleep(self) -> int:
        """Has the ranks sleep in turn, so that each sees what the others have left of the host.

        The first goes first, since the others may be in a step for as long as it is.
        """
        return sum(rank.sleep() for rank in self.ranks)

    def wake(self) -> None:
        wakes = [submit_to_new_thread(rank.wake, "omni-wake") for rank in self.ranks]
        errors = [wake.exception() for wake in wakes]
        failure = next(filter(None, errors), None)
        if failure is None:
            return
        try:
            for rank, error in zip(self.ranks, errors, strict=True):
                if error is None:
                    rank.sleep()
        except OmniError as error:
            self._cause_of_death = f"only some of its ranks woke ({error})"
        raise failure

    def close(self, hung: bool = False) -> None:
        with self._cleanup.pop_all():
            # They close together, since one may be waiting for another.
            closers = [partial(rank.close, hung) for rank in self.ranks]
            wait([submit_to_new_thread(close, "omni-close") for close in closers])

    def _file_rendezvous(self) -> str:
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="omni-ranks-"))
        return f"file://{folder}/store"

    def _tcp_rendezvous(self, host: str) -> str:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        listener = socket.create_server((host, 0))  # The store itself would take every interface.
        port = listener.getsockname()[1]
        store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        # The store has no `close`. It ends with its last reference, which this list holds.
        self._cleanup.callback([store].clear)
        return f"tcp://{host}:{port}"
