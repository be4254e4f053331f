"""Puts a pipeline's stages to sleep, which frees their devices, and wakes them again."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from omni_core.api import InputError
from omni_core.plugin.errors import summarize
from omni_core.runtime.executors.base import StillBusyError, WakeError
from omni_core.runtime.pool import Pool
from omni_core.runtime.sleep_gate import SleepState
from omni_core.runtime.supervisor import Supervisor
from omni_core.runtime.threads import submit_to_new_thread

log = logging.getLogger("omni_core")

DEFAULT_LEVEL = 2
DEFAULT_TIMEOUT = 30.0
MAX_TIMEOUT = 86400

_ROSTER_POLL_SECONDS = 0.001

StageIds = Sequence[int] | None


@dataclass(frozen=True, kw_only=True)
class SleepAck:
    """A SleepAck says that one stage has gone to sleep, or has woken. The names are vLLM-Omni's."""

    task_id: str
    """It is the same for all the stages of one call."""
    stage_id: int
    freed_bytes: int = 0
    """How much of its devices' memory came free. It is 0 where that cannot be measured."""
    metadata: Mapping[str, Any]
    """The `level` that the stage sleeps at, or slept at, and the `seconds` that the change took."""
    status: str = "SUCCESS"
    rank: int = 0
    error_msg: None = None


class SleepControl:
    """SleepControl carries out calls to sleep and wake, one at a time and in order.

    Each runs on a thread of its own, so a caller that leaves cannot leave a stage half asleep.
    """

    def __init__(
        self,
        pools: Mapping[int, Pool],
        supervisors_of: Callable[[Pool], Sequence[Supervisor]],
        check_open: Callable[[], None],
        forget_requests: Callable[[], None],
    ) -> None:
        """`forget_requests` drops the ended requests, whose errors may hold on to a model."""
        self._pools = pools
        self._supervisors_of = supervisors_of
        self._check_open = check_open
        self._forget_requests = forget_requests
        self._latest_call: Future[list[SleepAck]] | None = None
        self._lock = threading.Lock()

    def sleep(self, stage_ids: StageIds, level: int, timeout: float) -> Future[list[SleepAck]]:
        """Starts what `Omni.sleep` does."""
        if type(level) is not int or level not in (1, 2):
            raise InputError(
                f"There is no sleep `level` {level!r:.40}. Give 1 to keep the weights on the host, "
                "or 2 to free everything."
            )
        if not (isinstance(timeout, Real) and 0 <= timeout <= MAX_TIMEOUT):
            raise InputError(f"`timeout` must be a number of seconds, from 0 to {MAX_TIMEOUT}.")
        return self._in_turn(partial(self._sleep, self.pools_named(stage_ids), level, timeout))

    def wake_up(self, stage_ids: StageIds) -> Future[list[SleepAck]]:
        """Starts what `Omni.wake_up` does."""
        return self._in_turn(partial(self._wake_up, self.pools_named(stage_ids)))

    def pools_named(self, stage_ids: StageIds) -> list[Pool]:
        """Returns the stages with these ids, or all for None, in the order in which they start."""
        if stage_ids is None:
            return list(self._pools.values())
        if not isinstance(stage_ids, Sequence) or any(type(each) is not int for each in stage_ids):
            raise InputError("`stage_ids` must be a list of stages' ids, such as [0].")
        for stage_id in stage_ids:
            if stage_id not in self._pools:
                known = ", ".join(map(str, self._pools))
                raise InputError(f"There is no stage {stage_id!s:.40}. Choose from: {known}.")
        return [pool for stage_id, pool in self._pools.items() if stage_id in stage_ids]

    def _in_turn(self, work: Callable[[], list[SleepAck]]) -> Future[list[SleepAck]]:
        def run_after(earlier: list[Future[list[SleepAck]]]) -> list[SleepAck]:
            wait(earlier)
            self._check_open()
            try:
                return work()
            finally:
                self._check_open()  # If it was closed meanwhile, that is the cause of any error.

        self._check_open()
        with self._lock:
            earlier = [self._latest_call] if self._latest_call else []
            self._latest_call = submit_to_new_thread(partial(run_after, earlier), "omni-sleep")
            return self._latest_call

    def _sleep(self, pools: list[Pool], level: int, timeout: float) -> list[SleepAck]:
        _drain([pool for pool in pools if pool.gate.is_awake], timeout)
        self._forget_requests()
        task_id = str(uuid.uuid4())
        acks = []
        for pool in pools:
            started = time.perf_counter()
            freed = sum(supervisor.sleep(level) for supervisor in self._supervisors_of(pool))
            pool.record_success()  # Whatever failed before, it starts afresh when it wakes.
            pool.gate.state = SleepState.ASLEEP
            reached = self._level_of(pool)
            log.info("%s is asleep, at level %d.", pool.title, reached)
            acks.append(_ack(task_id, pool, reached, started, freed))
        return acks

    def _wake_up(self, pools: list[Pool]) -> list[SleepAck]:
        task_id = str(uuid.uuid4())
        acks = []
        for pool in pools:
            if not pool.gate.is_awake:
                started = time.perf_counter()
                level = self._wake_stage(pool)
                log.info("%s is awake.", pool.title)
                acks.append(_ack(task_id, pool, level, started))
        return acks

    def _wake_stage(self, pool: Pool) -> int:
        """Wakes all of a stage's replicas or else none, and returns the level that it slept at."""
        supervisors = self._supervisors_of(pool)
        level = self._level_of(pool)
        pool.gate.state = SleepState.WAKING
        cause = _wake_replicas(pool, supervisors)
        if cause is None:
            self._wait_for_roster(pool, supervisors)
            pool.gate.state = SleepState.AWAKE
            return level
        for supervisor in supervisors:
            supervisor.sleep(level)
        pool.gate.state = SleepState.ASLEEP
        raise WakeError(
            f"{pool.title} could not wake, and is still asleep: {cause}. Free its device's memory, "
            "or mend that cause, and wake it again."
        )

    def _wait_for_roster(self, pool: Pool, supervisors: Sequence[Supervisor]) -> None:
        """Waits until the coordinator has told the pool of the replicas that have woken."""
        while any(each.live_replica not in (None, *pool.live) for each in supervisors):
            self._check_open()
            time.sleep(_ROSTER_POLL_SECONDS)

    def _level_of(self, pool: Pool) -> int:
        return max(supervisor.sleep_level or 0 for supervisor in self._supervisors_of(pool))


