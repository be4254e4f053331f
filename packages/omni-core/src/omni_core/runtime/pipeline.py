"""Runs a deployment: starts its stages, takes requests, and has one way to end."""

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
from pathlib import Path
from typing import Any

from omni_core.api import InputError, OmniError, Request, Stage
from omni_core.api.cores import release_thread_pool
from omni_core.config.deploy.resolved import Deployment, StageConfig, Supervision
from omni_core.kernels.platforms import open_platform
from omni_core.kernels.selection import Selector
from omni_core.options.checks import clean_options, text, whole_number
from omni_core.options.request import MAX_SAMPLES, MAX_SEED
from omni_core.plugin import Backend
from omni_core.runtime import threads
from omni_core.runtime.coordinator import Coordinator
from omni_core.runtime.executors.base import StageError
from omni_core.runtime.executors.factory import ExecutorFactory
from omni_core.runtime.executors.local import LocalExecutor
from omni_core.runtime.graph import PipelineRun, StageTask, check_edges, default_seeds, stage_tasks
from omni_core.runtime.input_files import deployment_files, input_files
from omni_core.runtime.pool import Pool
from omni_core.runtime.preflight import start_obstacles
from omni_core.runtime.replica import Replica
from omni_core.runtime.reports import stage_status
from omni_core.runtime.request_group import RequestGroup
from omni_core.runtime.several_inputs import split_inputs
from omni_core.runtime.sleep import SleepControl
from omni_core.runtime.sleep_gate import Hold
from omni_core.runtime.stage_errors import name_stage_in
from omni_core.runtime.supervisor import Supervisor

log = logging.getLogger("omni_core")

Prompts = str | Sequence[str] | None

CLOSED = "This Omni is closed. Create a new one."

_RANDOM_SEEDS = 2**31
_CHECK_POLL_SECONDS = 0.05
_ROSTER_POLL_SECONDS = 0.001


