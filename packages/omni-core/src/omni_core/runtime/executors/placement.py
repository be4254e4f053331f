"""Gives each worker its devices, and shares the processor's cores out among the processes."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from omni_core.config.deploy.resolved import StageConfig
from omni_core.plugin import Backend, InputError

ProcessKey = tuple[int, int, int]
"""A stage's id, the index of one of its replicas, and a rank in that."""


class WorkerPlacement(NamedTuple):
    """A WorkerPlacement says which devices, cores and number of threads a worker gets."""

    environment: Mapping[str, str]
    cores: tuple[int, ...]
    """The system's numbers for the cores that it is confined to, if it is."""


class _WorkerNeeds(NamedTuple):
    key: ProcessKey
    stage: StageConfig
    backend: Backend
    devices: Sequence[int]

    @property
    def claimed_cores(self) -> Sequence[int]:
        """On a CPU, a stage's `devices` are positions in `visible_cores`."""
        return self.devices if self.backend.device_type == "cpu" else ()


def visible_cores() -> list[int]:
    """Returns the system's numbers for the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def place_workers(
    stages: Sequence[StageConfig],
    backend: Backend,
    threads: int,
    other_backends: Mapping[str, Backend] | None = None,
) -> tuple[dict[ProcessKey, WorkerPlacement], int]:
    """Returns each worker's placement, and how many of `threads` are left to this process.

    `other_backends` holds, by name, those of the stages that do not run on `backend`.
    """
    backends = {
        stage.stage_id: (other_backends or {}).get(stage.platform, backend) for stage in stages
    }
    workers = list(_workers_of(stages, backends))
    workers_by_core = Counter(core for worker in workers for core in worker.claimed_cores)

    # The processes that claim no cores share the rest equally.
    in_process = [stage for stage in stages if stage.in_process]
    unconfined = sum(not worker.claimed_cores for worker in workers) + bool(in_process)
    equal_share = max((threads - len(workers_by_core)) // max(unconfined, 1), 1)

    placements = {}
    for worker in workers:
        cores = tuple(visible_cores()[core] for core in worker.claimed_cores)
        worker_threads = equal_share
        if cores:
            share = sum(1 / workers_by_core[core] for core in worker.claimed_cores)
            worker_threads = max(int(share), 1)
        environment = threads_environment(worker_threads) | dict(worker.stage.env)
        if worker.devices and not cores:
            environment |= _visibility(worker.backend, worker.devices, os.environ | environment)
        placements[worker.key] = WorkerPlacement(environment, cores)

    uses_cpu = any(backends[stage.stage_id].device_type == "cpu" for stage in in_process or stages)
    return placements, equal_share if uses_cpu else threads


def threads_environment(threads: int) -> dict[str, str]:
    """Returns the variables that make a new process compute on this many threads."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))


def visibility_variables(backend: Backend) -> tuple[str, ...]:
    """Returns the variables that choose a process's devices.

    A worker gets the same devices in all of them, since libraries refuse lists that differ.
    """
    if not backend.visibility_variable:
        raise InputError(f"Backend {backend.name!r} cannot confine a worker. Leave `devices` out.")
    return backend.visibility_variable, *backend.visibility_fallbacks


def devices_by_rank(devices: Sequence[int], ranks: int, on_cpu: bool) -> list[Sequence[int]]:
    """Divides a replica's devices: one accelerator for each rank, or an equal run of cores."""
    if ranks == 1:
        return [devices]
    if not on_cpu:
        return [(device,) for device in devices[:ranks] or range(ranks)]
    count = len(devices)
    return [devices[count * rank // ranks : count * (rank + 1) // ranks] for rank in range(ranks)]


def _workers_of(
    stages: Sequence[StageConfig], backends: Mapping[int, Backend]
) -> Iterator[_WorkerNeeds]:
    for stage in stages:
        if stage.in_process or stage.on_ray:
            continue
        backend = backends[stage.stage_id]
        for index, replica_devices in enumerate(stage.replicas):
            ranks = devices_by_rank(
                replica_devices, stage.parallel.size, backend.device_type == "cpu"
            )
            for rank, devices in enumerate(ranks):
                yield _WorkerNeeds((stage.stage_id, index, rank), stage, backend, devices)


def _visibility(
    backend: Backend, devices: Sequence[int], environment: Mapping[str, str]
) -> dict[str, str]:
    """Returns the variables that show a worker only these devices.

    `devices` are indices into the list that the backend's runtime would obey in this process.
    """
    variables = visibility_variables(backend)
    variable = next((name for name in variables if environment.get(name)), variables[0])
    visible = [name.strip() for name in environment.get(variable, "").split(",") if name.strip()]
    if visible and max(devices) >= len(visible):
        raise InputError(f"{variable} shows {len(visible)} devices, so there is no {max(devices)}.")
    shown = ",".join(visible[index] if visible else str(index) for index in devices)
    return dict.fromkeys(variables, shown)
