"""Gives each stage that shares an accelerator its part of the memory, as it starts.

The driver only collects the stages' estimates. Each stage's own process, which opens the device in
any case, measures it and makes the same division as the others.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from omni_core.api import MemoryEstimate, Platform
from omni_core.config.deploy.resolved import CACHE_SHARE, MEMORY_SHARE, StageConfig
from omni_core.config.sources import implied
from omni_core.config.values import Frozen, format_bytes
from omni_core.planning.margin import margin
from omni_core.planning.shares import MemoryClaim, context_bytes, divide
from omni_core.plugin import Backend
from omni_core.plugin.choice import record_of
from omni_core.plugin.errors import summarize
from omni_core.runtime.tenants import (
    HOST_KEY,
    UTILIZATION,
    Tenant,
    claim_of,
    estimate_of,
    given_utilization,
    process_count,
    tenants_by_device,
)
from omni_core.weights.memory.free import release_unused

log = logging.getLogger("omni_core")

_SOURCE = implied("its share of the device")
_UTILIZATION_STEPS = 1000


@dataclass(frozen=True, kw_only=True)
class SharedDevice:
    """A SharedDevice is what a replica is told about one of its devices that others use too."""

    name: str
    claims: tuple[MemoryClaim, ...]
    """In the order in which the replicas start."""
    position: int
    """Which of them is this replica's."""
    processes: int
    is_restart: bool = False
    """Whether all the others have loaded by now."""

    def share(self, free: int, total: int) -> int:
        """Returns the replica's share. Only other programs' memory makes the order matter."""
        planned = divide(self.claims, total, self._usable(total))[self.position]
        available = free - margin(total, is_accelerator=True) - self._owed_to_others(total)
        return max(min(planned, available), self.claims[self.position].needed_bytes(total))

    def warn_if_crowded(self, total: int) -> None:
        """Warns if the replicas need more than the device has. Only the first to start does so."""
        needed = sum(claim.needed_bytes(total) for claim in self.claims)
        is_first = self.position == 0 and not self.is_restart
        if is_first and needed + self.processes * context_bytes(total) > total:
            log.warning(
                "The stages on %s may not fit in its %s. `omni plan` shows what each needs.",
                self.name,
                format_bytes(total),
            )

    def _usable(self, total: int) -> int:
        """Returns what the margin and the processes leave of the device."""
        return total - margin(total, is_accelerator=True) - self.processes * context_bytes(total)

    def _owed_to_others(self, total: int) -> int:
        """Returns how much of the memory that is free now the other replicas have yet to take."""
        earlier, later = self.claims[: self.position], self.claims[self.position + 1 :]
        loaded, waiting = (earlier + later, ()) if self.is_restart else (earlier, later)
        working = sum(claim.estimate.working_bytes for claim in loaded if claim.estimate)
        return working + sum(claim.needed_bytes(total) for claim in waiting)


class DeviceSharing:
    """DeviceSharing knows which of a deployment's replicas share an accelerator.

    It estimates nothing for a stage on a CPU, or for one that has its devices to itself.
    """

    def __init__(self, stages: Sequence[StageConfig], backends: Mapping[str, Backend]) -> None:
        """`backends` holds, by name, those that the driver has found already."""
        self._started: set[tuple[int, int, int]] = set()
        self._estimates: dict[int, MemoryEstimate | None] = {}
        self._backends = dict(backends)
        for name in {stage.platform for stage in stages} - backends.keys():
            self._backends[name] = record_of(name)
        self._stages = [s for s in stages if self._backends[s.platform].device_type != "cpu"]
        for tenants in self._shared_devices().values():
            for stage, _ in tenants:
                if stage.stage_id not in self._estimates:
                    self._estimates[stage.stage_id] = self._estimate(stage)
        self._shared = self._shared_devices()  # Some have turned out to compute on the host.

    def devices_of(self, stage_id: int, replica: int, rank: int) -> tuple[SharedDevice, ...]:
        """Returns the shared devices of a replica, one of whose ranks is about to start."""
        is_restart = (stage_id, replica, rank) in self._started
        self._started.add((stage_id, replica, rank))
        devices = []
        for name, tenants in self._shared.items():
            replicas = [(tenant.stage.stage_id, tenant.replica) for tenant in tenants]
            if (stage_id, replica) in replicas:
                claims = (claim_of(t.stage, self._estimates[t.stage.stage_id]) for t in tenants)
                devices.append(
                    SharedDevice(
                        name=name,
                        claims=tuple(claims),
                        position=replicas.index((stage_id, replica)),
                        processes=process_count(tenants),
                        is_restart=is_restart,
                    )
                )
        return tuple(devices)

    def _shared_devices(self) -> dict[str, list[Tenant]]:
        by_device = tenants_by_device(self._stages, self._backends, self._estimates)
        return {
            str(key): tenants
            for key, tenants in by_device.items()
            if key != HOST_KEY and len(tenants) > 1
        }

    def _estimate(self, stage: StageConfig) -> MemoryEstimate | None:
        estimate, reason = estimate_of(stage, self._backends[stage.platform])
        if reason:
            log.info("%s shares a device, and its memory is unknown: %s.", stage.title, reason)
        return estimate


def with_share(
    config: StageConfig, devices: Sequence[SharedDevice], platform: Platform
) -> StageConfig:
    """Returns a stage's settings with its share, or as they are if that cannot be worked out."""
    if not devices:
        return config
    try:
        release_unused(platform)  # A stage that loaded in this process may have left some.
        free, total = platform.memory()
        for device in devices:
            device.warn_if_crowded(total)
        share = min(device.share(free, total) for device in devices)
    except Exception as error:
        log.warning("%s starts without a share of its device (%s).", config.title, summarize(error))
        return config
    additions: dict[str, float] = {MEMORY_SHARE: share}
    estimate = devices[0].claims[devices[0].position].estimate
    if estimate is not None and estimate.cache_bytes:
        additions[CACHE_SHARE] = share - estimate.weight_bytes - estimate.working_bytes
    if config.values.get("engine") == "vllm" and given_utilization(config) is None:
        # vLLM refuses to start with less than this free, even if it is given its cache's size.
        allowed = min(share, free - 2 * context_bytes(total)) if share else free // 2
        steps = max(math.floor(_UTILIZATION_STEPS * allowed / total), 1)
        additions[UTILIZATION] = steps / _UTILIZATION_STEPS
    return replace(
        config,
        values=Frozen({**config.values, **additions}),
        sources=Frozen({**config.sources, **dict.fromkeys(additions, _SOURCE)}),
    )