class Pipeline:
    """A Pipeline is a running deployment. `Omni`, the command line and the server all drive one."""

    def __init__(
        self,
        deployment: Deployment,
        backend: Backend,
        expected_request: Request | None = None,
        served: bool = False,
        selector: Selector | None = None,
    ) -> None:
        """Starts every stage. A lone stage plans its memory for the expected request.

        `selector` is for a driver that lacks the hardware of `backend`, and so has opened another.
        """
        obstacle = next(iter(start_obstacles(deployment)), None)
        if obstacle is not None:
            raise InputError(obstacle)
        stages = deployment.stages
        is_alone = len(stages) == 1 and not served
        self.deployment = deployment
        self.selector = selector or open_platform(backend.name)
        """The platform that this process has opened."""
        self.pools = {stage.stage_id: Pool(stage, _limits(stage, is_alone)) for stage in stages}
        self.supervisors: list[Supervisor] = []
        self.sleep_control = SleepControl(
            self.pools, self._supervisors_of, self.check_open, self._forget_ended_groups
        )
        self._cleanup = ExitStack()
        self._cleanup.callback(threads.retire_threads)
        self._groups: set[RequestGroup] = set()
        self._lock = threading.RLock()
        self._is_closed = False
        self._pid = os.getpid()
        atexit.register(self.close)
        try:
            self._start(backend, expected_request if len(stages) == 1 else None)
        except BaseException:
            self.close()
            raise
        # Requests may come from other threads, which the workers left by loading would slow.
        release_thread_pool()

    def prepare_prompts(
        self,
        prompt: Prompts,
        input: Any,
        n: int,
        seed: int | None,
        options: dict[str, Any],
        through: Sequence[int] | None = None,
    ) -> tuple[int, list[PipelineRun]]:
        """Checks the arguments of `Omni.generate`, and then does as `prepare` does."""
        prompt_values = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        n = whole_number("n", n, 1, MAX_SAMPLES)
        if seed is not None:
            seed = whole_number("seed", seed, 0, MAX_SEED)
        options = clean_options(options)
        prompts = [None if value is None else text("prompt", value) for value in prompt_values]
        first_stage = self.pools[through[0] if through else next(iter(self.pools))].info
        requests = [
            Request(prompt=each_prompt, input=each_input, n=n, seed=0, options=options)
            for each_input in split_inputs(first_stage, input, prompts)
            for each_prompt in prompts
        ]
        return self.prepare(requests, seed, through)

    def prepare(
        self, requests: Sequence[Request], seed: int | None, through: Sequence[int] | None = None
    ) -> tuple[int, list[PipelineRun]]:
        """Has the stages check every request, and returns the seed and the runs that serve them.

        `through` names the only stages that they pass. Where there are several stages, each sample
        has a run of its own.
        """
        self.check_open()
        pools = self.pools
        if through is not None:
            pools = {stage_id: self.pools[stage_id] for stage_id in through}
        stage_seeds: dict[Pool, int] = {}
        if seed is None:
            stage_seeds = default_seeds(pools)
            seed = next(iter(stage_seeds.values()), secrets.randbelow(_RANDOM_SEEDS))

        runs = []
        for position, request in enumerate(requests):
            tasks = stage_tasks(pools, request)
            with Hold(task.pool.gate for task in tasks):
                tasks = [self._checked(task) for task in tasks]
            samples_per_run = 1 if len(tasks) > 1 else request.n
            for sample in range(0, request.n, samples_per_run):
                seeded = [
                    task.with_samples(samples_per_run, stage_seeds.get(task.pool, seed) + sample)
                    for task in tasks
                ]
                runs.append(PipelineRun(position, sample, seeded))
        return seed, runs

    def create_group(self, runs: Sequence[PipelineRun]) -> RequestGroup:
        """Returns a group for prepared runs. The caller must start it, or else stop it."""
        with self._lock:
            self.check_open()
            group = RequestGroup(runs, self.deployment.async_chunk, self._has_several_groups)
            # The set is replaced and never changed, so that others can read it without the lock.
            self._groups = {group, *(other for other in self._groups if not other.ended.is_set())}
        return group

    def start_serving(self) -> None:
        """Brings back the limits that a lone model goes without, now that others will call it."""
        self.check_open()
        for supervisor in self.supervisors:
            pool = supervisor.pool
            pool.limits = pool.config.supervision
            if supervisor.replica is not None:
                supervisor.replica.limits = pool.limits

    @property
    def is_closed(self) -> bool:
        """Whether it has been closed."""
        return self._is_closed

    def stop_requests(self, error: OmniError) -> None:
        """Ends every request with this error."""
        for group in self._groups:
            group.stop(error)

    def status(self) -> dict[str, Any]:
        """Returns what `Omni.status` does."""
        stages = [
            stage_status(pool, self._supervisors_of(pool), self._is_closed)
            for pool in self.pools.values()
        ]
        is_healthy = not self._is_closed and all(stage["healthy"] for stage in stages)
        return {"healthy": is_healthy, "platform": self.deployment.platform, "stages": stages}

    def local_stages(self) -> dict[int, Stage]:
        """Returns the stages that run in this process, by id."""
        self.check_open()
        stages = {}
        for supervisor in self.supervisors:
            executor = supervisor.executor
            if isinstance(executor, LocalExecutor) and executor.stage is not None:
                stages[supervisor.pool.config.stage_id] = executor.stage
        return stages

    def files_read_for(self, input: Any, options: dict[str, Any]) -> frozenset[Path]:
        """Returns the files that a request reads, so that no result is saved over one of them."""
        return input_files(input, options) | deployment_files(self.deployment)

    def check_open(self) -> None:
        """Raises if it has been closed, or if this process is a fork that cannot use it."""
        if self._is_closed:
            raise OmniError(CLOSED)
        if os.getpid() != self._pid and not all(
            pool.config.in_process and pool.info.survives_fork for pool in self.pools.values()
        ):
            raise OmniError("This Omni belongs to the process that was forked. Create one here.")

    def close(self) -> None:
        """Stops the requests and releases the stages.

        Every ending comes here: a failed start, `close`, garbage collection and the process's exit.
        """
        if os.getpid() != self._pid:  # The workers and the requests are the parent's.
            self._is_closed = True
            return
        with self._lock:
            self._is_closed = True
            cleanup = self._cleanup.pop_all()
        atexit.unregister(self.close)
        with cleanup:
            self.stop_requests(OmniError(CLOSED))
            for supervisor in self.supervisors:
                if not supervisor.pool.config.in_process:
                    supervisor.close()
            for group in self._groups:
                group.ended.wait()  # A step at most, or until the stage is found to have hung.
            self._groups = set()  # A failed one has an error, whose traceback may hold a model.

    def _checked(self, task: StageTask) -> StageTask:
        """Has a replica check the task. While all are restarting, that is left until it runs."""
        pool = task.pool
        replica = pool.least_loaded()
        if replica is None:
            return task.unchecked()
        try:
            _check_on(replica, task)
        except StageError as error:
            replica.tick(0)  # The error may be that it has died.
            self.check_open()
            if replica.loss and pool.config.on_ray and not replica.has_stalled:
                return task.unchecked()
            raise pool.failure(replica.loss or str(error)) from error
        except Exception as error:
            if not isinstance(error, OmniError):
                name_stage_in(error, pool.title)
            raise
        return task

    def _start(self, backend: Backend, expected_request: Request | None) -> None:
        executors = ExecutorFactory(self.deployment, backend, expected_request, self._cleanup)
        atexit.unregister(self.close)
        atexit.register(self.close)  # Again, to run before the handler that Ray has just added.
        coordinator = Coordinator(self._publish)
        self._cleanup.callback(coordinator.close)
        for pool in self.pools.values():
            stage = pool.config
            if stage.not_applying:
                names = ", ".join(stage.not_applying)
                log.warning("Stage %d: its engine has no use for %s.", stage.stage_id, names)
            for index in range(len(stage.replicas)):
                make_executor = partial(executors.make, stage, index)
                supervisor = Supervisor(pool, index, make_executor, coordinator)
                self.supervisors.append(supervisor)
                self._cleanup.callback(supervisor.close)
                supervisor.launch()
        for pool in self.pools.values():
            _start_replicas(pool.config, self._supervisors_of(pool))
        check_edges(self.pools)
        self._wait_for_roster()

    def _wait_for_roster(self) -> None:
        """Waits until the coordinator has told each pool of its replicas, or one is lost."""
        while any(len(pool.live) < len(pool.config.replicas) for pool in self.pools.values()):
            if any(supervisor.live_replica is None for supervisor in self.supervisors):
                return
            time.sleep(_ROSTER_POLL_SECONDS)

    def _publish(self, roster: Sequence[Replica]) -> None:
        for stage_id, pool in self.pools.items():
            pool.publish([replica for replica in roster if replica.stage_id == stage_id])

    def _forget_ended_groups(self) -> None:
        with self._lock:
            self._groups = {group for group in self._groups if not group.ended.is_set()}

    def _has_several_groups(self) -> bool:
        return sum(not group.ended.is_set() for group in self._groups) > 1

    def _supervisors_of(self, pool: Pool) -> list[Supervisor]:
        return [supervisor for supervisor in self.supervisors if supervisor.pool is pool]


