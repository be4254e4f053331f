"""Finds which replicas use each device, and asks their stages how much memory they will take."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from omni_core.api import MemoryEstimate
from omni_core.config.deploy.devices import devices_per_replica
from omni_core.config.deploy.resolved import StageConfig
from omni_core.planning.shares import MemoryClaim
from omni_core.plugin import Backend
from omni_core.plugin.errors import summarize
from omni_core.runtime.stage_loading import spec_of
from omni_core.runtime.stage_providers import provider_of

log = logging.getLogger("omni_core")

UTILIZATION = "gpu_memory_utilization"


class DeviceKey(NamedTuple):
    """A DeviceKey tells one device's memory from another's."""

    platform: str | None
    """None for the host's memory, which all stages on a CPU share."""
    number: int = 0
    visible: str | None = None
    """The devices that `number` counts among, if they are not those that this process sees."""
    on_ray: bool = False

    def __str__(self) -> str:
        if self.platform is None:
            return "host"
        among = "" if self.visible is None else f" of {self.visible}"
        return f"{self.platform}:{self.number}{among}{' on Ray' if self.on_ray else ''}"


HOST_KEY = DeviceKey(None)


class Tenant(NamedTuple):
    """A Tenant is one replica of a stage, or one of its ranks, on one device."""

    stage: StageConfig
    replica: int


def tenants_by_device(
    stages: Sequence[StageConfig],
    backends: Mapping[str, Backend],
    estimates: Mapping[int, MemoryEstimate | None],
) -> dict[DeviceKey, list[Tenant]]:
    """Returns each device's tenants, in the order in which they start."""
    tenants = defaultdict(list)
    for stage in stages:
        estimate = estimates.get(stage.stage_id)
        on_host = estimate is not None and estimate.on_host
        for replica, devices in enumerate(stage.replicas):
            for key in _devices_of(stage, devices, backends[stage.platform], on_host):
                tenants[key].append(Tenant(stage, replica))
    return dict(tenants)


def _devices_of(
    stage: StageConfig, devices: Sequence[int], backend: Backend, on_host: bool
) -> Iterator[DeviceKey]:
    if on_host or backend.device_type == "cpu":
        if not stage.on_ray:  # Which node it will be on is Ray's choice.
            yield from [HOST_KEY] * max(stage.parallel.size, devices_per_replica(stage.values))
        return
    width = devices_per_replica(stage.values)
    for index in devices[:width] or range(width):
        yield _accelerator_key(stage, backend, index)


def _accelerator_key(stage: StageConfig, backend: Backend, index: int) -> DeviceKey:
    """Returns a stage's device, under this process's number for it if this process sees it."""
    if stage.on_ray:
        visible = ",".join(_visible_devices(backend, stage.env)) or None
        return DeviceKey(stage.platform, index, visible, on_ray=True)
    ours = _visible_devices(backend, os.environ)
    theirs = _visible_devices(backend, {**os.environ, **stage.env})
    if theirs == ours:
        return DeviceKey(stage.platform, index)
    if theirs and index >= len(theirs):  # It is refused when its worker is placed.
        return DeviceKey(stage.platform, index, ",".join(theirs))
    name = theirs[index] if theirs else str(index)
    if name in ours:
        return DeviceKey(stage.platform, ours.index(name))
    if not ours and name.isdecimal():
        return DeviceKey(stage.platform, int(name))
    return DeviceKey(stage.platform, 0, name)


def _visible_devices(backend: Backend, environment: Mapping[str, str]) -> list[str]:
    """Returns the devices to which an environment confines a process, or none if it does not."""
    variables = (backend.visibility_variable, *backend.visibility_fallbacks)
    listed = next((environment[name] for name in variables if environment.get(name)), "")
    return [name.strip() for name in listed.split(",") if name.strip()]


def process_count(tenants: Sequence[Tenant]) -> int:
    """Returns how many processes these tenants run in. vLLM adds one to its stage's own."""
    in_caller = any(tenant.stage.in_process for tenant in tenants)
    workers = sum(not tenant.stage.in_process for tenant in tenants)
    return in_caller + workers + sum(t.stage.values.get("engine") == "vllm" for t in tenants)


def claim_of(stage: StageConfig, estimate: MemoryEstimate | None) -> MemoryClaim:
    """Returns what a stage asks of each of its devices."""
    is_cache_fixed = stage.values.get("kv_cache_memory_bytes") is not None
    return MemoryClaim(estimate, None if is_cache_fixed else given_utilization(stage))


def given_utilization(stage: StageConfig) -> float | None:
    """Returns the `gpu_memory_utilization` that the user or the backend has chosen, if any."""
    fraction = stage.values.get(UTILIZATION) or (stage.values.get("engine_args") or {}).get(
        UTILIZATION
    )
    return fraction if isinstance(fraction, int | float) else None


def estimate_of(stage: StageConfig, backend: Backend) -> tuple[MemoryEstimate | None, str | None]:
    """Returns a stage's estimate, or else None and the reason. It never raises."""
    if not (stage.kind and stage.model):
        return None, "its kind or its model is not known"
    if stage.loaded_pipeline is not None:
        return None, "its pipeline was loaded before it started"
    # A token only grants access. The other variables may make the model's name mean other files.
    if any(name.startswith("HF_") and name != "HF_TOKEN" for name in stage.env):
        return None, "only its own worker has its hub variables"
    try:
        provider = provider_of(stage)
        estimate_memory = getattr(provider.load(), "estimate_memory", None)
        estimate = estimate_memory(spec_of(stage), backend.factory()) if estimate_memory else None
    except (Exception, SystemExit) as error:
        log.debug("%s has no memory estimate.", stage.title, exc_info=True)
        return None, summarize(error).rstrip(".")
    if not isinstance(estimate, MemoryEstimate):
        return None, f"{provider.name} of {provider.package} gives no estimate"
    return estimate, None
