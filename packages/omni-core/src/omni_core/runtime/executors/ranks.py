"""A replica of several ranks. Requests go to the first, and the loss of any is the replica's."""

import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from omni_core.api import Chunk, InputError, Request
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.parallel import RankAssignment
from omni_core.runtime.executors.base import Emit, Executor, ExecutorTask, StageError, StageInfo
from omni_core.runtime.supervisor import in_background
from omni_core.stages.diffusion.lockstep import OUT_OF_STEP

_GRACE_SECONDS = 2


class RanksExecutor:
    def __init__(
        self,
        config: StageConfig,
        make: Callable[[StageConfig, int], Executor],
        host: str | None = None,
    ) -> None:
        """`host` is this machine's address for ranks on others. Without it they meet in a file."""
        self.ranks: list[Executor] = []
        self._held, self._rounds = ExitStack(), 0
        self._pulses = [0] * config.parallel.size
        self._death = ""
        try:
            rendezvous = self._listen(host) if host else self._file()
            for rank in range(config.parallel.size):
                seat = RankAssignment(rank=rank, rendezvous=rendezvous)
                self.ranks.append(make(replace(config, seat=seat), rank))
        except BaseException:
            self.close()
            raise
        self.pid = self.ranks[0].pid

    def start(self) -> StageInfo:
        starts = [in_background(rank.start, "omni-start") for rank in self.ranks]
        first = wait(starts, return_when="FIRST_EXCEPTION").done
        errors = {own: own.exception() for own in (*first, *wait(starts, _GRACE_SECONDS).done)}
        # One rank's failure makes the others lose their connections.
        for own in sorted(errors, key=lambda own: not isinstance(errors[own], InputError)):
            try:
                own.result()
            except StageError as error:
                raise StageError(f"on rank {starts.index(own)}, {error}") from error
        self.pid = self.ranks[0].pid
        return starts[0].result()

    def check(self, request: Request) -> None:
        self.ranks[0].check(request)

    def run(self, task: ExecutorTask, upstream: Iterator[Chunk] | None, emit: Emit) -> None:
        try:
            self.ranks[0].run(task, upstream, emit)
        except StageError as error:
            # A heartbeat would say so too late: this request could not retry, and the next fail.
            self._death = self._death or "".join(str(error).partition(OUT_OF_STEP)[1:])
            raise

    def pulse(self) -> int:
        pulses, deaths = [], []
        for number, rank in enumerate(self.ranks):
            try:
                pulses.append(rank.pulse())
            except StageError as death:
                deaths.append(f"on rank {number}, {death}")
        if deaths or self._death:
            raise StageError("; ".join(deaths) or self._death)
        if all(new != old for new, old in zip(pulses, self._pulses, strict=True)):
            self._pulses, self._rounds = pulses, self._rounds + 1
        return self._rounds

    def close(self, hung: bool = False) -> None:
        with self._held.pop_all():  # Together, since one may be waiting for another.
            wait([in_background(partial(rank.close, hung), "omni-close") for rank in self.ranks])

    def _file(self) -> str:
        folder = self._held.enter_context(tempfile.TemporaryDirectory(prefix="omni-ranks-"))
        return f"file://{folder}/store"

    def _listen(self, host: str) -> str:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        listener = socket.create_server((host, 0))  # The store itself would take every interface.
        port = listener.getsockname()[1]
        stores = [
            TCPStore(
                host,
                port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        ]
        self._held.callback(stores.clear)
        return f"tcp://{host}:{port}"