def _start_replicas(stage: StageConfig, supervisors: Sequence[Supervisor]) -> None:
    if stage.on_ray:  # There may be hundreds, each with devices of its own, so they start together.
        starts = [
            threads.submit_to_new_thread(supervisor.start, "omni-start")
            for supervisor in supervisors
        ]
        for start in as_completed(starts):
            start.result()
    else:
        for supervisor in supervisors:
            supervisor.start()


def _check_on(replica: Replica, task: StageTask) -> None:
    """Runs the stage's check, and stops waiting for it if the replica is lost or closed."""
    check = partial(replica.executor.check, task.request)
    with replica.working():
        # No watch is needed on an actor, whose check ends when it is closed, or without a timeout.
        if task.pool.config.on_ray or not math.isfinite(task.pool.limits.step_timeout):
            check()
            return
        checking = threads.submit(check)
        while not wait([checking], _CHECK_POLL_SECONDS).done:
            if replica.ended.is_set():
                raise StageError("it has been closed")
        checking.result()


def _limits(stage: StageConfig, is_alone: bool) -> Supervision:
    """Returns a stage's limits. A lone model in its user's process has only those they set."""
    if not (is_alone and stage.in_process):
        return stage.supervision
    names = ("step_timeout", "breaker_failures", "max_queued_requests")
    lifted: dict[str, Any] = {name: math.inf for name in names if stage.is_core_default(name)}
    return replace(stage.supervision, **lifted)
