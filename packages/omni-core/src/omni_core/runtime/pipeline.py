"""A running deployment: starts its stages, takes calls, and has one way to end."""

import atexit
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import as_completed, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from omni_core.api import InputError, OmniError, Request
from omni_core.config.deploy.resolved import Deployment, StageConfig, Supervision
from omni_core.config.deploy.stage_settings import CORE
from omni_core.plugin import Backend
from omni_core.runtime.coordinator import Coordinator
from omni_core.runtime.executors.base import StageError
from omni_core.runtime.executors.factory import Executors
from omni_core.runtime.graph import StageTask, check_edges, default_seeds, stage_tasks
from omni_core.runtime.pool import Pool
from omni_core.runtime.preflight import start_obstacles
from omni_core.runtime.replica import Replica
from omni_core.runtime.request_group import PipelineRun, RequestGroup
from omni_core.runtime.supervisor import Supervisor, in_background

log = logging.getLogger("omni_core")

CLOSED = "This Omni is closed. Create a new one."


class Pipeline:
    def __init__(
        self,
        deployment: Deployment,
        backend: Backend,
        expected: Request | None = None,
        served: bool = False,
    ) -> None:
        """A lone stage plans its memory for the expected request."""
        for obstacle in start_obstacles(deployment):
            raise InputError(obstacle)
        self.deployment, stages = deployment, deployment.stages
        alone = len(stages) == 1 and not served
        self.pools = {stage.stage_id: Pool(stage, _limits(stage, alone)) for stage in stages}
        self.supervisors: list[Supervisor] = []
        self._expected = expected if len(stages) == 1 else None
        self._held = ExitStack()
        self._calls: set[RequestGroup] = set()
        self._lock, self._closed = threading.RLock(), False
        self._pid = os.getpid()
        atexit.register(self.close)
        try:
            self._start(backend)
        except BaseException:
            self.close()
            raise

    def prepare(
        self, requests: Sequence[Request], seed: int | None, through: Sequence[int] | None = None
    ) -> tuple[int, list[PipelineRun]]:
        """Checks them all, and seeds them. Through several stages, each sample goes by itself.

        `through` names the only stages that they pass.
        """
        self.check_open()
        pools = self.pools if through is None else {own: self.pools[own] for own in through}
        stated = default_seeds(pools) if seed is None else {}
        seed = next(iter(stated.values()), secrets.randbelow(2**31)) if seed is None else seed

        def for_sample(leg: StageTask, sample: int, n: int, is_checked: bool) -> StageTask:
            own = replace(leg.task.request, n=n, seed=stated.get(leg.pool, seed) + sample)
            return replace(leg, task=replace(leg.task, request=own, is_checked=is_checked))

        jobs = []
        for position, request in enumerate(requests):
            legs = stage_tasks(pools, request)
            checked = [(leg, self._check(leg)) for leg in legs]
            passes, n = (request.n, 1) if len(legs) > 1 else (1, request.n)
            for i in range(passes):
                jobs.append(
                    PipelineRun(position, i, [for_sample(leg, i, n, ok) for leg, ok in checked])
                )
        return seed, jobs

    def call(self, jobs: Sequence[PipelineRun]) -> RequestGroup:
        """It must be started, or stopped."""
        call = RequestGroup(jobs, self.deployment.async_chunk, self._is_crowded)
        with self._lock:
            self.check_open()
            self._calls = {call, *(own for own in self._calls if not own.ended.is_set())}
        return call

    def stop_calls(self, error: OmniError) -> None:
        for call in self._calls:
            call.stop(error)

    def status(self) -> dict[str, Any]:
        stages = [self._status(pool) for pool in self.pools.values()]
        healthy = not self._closed and all(stage["healthy"] for stage in stages)
        return {"healthy": healthy, "platform": self.deployment.platform, "stages": stages}

    def check_open(self) -> None:
        if self._closed:
            raise OmniError(CLOSED)
        if os.getpid() != self._pid and not all(
            pool.config.in_process and pool.info.survives_fork for pool in self.pools.values()
        ):
            raise OmniError("This Omni belongs to the process that was forked. Create one here.")

    def close(self) -> None:
        """For every ending: a failed start, `close`, garbage collection and the process's exit."""
        if os.getpid() != self._pid:  # The workers and the calls are the parent's.
            self._closed = True
            return
        with self._lock:
            self._closed, held = True, self._held.pop_all()
        atexit.unregister(self.close)
        with held:
            self.stop_calls(OmniError(CLOSED))
            for supervisor in self.supervisors:
                if not supervisor.pool.config.in_process:
                    supervisor.close()
            for call in self._calls:
                call.ended.wait()  # A step at most, or until the stage is found to have hung.

    def _check(self, leg: StageTask) -> bool:
        """False if it must wait until the stage has started again."""
        if (replica := leg.pool.least_loaded()) is None:
            return False
        check = partial(replica.executor.check, leg.task.request)
        try:
            with replica.working():
                # An actor's check ends when the actor is closed.
                if leg.pool.config.on_ray or not math.isfinite(leg.pool.limits.step_timeout):
                    check()
                else:
                    checking = in_background(check, "omni-check")
                    while not wait([checking], 0.05).done:
                        if replica.over.is_set():
                            raise StageError("it has been closed")
                    checking.result()
        except StageError as error:
            replica.tick(0)
            self.check_open()
            if replica.loss and leg.pool.config.on_ray and not replica.has_stalled:
                return False
            raise StageError(f"{leg.pool.title} failed: {replica.loss or error}") from error
        return True

    def _start(self, backend: Backend) -> None:
        stages = self.deployment.stages
        executors = Executors(self.deployment, backend, self._expected, self._held)
        atexit.unregister(self.close)
        atexit.register(self.close)  # The last runs first, and Ray has just registered its own.
        coordinator = Coordinator(self._publish)
        self._held.callback(coordinator.close)
        for stage in stages:
            if stage.not_applying:
                names = ", ".join(stage.not_applying)
                log.warning("Stage %d: its engine has no use for %s.", stage.stage_id, names)
            for index in range(len(stage.replicas)):
                make = partial(executors.make, stage, index)
                own = Supervisor(self.pools[stage.stage_id], index, make, coordinator)
                self.supervisors.append(own)
                self._held.callback(own.close)
                own.launch()
        for stage in stages:
            own_stage = [own for own in self.supervisors if own.pool.config is stage]
            if stage.on_ray:  # There may be hundreds, each with devices of its own.
                starts = [
                    in_background(partial(own.start, True), "omni-start") for own in own_stage
                ]
                for start in as_completed(starts):
                    start.result()
            else:  # Loading on the caller's own thread lets Ctrl-C stop it.
                for own in own_stage:
                    own.start(not stage.in_process or _was_given(stage, "stage_init_timeout"))
        check_edges(self.pools)
        while any(len(p.live) < len(p.config.replicas) for p in self.pools.values()):
            if any(own.replica and own.replica.loss for own in self.supervisors):
                break
            time.sleep(0.001)  # The roster is on its way.

    def _publish(self, roster: Sequence[Replica]) -> None:
        for stage_id, pool in self.pools.items():
            pool.publish([replica for replica in roster if replica.stage_id == stage_id])

    def _is_crowded(self) -> bool:
        return sum(not call.ended.is_set() for call in self._calls) > 1

    def _status(self, pool: Pool) -> dict[str, Any]:
        replicas = []
        for own in (supervisor for supervisor in self.supervisors if supervisor.pool is pool):
            replica = own.replica if own.replica and not own.replica.loss else None
            state = "down" if own.index in pool.given_up else "ready" if replica else "starting"
            replicas.append(
                {
                    "state": "down" if self._closed else state,
                    "pid": replica and replica.executor.pid,
                    "devices": list(pool.config.replicas[own.index]),
                    "load": replica.load if replica else 0,
                    "restarts": own.restarts,
                }
            )
            if pool.config.on_ray:
                first = replica and getattr(replica.executor, "ranks", [replica.executor])[0]
                replicas[-1]["node"] = getattr(first, "node", None)
        return {
            "stage_id": pool.config.stage_id,
            "kind": pool.config.kind,
            "model": pool.config.model,
            "platform": pool.config.platform,
            "healthy": not self._closed and bool(pool.live) and not pool.refusal(),
            "requests": pool.admitted,
            "replicas": replicas,
            "effective": dict(pool.info.effective),
        }


def _limits(stage: StageConfig, alone: bool) -> Supervision:
    """A lone model in its user's own process has only the limits that were asked for."""
    names = ("step_timeout", "breaker_failures", "max_queued_requests")
    lifted: dict[str, Any] = {name: math.inf for name in names if not _was_given(stage, name)}
    return replace(stage.supervision, **lifted) if alone and stage.in_process else stage.supervision


def _was_given(stage: StageConfig, name: str) -> bool:
    return stage.sources.get(name, CORE) != CORE
