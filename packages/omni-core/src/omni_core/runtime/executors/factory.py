"""Makes each replica's executor: in this process, in a worker, or on Ray."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch

from omni_core.api import Cores, Request
from omni_core.config.deploy.resolved import Deployment, StageConfig
from omni_core.kernels.platforms import open_platform
from omni_core.mesh.shared_memory import SharedMemory
from omni_core.plugin import Backend
from omni_core.plugin.choice import record_of
from omni_core.runtime.executors.base import Executor
from omni_core.runtime.executors.cluster.connection import connected, driver_address
from omni_core.runtime.executors.local import LocalExecutor, ReplicaSetup
from omni_core.runtime.executors.placement import place_workers
from omni_core.runtime.executors.process import ProcessExecutor
from omni_core.runtime.executors.ranks import RanksExecutor
from omni_core.runtime.sharing import DeviceSharing

if TYPE_CHECKING:
    from omni_core.runtime.executors.cluster.reservation import Reservations

log = logging.getLogger("omni_core")


class ExecutorFactory:
    """An ExecutorFactory shares cores and devices out among a deployment's replicas."""

    def __init__(
        self,
        deployment: Deployment,
        backend: Backend,
        expected_request: Request | None,
        cleanup: ExitStack,
    ) -> None:
        """What the executors share is released when `cleanup` closes."""
        self._deployment = deployment
        self._expected_request = expected_request
        self._memory = SharedMemory()
        cleanup.callback(self._memory.clear)
        self._share_this_machine(backend, cleanup)
        if any(stage.on_ray for stage in deployment.stages):
            self._reserve_cluster(backend, cleanup)

    def make(self, stage: StageConfig, replica_index: int) -> Executor:
        """Returns a new executor for a replica. It has yet to be started."""
        make_rank = partial(self._make_rank, replica_index)
        if stage.parallel.size == 1:
            return make_rank(stage, 0)
        return RanksExecutor(stage, make_rank, driver_address() if stage.on_ray else None)

    def _share_this_machine(self, backend: Backend, cleanup: ExitStack) -> None:
        stages = self._deployment.stages
        backends = {backend.name: backend}
        for stage in stages:
            if not stage.on_ray and stage.platform not in backends:
                backends[stage.platform] = open_platform(stage.platform).backend
        self._sharing = DeviceSharing(stages, backends)
        in_process = [stage for stage in stages if stage.in_process]
        on_cpu = [stage for stage in in_process if backends[stage.platform].device_type == "cpu"]
        self._cores = Cores(shared=len(on_cpu) > 1)
        all_threads = torch.get_num_threads()
        self._placements, threads_here = place_workers(stages, backend, all_threads, backends)
        if in_process and threads_here != all_threads:
            torch.set_num_threads(threads_here)
            cleanup.callback(torch.set_num_threads, all_threads)

    def _reserve_cluster(self, backend: Backend, cleanup: ExitStack) -> None:
        self._cluster = cleanup.enter_context(on_cluster(self._deployment, backend))
        self._cluster.reserve()
        idle = self._cluster.idle_platforms()
        ray_stages = [stage for stage in self._deployment.stages if stage.on_ray]
        if idle and not all(stage.settings.platform for stage in ray_stages):
            log.warning("The cluster has %s devices. To use them, give --platform.", idle[0])

    def _make_rank(self, replica_index: int, stage: StageConfig, rank: int) -> Executor:
        output_connectors = {
            reader.stage_id: reader.inputs[stage.stage_id]
            for reader in self._deployment.stages
            if stage.stage_id in reader.inputs
        }
        key = (stage.stage_id, replica_index, rank)
        shared_devices = self._sharing.devices_of(*key)
        setup = ReplicaSetup(stage, output_connectors, self._expected_request, shared_devices)
        if stage.on_ray:
            from omni_core.runtime.executors.cluster.executor import RayExecutor

            return RayExecutor(setup, partial(self._cluster.place_actor, key, stage))
        if key in self._placements:
            return ProcessExecutor(setup, self._placements[key], self._memory)
        return LocalExecutor(setup, self._cores)


@contextmanager
def on_cluster(deployment: Deployment, backend: Backend) -> Iterator["Reservations"]:
    """Connects to Ray, and gives the deployment's reservations there, with nothing yet reserved."""
    stages = [stage for stage in deployment.stages if stage.on_ray]
    other_platforms = {stage.platform for stage in stages} - {backend.name}
    backends = {name: record_of(name) for name in other_platforms} | {backend.name: backend}
    with connected(deployment.ray_address) as environment:
        from omni_core.runtime.executors.cluster.reservation import Reservations

        reservations = Reservations(stages, backends, environment)
        try:
            yield reservations
        finally:
            reservations.close()
