"""Gives each worker its devices, and shares the processor's cores out among the processes."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from omni_core.config.deploy.resolved import StageConfig
from omni_core.plugin import Backend, InputError


class Placement(NamedTuple):
    environment: Mapping[str, str]
    cores: tuple[int, ...]
    """The system's numbers for those that it is confined to, if it is."""


def visible_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def place(
    stages: Sequence[StageConfig],
    backend: Backend,
    threads: int,
    others: Mapping[str, Backend] | None = None,
) -> tuple[dict[tuple[int, int, int], Placement], int]:
    """By stage, replica and rank, and how many of `threads` are left to this process. `others` has
    the stages' own platforms."""
    backends = {stage.stage_id: (others or {}).get(stage.platform, backend) for stage in stages}
    on_cpu = {number: own.device_type == "cpu" for number, own in backends.items()}
    workers = {
        (stage.stage_id, index, rank): (stage, own)
        for stage in stages
        if not (stage.in_process or stage.on_ray)
        for index, devices in enumerate(stage.replicas)
        for rank, own in enumerate(by_rank(devices, stage.parallel.size, on_cpu[stage.stage_id]))
    }
    claimed = {key: devices if on_cpu[key[0]] else () for key, (_, devices) in workers.items()}
    claims = Counter(core for cores in claimed.values() for core in cores)
    here = [on_cpu[stage.stage_id] for stage in stages if stage.in_process]
    loose = sum(not cores for cores in claimed.values()) + bool(here)
    share = max((threads - len(claims)) // max(loose, 1), 1)
    placements = {}
    for key, (stage, devices) in workers.items():
        cores = tuple(visible_cores()[core] for core in claimed[key])
        own = max(int(sum(1 / claims[core] for core in devices)), 1) if cores else share
        environment = threads_environment(own) | dict(stage.env)
        if devices and not cores:
            environment |= _showing(backends[key[0]], devices, os.environ | environment)
        placements[key] = Placement(environment, cores)
    return placements, share if any(here or on_cpu.values()) else threads


def threads_environment(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))


def visibility_variables(backend: Backend) -> tuple[str, ...]:
    """A worker gets the same devices in all of them, since libraries refuse lists that differ."""
    if not backend.visibility_variable:
        raise InputError(f"Backend {backend.name!r} cannot confine a worker. Leave `devices` out.")
    return backend.visibility_variable, *backend.visibility_fallbacks


def by_rank(devices: Sequence[int], ranks: int, on_cpu: bool) -> list[Sequence[int]]:
    if ranks == 1:
        return [devices]
    if not on_cpu:
        return [(device,) for device in devices[:ranks] or range(ranks)]
    return [
        devices[len(devices) * n // ranks : len(devices) * (n + 1) // ranks] for n in range(ranks)
    ]


def _showing(
    backend: Backend, devices: Sequence[int], environment: Mapping[str, str]
) -> dict[str, str]:
    """`devices` are indices into the list that the backend's runtime would obey in this process."""
    variables = visibility_variables(backend)
    variable = next((name for name in variables if environment.get(name)), variables[0])
    visible = [name.strip() for name in environment.get(variable, "").split(",") if name.strip()]
    if visible and max(devices) >= len(visible):
        raise InputError(f"{variable} shows {len(visible)} devices, so there is no {max(devices)}.")
    shown = ",".join(visible[index] if visible else str(index) for index in devices)
    return dict.fromkeys(variables, shown)
