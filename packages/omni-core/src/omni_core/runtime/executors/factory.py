"""Makes each replica's executor: in this process, in a worker, or on Ray."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch

from omni_core.api import Cores, Request
from omni_core.config.deploy.resolved import Deployment, StageConfig
from omni_core.kernels.platforms import open_platform
from omni_core.plugin import Backend
from omni_core.plugin.choice import record_of
from omni_core.runtime.connectors.shared_memory import SharedMemory
from omni_core.runtime.executors.base import Executor
from omni_core.runtime.executors.cluster.connection import joined, own_address
from omni_core.runtime.executors.local import LocalExecutor
from omni_core.runtime.executors.placement import place
from omni_core.runtime.executors.process import ProcessExecutor
from omni_core.runtime.executors.ranks import RanksExecutor

if TYPE_CHECKING:
    from omni_core.runtime.executors.cluster.reservation import Reservations

log = logging.getLogger("omni_core")


class Executors:
    def __init__(
        self, deployment: Deployment, backend: Backend, expected: Request | None, held: ExitStack
    ) -> None:
        """What they share is released with `held`."""
        self._deployment, self._expected, stages = deployment, expected, deployment.stages
        local = {stage.platform for stage in stages if not stage.on_ray} - {backend.name}
        backends = {name: open_platform(name).backend for name in local} | {backend.name: backend}
        on_cpu = sum(s.in_process and backends[s.platform].device_type == "cpu" for s in stages)
        self._cores, self._memory = Cores(shared=on_cpu > 1), SharedMemory()
        held.callback(self._memory.clear)
        threads = torch.get_num_threads()
        self._placements, own_threads = place(stages, backend, threads, backends)
        if own_threads != threads and any(stage.in_process for stage in stages):
            torch.set_num_threads(own_threads)
            held.callback(torch.set_num_threads, threads)
        if remote := [stage for stage in stages if stage.on_ray]:
            self._cluster = held.enter_context(on_cluster(deployment, backend))
            self._cluster.reserve()
            idle = self._cluster.idle_platforms()
            if idle and not all(stage.settings.platform for stage in remote):
                log.warning("The cluster has %s devices. To use them, give --platform.", idle[0])

    def make(self, stage: StageConfig, index: int) -> Executor:
        make: Callable[[StageConfig, int], Executor] = partial(self._process, index)
        if stage.parallel.size == 1:
            return make(stage, 0)
        return RanksExecutor(stage, make, own_address() if stage.on_ray else None)

    def _process(self, index: int, stage: StageConfig, rank: int) -> Executor:
        number, platform, stages = stage.stage_id, stage.platform, self._deployment.stages
        readers = {s.stage_id: s.inputs[number] for s in stages if number in s.inputs}
        if stage.on_ray:
            from omni_core.runtime.executors.cluster.executor import RayExecutor

            berth = partial(self._cluster.berth, (number, index, rank), stage)
            return RayExecutor(stage, readers, platform, berth, self._expected)
        if (placement := self._placements.get((number, index, rank))) is None:
            return LocalExecutor(stage, readers, platform, self._cores, self._expected)
        return ProcessExecutor(stage, readers, platform, placement, self._memory, self._expected)


@contextmanager
def on_cluster(deployment: Deployment, backend: Backend) -> Iterator["Reservations"]:
    stages = [stage for stage in deployment.stages if stage.on_ray]
    others = {stage.platform for stage in stages} - {backend.name}
    backends: Mapping[str, Backend] = {n: record_of(n) for n in others} | {backend.name: backend}
    with joined(deployment.ray_address) as environment:
        from omni_core.runtime.executors.cluster.reservation import Reservations

        reservations = Reservations(stages, backends, environment)
        try:
            yield reservations
        finally:
            reservations.close()