def _drain(pools: Sequence[Pool], timeout: float) -> None:
    """Refuses new work, and waits for the rest to end. If it does not, they all stay awake."""
    deadline = time.monotonic() + timeout
    for pool in pools:
        pool.gate.state = SleepState.DRAINING
    for pool in pools:
        if not pool.gate.close_when_drained(deadline - time.monotonic()):
            for each in pools:
                each.gate.state = SleepState.AWAKE
            raise StillBusyError(
                f"{pool.title} still has a request, a job or a live session after {timeout:g} s, "
                "so no stage was put to sleep. Ask again, or give a longer `timeout`."
            )


def _wake_replicas(pool: Pool, supervisors: Sequence[Supervisor]) -> str | None:
    """Returns why a replica did not wake. The error is dropped, since it holds what had loaded."""
    try:
        if pool.config.on_ray:  # There may be hundreds, each with devices of its own.
            wakes = [submit_to_new_thread(each.wake, "omni-start") for each in supervisors]
            wait(wakes)
            for wake in wakes:
                wake.result()
        else:
            for supervisor in supervisors:
                supervisor.wake()
    except BaseException as error:
        return summarize(error).rstrip(".")
    return None


def _ack(task_id: str, pool: Pool, level: int, started: float, freed_bytes: int = 0) -> SleepAck:
    return SleepAck(
        task_id=task_id,
        stage_id=pool.config.stage_id,
        freed_bytes=freed_bytes,
        metadata={"level": level, "seconds": round(time.perf_counter() - started, 3)},
    )
